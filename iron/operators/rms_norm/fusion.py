"""A norm with a residual reads its rows once, if the steps that read its results can find them anywhere.

A core gives the sum and the result of each row in turn, on one channel, and a transfer cannot take turns
between two arrays. So they go to one, in which each row of the sum is followed by that of the result.
"""

from collections import defaultdict
from dataclasses import replace

from iron.backends.buffers import Role, Store, View
from iron.operators.forms.blocks import BlocksTask
from iron.operators.rows.task import RowsTask
from iron.operators.rows.work import RowStream, RowWork
from iron.program import Plan
from iron.program.fuse import add_fusion
from iron.program.steps import CoreStep, Step
from iron.program.views import is_whole, stores_of


@add_fusion
def interleave_results(plan: Plan) -> dict[CoreStep, list[CoreStep]]:
    users: dict[Store, list[Step]] = defaultdict(list)
    for step in plan.steps:
        for store in stores_of(step.views):
            users[store].append(step)

    changed: dict[CoreStep, CoreStep] = {}
    for norm in plan.core_steps:
        if not (isinstance(norm.task, RowsTask) and _can_interleave(norm.task.work)):
            continue
        y, total, *unused = norm.outputs
        work = norm.task.work
        readers = [(step, view) for view in (y, total) for step in users[view.store] if step is not norm]
        is_scratch = _is_own_scratch(y, norm) and _is_own_scratch(total, norm)
        if not (is_scratch and all(_can_move(step, view, work) for step, view in readers)):
            continue
        pitch = 6 * work.width
        both = Store(Role.SCRATCH, work.lines * pitch)
        for reader, view in readers:
            assert isinstance(reader, CoreStep)
            start = 0 if view is total else 4 * work.width
            moved = View.of(both, start, both.nbytes - start)
            changed[reader] = _reading(changed.get(reader, reader), view.store, moved, pitch)
        own = changed.get(norm, norm)
        assert isinstance(own.task, RowsTask)
        task = replace(own.task, work=replace(own.task.work, interleaves=True))
        changed[norm] = replace(
            own, task=task, outputs=(View.of(Store(Role.SCRATCH, 0)), View.of(both), *unused)
        )
    return {old: [new] for old, new in changed.items()}


def _can_interleave(work: RowWork) -> bool:
    if [kind for kind in work.outputs if kind] != ["y", "sum"] or work.lines == 1 or work.line != work.width:
        return False
    kept = replace(work, interleaves=True).kept()
    return kept.keeps_rows and kept.tile == work.width


def _is_own_scratch(view: View, writer: CoreStep) -> bool:
    is_read = any(each.store is view.store for each in writer.inputs)
    return view.store.role is Role.SCRATCH and is_whole(view) and not is_read


def _can_move(reader: Step, view: View, writer: RowWork) -> bool:
    """Tell whether a step only streams all the rows of this view, and so can take them from anywhere."""
    if not isinstance(reader, CoreStep) or any(each.store is view.store for each in reader.outputs):
        return False
    task = reader.task.in_int8 if isinstance(reader.task, BlocksTask) else reader.task
    if not isinstance(task, RowsTask) or (task.work.lines, task.work.line) != (writer.lines, writer.line):
        return False
    reads = [(index, each) for index, each in enumerate(reader.inputs) if each.store is view.store]
    return all(index < len(task.work.streams) and is_whole(each) for index, each in reads)


def _reading(step: CoreStep, old: Store, new: View, pitch: int) -> CoreStep:
    """Have a step read its rows of `old` from `new`, `pitch` bytes apart."""

    def with_pitch(task: RowsTask) -> RowsTask:
        pairs = zip(task.work.streams, step.inputs, strict=False)
        streams = tuple(RowStream(s.itemsize, pitch) if view.store is old else s for s, view in pairs)
        return replace(task, work=replace(task.work, streams=streams))

    inputs = tuple(new if view.store is old else view for view in step.inputs)
    if isinstance(step.task, BlocksTask):
        return replace(step, task=replace(step.task, in_int8=with_pitch(step.task.in_int8)), inputs=inputs)
    assert isinstance(step.task, RowsTask)
    return replace(step, task=with_pitch(step.task), inputs=inputs)
