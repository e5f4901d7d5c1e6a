"""Before placing: neighbouring steps that the NPU's cores can do better together.

Operators' packages bring the rules. A fusion changes no bit of any result, and `cpu` does without it. So
does an NPU that has no room for the fused kernels, or on which they have failed.
"""

from collections import Counter
from collections.abc import Callable
from weakref import WeakKeyDictionary

from iron.backends.buffers import Role, Store, View
from iron.backends.npu.concessions import Concessions
from iron.program.fallback import any_has_failed, portable_if_needed
from iron.program.place import join_units
from iron.program.plan import Plan
from iron.program.steps import CoreStep, Step

# A rule is given two steps, and the scratch that only the first writes and only the second reads.
# It returns the steps that take their place, or None.
Fusion = Callable[[CoreStep, CoreStep, set[Store]], list[CoreStep] | None]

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


def _apply_rules(plan: Plan, concessions: Concessions) -> Plan:
    for rule in _fusions:
        fused = _apply(rule, plan)
        if fused is plan:
            continue
        new = (step.task for step in set(fused.core_steps) - set(plan.core_steps))
        if any_has_failed(new, concessions):
            continue
        if _count_units(fused, concessions) <= _count_units(plan, concessions):
            plan = fused
    return plan


def _apply(rule: Fusion, plan: Plan) -> Plan:
    """Return the plan itself, if the rule finds nothing."""
    uses = Counter(store for step in plan.steps for store in {view.store for view in step.views})
    steps: list[Step] = []
    has_changed = False
    for step in plan.steps:
        last = steps[-1] if steps else None
        if isinstance(step, CoreStep) and isinstance(last, CoreStep):
            passed = _stores(last.outputs) & _stores(step.inputs) - _stores(last.inputs + step.outputs)
            private = {store for store in passed if store.role is Role.SCRATCH and uses[store] == 2}
            if private and (fused := rule(last, step, private)):
                steps[-1:], has_changed = fused, True
                continue
        steps.append(step)
    return plan.with_steps(steps) if has_changed else plan


def _stores(views: tuple[View, ...]) -> set[Store]:
    return {view.store for view in views}


def _count_units(plan: Plan, concessions: Concessions) -> int:
    return len(join_units([step.task for step in plan.core_steps], concessions)[0])
