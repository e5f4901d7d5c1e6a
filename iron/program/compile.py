"""The walk from a traced plan to an executable, and the cache of its results.

Programs and operators share all of this.
"""

from collections.abc import Hashable, Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

from iron.backends import Backend, get_backend, get_builder, npu_backend
from iron.backends.base import Dispatch
from iron.backends.npu.concessions import Concessions
from iron.dataflow import Design, Image, check, to_mlir
from iron.dataflow.query import bind
from iron.program.certify import trial_designs
from iron.program.dispatch import designs, for_cpu
from iron.program.fuse import fuse
from iron.program.link import link
from iron.program.plan import Plan
from iron.program.retry import NpuExecutable
from iron.program.run import Executable
from iron.program.separate import separations

_Value = TypeVar("_Value")
_lowered_for_npu: WeakKeyDictionary[Plan, Plan] = WeakKeyDictionary()


def for_npu(plan: Plan) -> Plan:
    """Lower an optimized plan as `sim` runs it, and an NPU that has had no fault."""
    if plan.dispatches:  # It is linked already.
        return plan
    if plan not in _lowered_for_npu:
        _lowered_for_npu[plan] = link(plan, Concessions())
    return _lowered_for_npu[plan]


def for_backend(plan: Plan, backend: Backend) -> Plan:
    return for_npu(plan) if backend.shares_images else for_cpu(plan)


def make_executable(plan: Plan) -> Executable | NpuExecutable:
    """Lower an optimized plan, and build its kernels."""
    backend = get_backend(plan.backend, plan.target)
    return NpuExecutable(plan) if backend.name == "npu" else Executable(for_backend(plan, backend), backend)


class PlanCache:
    """The plans and executables of one function, by the signature of a call. The oldest go first."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.plans: dict[Hashable, Plan] = {}
        self.executables: dict[Hashable, Executable | NpuExecutable] = {}

    def add_plan(self, key: Hashable, plan: Plan) -> Plan:
        return self._add(self.plans, key, plan)

    def add_executable(self, key: Hashable, plan: Plan) -> Executable | NpuExecutable:
        return self._add(self.executables, key, make_executable(plan))

    @property
    def has_left_npu(self) -> bool:
        """Say whether faults have moved all of the latest plan to cpu."""
        latest = next(reversed(self.executables.copy().values()), None)
        return isinstance(latest, NpuExecutable) and latest.has_left_npu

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
    concessions = npu_backend().ladder(plan.target).concessions()
    found: list[Design] = []
    for each in [plan] if plan.dispatches else dict.fromkeys([plan, *separations(fuse(plan, concessions))]):
        linked = link(each, concessions) if concessions else for_npu(each)
        found += [*designs(linked, values), *trial_designs(linked, concessions)]
    return list(dict.fromkeys(found))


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
        _, concessions = npu_backend().build_ahead(plan.target, lambda: all_npu_designs(plan, values))
        if concessions.moved and plan.backend == "npu":
            raise next(iter(concessions.moved.values())).fault()
        return npu_backend().ladder(plan.target).report(concessions)
    if builder.shares_images:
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
