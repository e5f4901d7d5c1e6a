"""The last stage: joining neighbouring steps on one image into a dispatch."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from statistics import mode
from typing import NamedTuple

from iron.backends.base import Dispatch
from iron.backends.buffers import Role, Store, View
from iron.backends.layout import (
    ALIGNMENT,
    BUFFER_BYTES,
    LASTING_BUFFERS,
    check_fit,
    flatten,
    pack,
    store_sizes,
)
from iron.backends.npu.concessions import Concessions, Cut
from iron.dataflow import Design, Expression, Instruction, Int, RuntimeSequence, Transfer, Wait
from iron.dataflow.device import QUEUE_DEPTH
from iron.dataflow.patterns.script import Descriptors
from iron.dataflow.query import transfers
from iron.dataflow.sequence_checks import check_arguments
from iron.program.lower import extents, lower, portable
from iron.program.plan import Plan
from iron.program.steps import CoreStep, HostStep, Step, lowered
from iron.program.watchdog import MAX_SECONDS, Watchdog

MAX_INSTRUCTIONS = 20_000  # They take about 2 MB of the 16 that we keep for them.


def join_steps(plan: Plan, concessions: Concessions | None = None, every_step: bool = False) -> Plan:
    """Make as few dispatches as the NPU's limits allow."""
    watchdog = Watchdog(plan)
    plan = plan.with_steps([piece for step in plan.steps for piece in watchdog.shortened(step)])
    steps = [lowered(step) for step in plan.steps]
    cuts = _cuts(steps, concessions) if concessions else []
    if every_step:
        cuts = list(range(len(steps)))
    plan.ranges = list(_ranges(plan.steps, watchdog, cuts))
    plan.dispatches = []
    joined: dict[Hashable, Design] = {}
    for indices in plan.ranges:
        on_cores = [step for i in indices if isinstance(step := steps[i], Dispatch)]
        plan.dispatches.append(_joined(on_cores, joined) if on_cores else steps[indices.start])
    check_fit(store_sizes(plan.dispatches))
    return plan


def for_cpu(plan: Plan) -> Plan:
    """Lower an optimized plan as `cpu` runs it."""
    return keep_steps_apart(lower(portable(plan)))


def keep_steps_apart(plan: Plan) -> Plan:
    """Make each step a dispatch of its own, as `cpu` takes them."""
    plan = plan.with_steps(plan.steps)
    plan.ranges = [range(i, i + 1) for i in range(len(plan.steps))]
    plan.dispatches = [lowered(step) for step in plan.steps]
    return plan


def designs(plan: Plan, values: Sequence[int]) -> list[Design]:
    """Return the joined dispatches as the NPU gets them, for these values of the parameters."""
    return [flatten(each, values)[0] for each in plan.dispatches if isinstance(each, Dispatch)]


def _cuts(steps: Sequence[Dispatch | HostStep], concessions: Concessions) -> list[int]:
    """List the steps at which a dispatch must begin, because longer ones have failed."""
    designs = {index: step.design for index, step in enumerate(steps) if isinstance(step, Dispatch)}
    cuts: list[int] = []
    for image in {design.image for design in designs.values()}:
        own = {index: design for index, design in designs.items() if design.image is image}
        if (cut := concessions.cut(image)) is Cut.STEP:
            cuts += own
        elif cut is Cut.LAYER:
            # Each layer repeats the same designs, most of them once. The first of those marks its start.
            counts = Counter(own.values())
            layers = mode([count for count in counts.values() if count > 1] or counts.values())
            marker = next(design for design, count in counts.items() if count == layers)
            cuts += [index for index, design in own.items() if design is marker][1:]
    return sorted(cuts)


def _ranges(steps: Sequence[Step], watchdog: Watchdog, cuts: list[int]) -> Iterator[range]:
    """Yield the indices of the steps of each dispatch, or of one host step."""
    first = 0
    for end in (*cuts, len(steps)):
        while first < end:
            count = max(_joinable(steps[first:end], watchdog), 1)
            yield range(first, first + count)
            first += count


def _joinable(steps: Sequence[Step], watchdog: Watchdog) -> int:
    """Count the steps at the front that are on one image, and together within the limits."""
    load = _Load()
    image = None
    for count, step in enumerate(steps):
        if (
            not isinstance(step, CoreStep)
            or not step.lowered
            or image not in (None, step.lowered.design.image)
        ):
            return count
        image = step.lowered.design.image
        load.add(step.lowered, watchdog.seconds(step))
        if not load.fits:
            return count
    return len(steps)


