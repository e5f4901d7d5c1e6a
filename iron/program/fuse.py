"""Before placing: neighbouring steps that the NPU's cores can do better together.

Operators' packages bring the rules. A fusion changes no bit of any result, and `cpu` does without it. So
does an NPU that has no room for the fused kernels, or on which they have failed.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from weakref import WeakKeyDictionary

from iron.backends.buffers import Role
from iron.backends.npu.concessions import Concessions
from iron.program.fallback import any_has_failed, portable_if_needed
from iron.program.place import join_units
from iron.program.plan import Plan
from iron.program.steps import CoreStep, Step
from iron.program.views import stores_of

# A rule gives some steps of a plan, each with those that take its place.
Fusion = Callable[[Plan], Mapping[CoreStep, Sequence[CoreStep]]]

_fusions: list[Fusion] = []
_fused: WeakKeyDictionary[Plan, Plan | None] = WeakKeyDictionary()


def add_fusion(rule: Fusion) -> Fusion:
    _fusions.append(rule)
    return rule


def fuse(plan: Plan, concessions: Concessions) -> Plan:
    """Apply each rule that needs no further unit, and no kernel that has failed."""
    if plan.companions or plan.is_separated:  # Its images are settled.
        return plan
    if concessions:
        return _apply_rules(portable_if_needed(plan, concessions), concessions)
    if plan not in _fused:
        fused = _apply_rules(plan, concessions)
        _fused[plan] = None if fused is plan else fused
    return _fused[plan] or plan


def handoffs(plan: Plan) -> Iterator[tuple[CoreStep, CoreStep]]:
    """Yield neighbouring steps with scratch that only the first writes and only the second reads."""
    uses = Counter(store for step in plan.steps for store in stores_of(step.views))
    for first, second in pairwise(plan.steps):
        if isinstance(first, CoreStep) and isinstance(second, CoreStep):
            passed = stores_of(first.outputs) & stores_of(second.inputs)
            passed -= stores_of(first.inputs + second.outputs)
            if any(store.role is Role.SCRATCH and uses[store] == 2 for store in passed):
                yield first, second


def _apply_rules(plan: Plan, concessions: Concessions) -> Plan:
    for rule in _fusions:
        replaced = rule(plan)
        if not replaced or any_has_failed((s.task for new in replaced.values() for s in new), concessions):
            continue
        steps: list[Step] = []
        for step in plan.steps:
            steps += replaced.get(step, [step]) if isinstance(step, CoreStep) else [step]
        fused = plan.with_steps(steps)
        if _count_units(fused, concessions) <= _count_units(plan, concessions):
            plan = fused
    return plan


def _count_units(plan: Plan, concessions: Concessions) -> int:
    return len(join_units([step.task for step in plan.core_steps], concessions)[0])
