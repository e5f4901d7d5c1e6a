"""Programs: recording operator calls, placing their cores in images, and joining their steps in dispatches.

This layer knows no operator. An operator declares its outputs and steps to a `Plan`.
"""

from iron.program.array import Array
from iron.program.cost import Cost
from iron.program.plan import Plan
from iron.program.profile import Profile
from iron.program.program import Program
from iron.program.tasks import Task, Unit

__all__ = ["Array", "Cost", "Plan", "Profile", "Program", "Task", "Unit"]
