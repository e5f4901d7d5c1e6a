"""Copies of what a call writes in Arrays, so that it can be undone, and run again."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from iron.backends.buffers import HostBuffer, Role, Store, Variable, View
from iron.dataflow import Int
from iron.program.plan import Plan


def written_state(plan: Plan) -> list[View]:
    """List all that the plan writes in Arrays that exist before the call."""
    return [view for step in plan.steps for view in step.outputs if _is_state(view, plan)]


def overwritten_state(plan: Plan) -> list[View]:
    """List the writes that may destroy what the call has read, after which it could not be run again.

    A write that is surely beyond all earlier reads, as in a KV cache, is none of them.
    """
    ends: dict[Store, list[Int]] = defaultdict(list)  # No read so far goes beyond all of these.
    found = []
    for step in plan.steps:
        for view in step.inputs:
            if _is_state(view, plan):
                end = view.offset + view.span
                ends[view.store] = [*(other for other in ends[view.store] if not _at_most(other, end)), end]
        for view in step.outputs:
            if not all(_at_most(end, view.offset) for end in ends[view.store]):
                found.append(view)
    return found


def _is_state(view: View, plan: Plan) -> bool:
    return view.store.role is Role.STATE and view.store not in plan.output_stores


def _at_most(a: Int, b: Int) -> bool:
    gap = b - a
    return isinstance(gap, int) and gap >= 0


class Snapshot:
    """What some views of Arrays hold now. `buffers` begin with those of the plan's `input_stores`."""

    def __init__(
        self,
        views: Iterable[View],
        input_stores: Sequence[Store],
        buffers: Sequence[HostBuffer],
        values: Sequence[int],
    ) -> None:
        self.arrays: list[np.ndarray] = []
        self._values = values
        self._places: list[tuple[View, Variable]] = []
        for view in views:
            variable = view.store.buffer or buffers[input_stores.index(view.store)]
            assert isinstance(variable, Variable)
            self._places.append((view, variable))
            self.arrays.append(view.over(variable.pull(*view.bounds(values)), values).copy())

    def restore(self) -> None:
        for (view, variable), array in zip(self._places, self.arrays, strict=True):
            bounds = view.bounds(self._values)
            view.over(variable.pull(*bounds), self._values)[...] = array
            variable.push(*bounds)
