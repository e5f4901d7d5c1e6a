"""The fourth stage: giving each step of the cores its design, and each array its place in memory."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from iron.backends.base import Dispatch, copy
from iron.backends.buffers import Role, Store, View
from iron.backends.layout import aligned
from iron.dataflow import Design, Expression, Instruction, Int, RuntimeSequence, Transfer, Wait, check_step
from iron.dataflow.expression import Slots, same
from iron.dataflow.patterns.script import numbered
from iron.dataflow.query import WORD, bind, command_words, known, written_arguments
from iron.errors import DesignError, IronValueError
from iron.program.plan import Plan
from iron.program.steps import CoreStep, HostStep, Step, lowered
from iron.program.views import may_overlap

SLACK = 256 << 10  # A step whose reach beyond its input depends on the parameters gets this many bytes.


def lower(plan: Plan) -> Plan:
    plan = write_designs(plan)
    plan = protect_neighbours(plan)
    plan = share_scratch(plan)
    return plan


def portable(plan: Plan) -> Plan:
    """Replace every task that has a portable one."""

    def replaced(step: Step) -> Step:
        task = step.task.portable() if isinstance(step, CoreStep) else None
        return replace(step, task=task) if isinstance(step, CoreStep) and task else step

    return plan.with_steps([replaced(step) for step in plan.steps])


def write_designs(plan: Plan) -> Plan:
    """Have each task write its design: for its placement, or without one for the most cores it can use."""
    plan = plan.with_steps(plan.steps)
    commands = _Commands()
    designs: dict[object, Design] = {}
    for index, step in enumerate(plan.steps):
        if isinstance(step, HostStep):
            continue
        key = step.task, step.placement
        if key not in designs:
            designs[key] = _design(step)
            check_step(bind(designs[key], plan.values))
        design = designs[key]
        dispatch = Dispatch(design, step.views + commands.add(design))
        _check_arguments(plan, step, dispatch)
        plan.steps[index] = replace(step, lowered=dispatch)
    # On some grids a task has nothing to do.
    plan.steps = [
        s for s in plan.steps if isinstance(s, HostStep) or (s.lowered and s.lowered.design.sequence.steps)
    ]
    if commands.store.nbytes:
        plan.computed[commands.store] = commands.words
    return plan


def _design(step: CoreStep) -> Design:
    task = step.task
    if step.placement:
        return step.placement.design(task)
    return task.host_design()


def _check_arguments(plan: Plan, step: CoreStep, dispatch: Dispatch) -> None:
    design, views = dispatch
    sizes = design.sequence.arguments
    if len(views) != len(sizes):
        raise DesignError(f"{design.image.name} takes {len(sizes)} arguments, but is given {len(views)}")
    for view, nbytes in zip(views, sizes, strict=True):
        beyond = nbytes - view.nbytes
        if step.placement and isinstance(beyond, Expression):
            plan.guard((beyond, SLACK), _too_far)


def _too_far(beyond: int, most: int) -> Exception:
    return DesignError(f"a step reaches {beyond:,} bytes beyond a slice, but the limit is {most:,}")


class _Commands:
    """The commands of all of a plan's steps, as one array that the host writes for each call."""

    def __init__(self) -> None:
        self.store = Store(Role.INPUT, 0)
        self._arguments: dict[Design, tuple[View, ...]] = {}
        self._views: dict[Hashable, View] = {}
        self._words = np.zeros(0, np.int32)
        # A word that depends on the parameters is its entry in `_words` plus one in the table of `_slots`.
        self._slots = Slots()
        self._varying_words = np.zeros(0, np.int64)
        self._varying_slots = np.zeros(0, np.int64)

    def add(self, design: Design) -> tuple[View, ...]:
        """Return the design's last argument, if it has commands. Steps with the same ones share it."""
        if design not in self._arguments:
            words = command_words(design)
            self._arguments[design] = (self._view(words, design),) if words else ()
        return self._arguments[design]

    def words(self, values: Sequence[int]) -> np.ndarray:
        if not self._varying_words.size:
            return self._words
        table = np.array(self._slots.table(values))
        wide = self._words[self._varying_words] + table[self._varying_slots]
        words = self._words.copy()
        words[self._varying_words] = wide
        if (words[self._varying_words] != wide).any():
            raise IronValueError(
                f"the int arguments {list(values)} make a command that does not fit an int32"
            )
        return words

    def _view(self, words: dict[int, Int], design: Design) -> View:
        nbytes = known(design.sequence.arguments[-1])
        key = nbytes, repr(words)
        if key not in self._views:
            self._views[key] = View.of(self.store, self.store.nbytes, nbytes)
            self._append(words, nbytes)
        return self._views[key]

    def _append(self, words: dict[int, Int], nbytes: int) -> None:
        first = self._words.size
        self.store.nbytes += nbytes
        self._words = np.pad(self._words, (0, nbytes // WORD))
        varying: dict[int, int] = {}
        for offset, word in words.items():
            index = first + offset // WORD
            self._words[index], slot = self._slots.add(word)
            if slot:
                varying[index] = slot
        self._varying_words = np.append(self._varying_words, np.fromiter(varying, np.int64))
        self._varying_slots = np.append(self._varying_slots, np.fromiter(varying.values(), np.int64))


def protect_neighbours(plan: Plan) -> Plan:
    """Keep each placed step from writing beside its outputs.

    On the NPU nothing stops a DMA at the end of an array, and it moves only whole words. An array gets room
    behind it for what steps write there, but a slice has neighbours instead. `cpu` needs none of this.
    """
    steps: list[Step] = []
    for step in plan.steps:
        if isinstance(step, CoreStep) and step.placement:
            steps += _protected(step, plan.values)
        else:
            steps.append(step)
    return plan.with_steps(steps)


def _protected(step: CoreStep, values: Sequence[int]) -> list[Step]:
    """Clip the step's transfers where that is enough, and else have the host copy to or from scratch."""
    dispatch = step.lowered
    assert dispatch is not None
    before: list[Step] = []
    after: list[Step] = []
    written = written_arguments(dispatch.design)
    arguments = list(enumerate(zip(dispatch.views, dispatch.design.sequence.arguments, strict=True)))
    reads = [View.of(view.store, view.offset, nbytes) for i, (view, nbytes) in arguments if i not in written]
    for i, (view, nbytes) in arguments:
        is_aligned = same(view.offset % WORD, 0) or same(nbytes, 0)
        if is_aligned and i not in written:
            continue
        if is_aligned and not any(may_overlap(view, read) for read in reads):
            if _spares_neighbours(view, nbytes):
                continue
            if clipped := _clipped(dispatch, i, values):
                dispatch = clipped
                continue
        size = view.store.nbytes if isinstance(view.nbytes, Expression) else view.nbytes
        between = replace(view, store=Store(Role.SCRATCH, size), offset=0)
        if i in written:
            after.append(HostStep(copy, (between,), (view,)))
        else:
            before.append(HostStep(copy, (view,), (between,)))
        dispatch = dispatch._replace(views=(*dispatch.views[:i], between, *dispatch.views[i + 1 :]))
    return [*before, replace(step, lowered=dispatch), *after]


def _spares_neighbours(view: View, written: Int) -> bool:
    beyond = written - view.nbytes
    stays_within = isinstance(beyond, int) and beyond <= 0
    return stays_within or same(view.offset + view.nbytes, view.store.nbytes)


def _clipped(dispatch: Dispatch, argument: int, values: Sequence[int]) -> Dispatch | None:
    """Send all that goes beyond this output to a further argument, if the transfers can be cut there."""
    limit = dispatch.views[argument].nbytes
    sequence = dispatch.design.sequence
    dump = Store(Role.SCRATCH, 0)
    operations: list[Instruction] = []
    pieces: dict[str, deque[int]] = {}  # For each fifo, this counts the pieces of each unawaited transfer.
    for operation in sequence.steps:
        if isinstance(operation, Wait):
            operations += [operation] * pieces[operation.fifo.name].popleft()
            continue
        parts: list[Transfer] | None = [operation]
        if operation.argument == argument:
            parts = _cut(operation, limit, dump, len(dispatch.views))
        if parts is None:
            return None
        if operation.token:
            pieces.setdefault(operation.fifo.name, deque()).append(len(parts))
        operations += parts
    sizes = [*sequence.arguments, dump.nbytes]
    sizes[argument] = limit
    design = Design(dispatch.design.image, RuntimeSequence(tuple(sizes), tuple(numbered(operations))))
    try:
        check_step(bind(design, values))
    except DesignError:  # The queue is full, or the output is no whole number of words.
        return None
    return Dispatch(design, (*dispatch.views, View.of(dump)))


def _cut(transfer: Transfer, limit: Int, dump: Store, dump_argument: int) -> list[Transfer] | None:
    """Split off what goes beyond `limit`, and grow `dump` to take it."""
    over = transfer.end - limit
    length = transfer.length
    if isinstance(over, int) and over <= 0:
        return [transfer]
    if not (isinstance(over, int) and isinstance(length, int) and same(transfer.nbytes, length)):
        return None
    dumped = min(over, length)
    rest = replace(transfer, argument=dump_argument, offset=dump.nbytes, length=dumped)
    dump.nbytes += dumped
    return [replace(transfer, length=length - dumped), rest] if dumped < length else [rest]


def share_scratch(plan: Plan) -> Plan:
    """Put all scratch in one store, where arrays that are never live together overlap."""
    sizes: dict[Store, int] = {}
    last_use: dict[Store, int] = {}
    for index, step in enumerate(plan.steps):
        for store, nbytes in extents(lowered(step)):
            if store.role is Role.SCRATCH:
                sizes[store] = aligned(max(sizes.get(store, store.nbytes), nbytes))
                last_use[store] = index
    whole = Store(Role.SCRATCH, 0)
    offsets: dict[Store, int] = {}
    live: list[Store] = []

    def moved(view: View) -> View:
        store = view.store
        if store not in sizes:
            return view
        if store not in offsets:
            offsets[store] = _first_gap([(offsets[other], sizes[other]) for other in live], sizes[store])
            whole.nbytes = max(whole.nbytes, offsets[store] + sizes[store])
            live.append(store)
        return replace(view, store=whole, offset=offsets[store] + view.offset)

    steps: list[Step] = []
    for index, step in enumerate(plan.steps):
        if isinstance(step, HostStep):
            inputs = tuple(map(moved, step.inputs))
            steps.append(step._replace(inputs=inputs, outputs=tuple(map(moved, step.outputs))))
        else:
            assert step.lowered is not None
            views = tuple(map(moved, step.lowered.views))
            steps.append(replace(step, lowered=step.lowered._replace(views=views)))
        live[:] = [store for store in live if last_use[store] > index]
    return plan.with_steps(steps)


def _first_gap(taken: list[tuple[int, int]], nbytes: int) -> int:
    start = 0
    for offset, size in sorted(taken):
        if offset - start >= nbytes:
            break
        start = max(start, offset + size)
    return start


def extents(step: Dispatch | HostStep) -> Iterator[tuple[Store, int]]:
    """Yield the store of each of the step's views, and how large it must be for all that the step touches."""
    reaches = step.design.sequence.arguments if isinstance(step, Dispatch) else [0] * len(step.views)
    for view, nbytes in zip(step.views, reaches, strict=True):
        end = view.offset + nbytes
        if isinstance(end, Expression):
            beyond = nbytes - view.nbytes
            end = view.store.nbytes + (SLACK if isinstance(beyond, Expression) else max(beyond, 0))
        yield view.store, end
