"""Checks that run before any compiler: the hardware's limits, and mistakes that compile but hang."""

from weakref import WeakKeyDictionary, WeakSet

from iron.dataflow.checks.bodies import check_bodies
from iron.dataflow.checks.flow import Flow
from iron.dataflow.checks.resources import check_resources
from iron.dataflow.checks.sequence import check_sequence
from iron.dataflow.checks.structure import check_structure
from iron.dataflow.checks.transfers import check_arguments
from iron.dataflow.model import Design, Image

_flows: WeakKeyDictionary[Image, Flow] = WeakKeyDictionary()
_passed: WeakSet[Design] = WeakSet()


def check_image(image: Image) -> None:
    """Raise DesignError unless the image fits the NPU. It is checked once, however many designs share it."""
    if image not in _flows:
        check_structure(image)
        check_bodies(image)
        check_resources(image)
        _flows[image] = Flow(image)


def flow_of(image: Image) -> Flow:
    check_image(image)
    return _flows[image]


def check_step(design: Design) -> None:
    """As `check`, for one step of a program, which may have any number of arguments."""
    if design not in _passed:
        check_sequence(design.sequence, flow_of(design.image))
        _passed.add(design)


def check(design: Design) -> None:
    """Raise DesignError unless the design fits the NPU and its runtime sequence can finish."""
    check_arguments(design.sequence)
    check_step(design)
