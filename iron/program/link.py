"""The stages from an optimized plan to the NPU's dispatches, in one call."""

from iron.backends.npu.concessions import Concessions
from iron.program.dispatch import join_steps
from iron.program.fallback import place_despite_faults
from iron.program.fuse import fuse
from iron.program.lower import lower
from iron.program.plan import Plan
from iron.program.separate import separate


def link(plan: Plan, concessions: Concessions) -> Plan:
    return join_steps(lower(arrange(plan, concessions)), concessions)


def arrange(plan: Plan, concessions: Concessions) -> Plan:
    return place_despite_faults(separate(fuse(plan, concessions)), concessions)
