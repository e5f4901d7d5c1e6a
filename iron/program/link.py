"""The stages from an optimized plan to the NPU's dispatches, in one call."""

from iron.backends.npu.concessions import Concessions
from iron.program.dispatch import join_steps
from iron.program.fallback import avoid_unbuildable, avoid_untrusted
from iron.program.lower import lower
from iron.program.place import place
from iron.program.plan import Plan
from iron.program.steps import Placement


def link(plan: Plan, concessions: Concessions) -> Plan:
    return join_steps(lower(arrange(plan, concessions)), concessions)


def arrange(plan: Plan, concessions: Concessions, preferred: Placement | None = None) -> Plan:
    """Place each step in an image, or on cpu if the concessions leave no other way."""
    plan = avoid_unbuildable(plan, concessions)
    plan = place(plan, preferred, concessions)
    return avoid_untrusted(plan, concessions)
