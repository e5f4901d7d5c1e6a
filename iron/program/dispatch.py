"""The last stage: joining neighbouring steps on one image into a dispatch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import mode
from typing import NamedTuple

from iron.backends.base import Dispatch
from iron.backends.buffers import Role, Store, View
from iron.backends.layout import BUFFER_BYTES, LASTING_BUFFERS, check_fit, flatten, pack, store_sizes
from iron.backends.npu.concessions import Concessions, Cut
from iron.dataflow import Design, Instruction, RuntimeSequence, Transfer, Wait, check
from iron.dataflow.device import QUEUE_DEPTH
from iron.dataflow.patterns.script import numbered
from iron.dataflow.query import bind, transfers
from iron.program.lower import extents
from iron.program.plan import Plan
from iron.program.steps import HostStep, lowered
from iron.program.timing import NPUS, moving_seconds

MAX_SECONDS = 1.0  # This is the modelled time of moving the data. The driver resets a job after 2 s.
MAX_INSTRUCTIONS = 20_000  # They take about 2 MB of the 16 that we keep for them.


def join_steps(plan: Plan, concessions: Concessions | None = None, every_step: bool = False) -> Plan:
    """Make as few dispatches as the NPU's limits allow, and check each one."""
    steps = [lowered(step) for step in plan.steps]
    plan = plan.with_steps(plan.steps)
    cuts = _cuts(steps, concessions) if concessions else []
    if every_step:
        cuts = list(range(len(steps)))
    plan.ranges = list(_ranges(steps, plan.values, cuts))
    plan.dispatches = []
    for indices in plan.ranges:
        on_cores = [step for i in indices if isinstance(step := steps[i], Dispatch)]
        plan.dispatches.append(_joined(on_cores) if on_cores else steps[indices.start])
    check_fit(store_sizes(plan.dispatches))
    for design in designs(plan, plan.values):
        check(design)
    return plan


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


def _ranges(steps: Sequence[Dispatch | HostStep], values: Sequence[int], cuts: list[int]) -> Iterator[range]:
    """Yield the indices of the steps of each dispatch, or of one host step."""
    first = 0
    for end in (*cuts, len(steps)):
        while first < end:
            count = max(_joinable(steps[first:end], values), 1)
            yield range(first, first + count)
            first += count


def _joinable(steps: Sequence[Dispatch | HostStep], values: Sequence[int]) -> int:
    """Count the steps at the front that are on one image, and together within the limits."""
    load = _Load()
    image = None
    for count, step in enumerate(steps):
        if isinstance(step, HostStep) or image not in (None, step.design.image):
            return count
        image = step.design.image
        load.add(step, values)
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

    def add(self, step: Dispatch, values: Sequence[int]) -> None:
        design = bind(step.design, values)
        self._seconds += max(moving_seconds(design, NPUS[design.image.device.target]).values())
        self._instructions += len(design.sequence.steps)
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
        counts: Counter[str] = Counter()
        for index, transfer in enumerate(step.design.sequence.steps):
            if not isinstance(transfer, Transfer):
                continue
            fifo = transfer.fifo.name
            is_constant = step.views[transfer.argument].store.role is Role.CONSTANT
            has_room = not counts[fifo] and last_count.get(fifo, QUEUE_DEPTH) < QUEUE_DEPTH
            if is_commanded and is_constant and has_room and not transfer.token:
                yield Prefetch(number, index, last_step[fifo])
            counts[fifo] += 1
        last_step |= dict.fromkeys(counts, number)
        last_count |= counts


def _joined(steps: Sequence[Dispatch]) -> Dispatch:
    """Make one sequence of the steps' own. Its arguments are whole stores."""
    sizes: dict[Store, int] = {}
    for step in steps:
        for store, nbytes in extents(step):
            sizes[store] = max(sizes.get(store, store.nbytes), nbytes)
    numbers = {store: number for number, store in enumerate(sizes)}
    parts = [_on_whole_stores(step, numbers) for step in steps]

    early: list[list[Instruction]] = [[] for _ in steps]
    moved: set[tuple[int, int]] = set()
    for prefetch in prefetches(steps):
        early[prefetch.earlier_step].append(parts[prefetch.step][prefetch.operation])
        moved.add((prefetch.step, prefetch.operation))

    operations: list[Instruction] = []
    for number, part in enumerate(parts):
        own = [operation for index, operation in enumerate(part) if (number, index) not in moved]
        last_waits = len(own)
        while last_waits and isinstance(own[last_waits - 1], Wait):
            last_waits -= 1
        operations += [*own[:last_waits], *early[number], *own[last_waits:]]
    sequence = RuntimeSequence(tuple(sizes.values()), tuple(numbered(operations)))
    return Dispatch(Design(steps[0].design.image, sequence), tuple(map(View.of, sizes)))


def _on_whole_stores(step: Dispatch, numbers: dict[Store, int]) -> list[Instruction]:
    operations = []
    for operation in step.design.sequence.steps:
        if isinstance(operation, Transfer):
            view = step.views[operation.argument]
            operation = replace(
                operation, argument=numbers[view.store], offset=view.offset + operation.offset
            )
        operations.append(operation)
    return operations