class _Load:
    """What the steps of one dispatch need so far."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._instructions = 0
        self._lasting_bytes = 0
        self._lasting: dict[Role, dict[Store, int]] = {Role.STATE: {}, Role.CONSTANT: {}}

    def add(self, step: Dispatch, seconds: float) -> None:
        self._seconds += seconds
        self._instructions += len(step.design.sequence.steps)
        for store, nbytes in extents(step):
            if store.role in self._lasting:
                sizes = self._lasting[store.role]
                if store not in sizes:
                    self._lasting_bytes += store.nbytes
                sizes[store] = max(sizes.get(store, store.nbytes), nbytes)

    @property
    def fits(self) -> bool:
        if self._seconds > MAX_SECONDS or self._instructions > MAX_INSTRUCTIONS:
            return False
        if 2 * self._lasting_bytes < BUFFER_BYTES:  # So few surely fit, and packing them takes time.
            return True
        return len(pack(*self._lasting.values()).sizes) <= LASTING_BUFFERS


class Prefetch(NamedTuple):
    """A transfer of a constant, such as weights, that can be on its way while other units work."""

    step: int
    operation: int  # This is its index in the step's sequence.
    earlier_step: int  # It can be queued before the last waits of this step.


def prefetches(steps: Sequence[Dispatch]) -> Iterator[Prefetch]:
    last_step: dict[str, int] = {}  # This is the step that used each fifo last,
    last_count: dict[str, int] = {}  # and this is how many transfers it queued there.
    for number, step in enumerate(steps):
        # Cores that wait for a command are not disturbed by data that comes early.
        is_commanded = any(transfer.command for transfer in transfers(step.design.sequence))
        constants = {i for i, view in enumerate(step.views) if view.store.role is Role.CONSTANT}
        counts: Counter[str] = Counter()
        for index, transfer in enumerate(step.design.sequence.steps):
            if not isinstance(transfer, Transfer):
                continue
            fifo = transfer.fifo.name
            has_room = fifo not in counts and last_count.get(fifo, QUEUE_DEPTH) < QUEUE_DEPTH
            if has_room and is_commanded and not transfer.token and transfer.argument in constants:
                yield Prefetch(number, index, last_step[fifo])
            counts[fifo] += 1
        last_step |= dict.fromkeys(counts, number)
        last_count |= counts


def _joined(steps: Sequence[Dispatch], known: dict[Hashable, Design]) -> Dispatch:
    """Make one dispatch of the steps. Its arguments are whole stores.

    A model's layers differ only in their weights, and in where their part of an Array begins. That start goes
    in the view, and not in the transfers, so all layers share one design, which is written once.
    """
    sizes: dict[Store, int] = {}
    starts: dict[Store, int] = {}
    for step in steps:
        for view, (store, nbytes) in zip(step.views, extents(step), strict=True):
            sizes[store] = max(sizes.get(store, store.nbytes), nbytes)
            if store.role is Role.STATE:
                start = view.offset.constant if isinstance(view.offset, Expression) else view.offset
                starts[store] = min(starts.get(store, store.nbytes), max(start - start % ALIGNMENT, 0))
    numbers = {store: number for number, store in enumerate(sizes)}
    places = tuple(
        tuple((numbers[view.store], view.offset - starts.get(view.store, 0)) for view in step.views)
        for step in steps
    )
    views = tuple(
        View.of(store, starts.get(store, 0), store.nbytes - starts.get(store, 0)) for store in sizes
    )
    key = (*(step.design for step in steps), places, *((store.role, size) for store, size in sizes.items()))
    if key not in known:
        sequence = RuntimeSequence(tuple(sizes.values()), _instructions(steps, places))
        known[key] = Design(steps[0].design.image, sequence)
        # Each step has been checked, and leaves the cores as it found them. So only the buffers are left.
        check_arguments(pack(*store_sizes([Dispatch(known[key], views)])).sizes)
    return Dispatch(known[key], views)


_Places = Sequence[
    tuple[int, Int]
]  # For each of a step's views, these are its argument and its offset there.


def _instructions(steps: Sequence[Dispatch], places: Sequence[_Places]) -> tuple[Instruction, ...]:
    """Move each transfer to its place. A long prompt has tens of thousands, so each is made only once."""
    descriptors, operations = Descriptors(), list[Instruction]()
    for number, run in _in_order(steps):
        for operation in run:
            if isinstance(operation, Transfer):
                argument, start = places[number][operation.argument]
                bd = descriptors.take(operation.fifo)
                operation = operation.placed(argument, start + operation.offset, bd)
            operations.append(operation)
    return tuple(operations)


def _in_order(steps: Sequence[Dispatch]) -> Iterator[tuple[int, Sequence[Instruction]]]:
    """Yield runs of instructions with the number of their step. Prefetches precede an earlier one's waits."""
    early: list[list[Prefetch]] = [[] for _ in steps]
    moved: list[set[int]] = [set() for _ in steps]
    for prefetch in prefetches(steps):
        early[prefetch.earlier_step].append(prefetch)
        moved[prefetch.step].add(prefetch.operation)
    for number, step in enumerate(steps):
        own = [each for index, each in enumerate(step.design.sequence.steps) if index not in moved[number]]
        last_waits = len(own)
        while last_waits and isinstance(own[last_waits - 1], Wait):
            last_waits -= 1
        yield number, own[:last_waits]
        for prefetch in early[number]:
            yield prefetch.step, [steps[prefetch.step].design.sequence.steps[prefetch.operation]]
        yield number, own[last_waits:]
