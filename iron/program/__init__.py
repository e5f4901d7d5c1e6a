"""Programs: many operator calls as one. This package knows no operator.

A call is one walk, with a file for each stage:

    function -> trace.py -> optimize.py -> place.py -> lower.py -> dispatch.py -> a back end

Each stage takes a Plan (plan.py) and returns one. compile.py leads a plan through them, and run.py runs it.
"""

from iron.backends.buffers import Role
from iron.program import eager as eager  # It lets arithmetic outside a program run.
from iron.program.array import Array
from iron.program.clock import running_seconds
from iron.program.cost import Cost
from iron.program.measure import MeasuredStep
from iron.program.optimize import add_pass
from iron.program.place import SharedImages
from iron.program.plan import Plan
from iron.program.profile import Profile
from iron.program.program import Program
from iron.program.steps import CoreStep, HostStep, Step, Task, Unit

__all__ = [
    "Array",
    "CoreStep",
    "Cost",
    "HostStep",
    "MeasuredStep",
    "Plan",
    "Profile",
    "Program",
    "Role",
    "SharedImages",
    "Step",
    "Task",
    "Unit",
    "add_pass",
    "running_seconds",
]
