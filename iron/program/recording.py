"""A function, recorded for one set of shapes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from iron.backends import Backend, default_target
from iron.backends.schedule import Host, Role, Store, View
from iron.dataflow import Design, Expression
from iron.errors import IronTypeError
from iron.program import trees
from iron.program.arguments import leaf, placeholders, split
from iron.program.array import Array, recording
from iron.program.linking import Linked
from iron.program.placement import Group, place
from iron.program.plan import Plan
from iron.program.tasks import Work
from iron.program.tidy import tidy


class Recording:
    """`function` takes the plan, and a placeholder for each of `leaves`. Nothing is built or run."""

    def __init__(self, function: Callable[[Plan, list[Any]], Any], leaves: Sequence[Any] = ()) -> None:
        plan, (_, _, self.values, has_arrays) = Plan(), split(leaves)
        self.inputs: list[Store] = []
        token = recording.set(plan)
        try:
            returned: list[Any] = []
            self.structure = trees.flatten(
                function(plan, [*placeholders(plan, leaves, self.inputs)]), returned
            )
            self.results = [_result(plan, each) for each in returned]
        finally:
            recording.reset(token)
        self.guards = plan.guards
        self.guards.check(self.values)
        self.backend, self.target = plan.place or ("cpu", default_target())
        made = (each.store for each in self.results if isinstance(each, View))
        self.outputs = list(dict.fromkeys(store for store in made if store.role is Role.SCRATCH))
        self.steps = tidy(plan.steps, self.outputs)
        for store in self.outputs:
            store.role = Role.STATE if has_arrays else Role.OUTPUT
        self._linked: dict[bool, Linked] = {}

    @property
    def work(self) -> list[Work]:
        return [step for step in self.steps if isinstance(step, Work)]

    def linked(self, backend: Backend | None = None) -> Linked:
        """For this back end, or else as the NPU runs it."""
        dispatches = backend is None or backend.dispatches
        if dispatches not in self._linked:
            groups = place([step.task for step in self.work]) if dispatches else None
            self._linked[dispatches] = Linked(self.steps, groups, self.values)
        return self._linked[dispatches]

    def on(self, group: Group) -> Linked | None:
        """With each step on this image that can be, or None if none can."""
        tasks = [step.task for step in self.work]
        others = iter(place([task for task in tasks if not group.member(task)]))
        groups = [group if group.member(task) else next(others) for task in tasks]
        return Linked(self.steps, groups, self.values) if group in groups else None

    def designs(self, values: Sequence[int] | None = None) -> list[Design]:
        """The dispatches on the NPU, in order."""
        linked = self.linked()
        own = iter(linked.dispatches(self.values if values is None else values))
        return [each for s in linked.steps for each in (s.designs if isinstance(s, Host) else [next(own)])]


def _result(plan: Plan, value: Any) -> Any:
    if isinstance(value := leaf(value, "a result"), Array | np.ndarray):
        return plan.constant(value).where
    if value is None or isinstance(value, Expression | int | float | str):
        return value
    raise IronTypeError(
        f"a program returns Arrays, alone or in tuples, lists and dicts, but got {type(value).__name__}"
    )
