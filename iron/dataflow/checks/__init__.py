"""Checks that run before any compiler: the hardware's limits, and mistakes that compile but hang."""

from weakref import WeakKeyDictionary, WeakSet

from iron.dataflow.checks.bodies import check_bodies
from iron.dataflow.checks.flow import Flow
from iron.dataflow.checks.resources import check_resources
from iron.dataflow.checks.sequence import check_sequence
from iron.dataflow.checks.structure import check_structure
from iron.dataflow.model import Design, Image

_flows: WeakKeyDictionary[Image, Flow] = WeakKeyDictionary()
_passed: WeakSet[Design] = WeakSet()


def check(design: Design) -> None:
    """Raise DesignError unless the design fits the NPU and its runtime sequence can finish.

    An image is checked once, however many designs share it.
    """
    if design in _passed:
        return
    image = design.image
    flow = _flows.get(image)
    if flow is None:
        check_structure(image)
        check_bodies(image)
        check_resources(image)
        flow = _flows[image] = Flow(image)
    check_sequence(design.sequence, flow)
    _passed.add(design)
