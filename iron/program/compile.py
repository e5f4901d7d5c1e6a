"""The walk from a traced plan to an executable, and the cache of its results.

Programs and operators share all of this.
"""

from collections.abc import Hashable, Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

from iron.backends import Backend, get_backend, get_builder
from iron.backends.base import Dispatch
from iron.dataflow import Design, Image, check, to_mlir
from iron.dataflow.query import bind
from iron.program.certify import certify, trial_designs
from iron.program.dispatch import designs, join_steps, keep_steps_apart
from iron.program.lower import lower
from iron.program.place import place
from iron.program.plan import Plan
from iron.program.run import Executable

_Value = TypeVar("_Value")
_lowered_for_npu: WeakKeyDictionary[Plan, Plan] = WeakKeyDictionary()


def for_npu(plan: Plan) -> Plan:
    """Lower an optimized plan as the NPU and `sim` run it."""
    if plan not in _lowered_for_npu:
        _lowered_for_npu[plan] = join_steps(lower(place(plan)))
    return _lowered_for_npu[plan]


def for_backend(plan: Plan, backend: Backend) -> Plan:
    return for_npu(plan) if backend.shares_images else keep_steps_apart(lower(plan))


def make_executable(plan: Plan) -> Executable:
    """Lower an optimized plan, build its images, and try them where the back end needs that."""
    backend = get_backend(plan.backend, plan.target)
    plan = for_backend(plan, backend)
    certify(plan, backend)
    return Executable(plan, backend)


class PlanCache:
    """The plans and executables of one function, by the signature of a call. The oldest go first."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.plans: dict[Hashable, Plan] = {}
        self.executables: dict[Hashable, Executable] = {}

    def add_plan(self, key: Hashable, plan: Plan) -> Plan:
        return self._add(self.plans, key, plan)

    def add_executable(self, key: Hashable, plan: Plan) -> Executable:
        return self._add(self.executables, key, make_executable(plan))

    def _add(self, kept: dict[Hashable, _Value], key: Hashable, value: _Value) -> _Value:
        value = kept.setdefault(key, value)  # Of two threads that race, the first wins.
        for old in list(kept)[: -self._limit]:
            kept.pop(old, None)
        return value


# These take an optimized plan, and run nothing.


def npu_designs(plan: Plan, values: Sequence[int]) -> list[Design]:
    """Return the dispatches of one call on the NPU, in order."""
    return designs(for_npu(plan), values)


def all_npu_designs(plan: Plan, values: Sequence[int]) -> list[Design]:
    """Return the dispatches of the call and of its trials. Their images are all that a bundle needs."""
    return list(dict.fromkeys([*npu_designs(plan, values), *trial_designs(for_npu(plan))]))


def mlir_texts(plan: Plan, values: Sequence[int]) -> list[str]:
    """Print each image, with the sequence of its first dispatch."""
    firsts = _first_on_each_image(npu_designs(plan, values))
    for design in firsts:
        check(design)
    return [to_mlir(design) for design in firsts]


def build(plan: Plan, values: Sequence[int]) -> None:
    """Build all that the call needs on its back end. That takes no NPU."""
    builder = get_builder(plan.backend, plan.target)
    if builder.name == "npu":
        needed = all_npu_designs(plan, values)
    elif builder.shares_images:
        needed = npu_designs(plan, values)
    else:
        dispatches = for_backend(plan, builder).dispatches
        needed = [bind(each.design, values) for each in dispatches if isinstance(each, Dispatch)]
    for design in _first_on_each_image(needed):
        builder.compile(design)


def _first_on_each_image(in_order: Sequence[Design]) -> list[Design]:
    firsts: dict[Image, Design] = {}
    for design in in_order:
        firsts.setdefault(design.image, design)
    return list(firsts.values())
