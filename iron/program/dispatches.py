"""Joining neighbouring steps on one image into a dispatch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from iron.backends.layout import BUFFER_BYTES, LASTING_BUFFERS, pack
from iron.backends.schedule import Cores, Role, Step, Store, View
from iron.dataflow import Design, Instruction, RuntimeSequence, Transfer, Wait
from iron.dataflow.device import QUEUE_DEPTH
from iron.dataflow.patterns.script import numbered
from iron.dataflow.query import bind, transfers
from iron.program.edges import extent
from iron.program.model import NPUS, moving_seconds

MAX_SECONDS = 1.0  # modelled, of moving the data. The driver resets a job after 2 s
MAX_INSTRUCTIONS = 20_000  # about 2 MB of the 16 that we keep for them


def batches(steps: Sequence[Step], values: Sequence[int]) -> Iterator[range]:
    """The indices of the steps of each dispatch, or of one host step."""
    first, load = 0, _Load()
    for index, step in enumerate(steps):
        previous = steps[index - 1]
        is_same = (
            isinstance(step, Cores)
            and isinstance(previous, Cores)
            and step.design.image is previous.design.image
        )
        if index and not (is_same and load.takes(step, values)):
            yield range(first, index)
            first, load = index, _Load()
        if index == first:
            load.takes(step, values)
    if steps:
        yield range(first, len(steps))


class _Load:
    def __init__(self) -> None:
        self._seconds, self._instructions, self._bytes = 0.0, 0, 0
        self._lasting: dict[Role, dict[Store, int]] = {Role.STATE: {}, Role.CONSTANT: {}}

    def takes(self, step: Step, values: Sequence[int]) -> bool:
        """Adds the step. Is there still room?"""
        if not isinstance(step, Cores):
            return False
        design = bind(step.design, values)
        self._seconds += max(moving_seconds(design, NPUS[design.image.device.target]).values())
        self._instructions += len(design.sequence.steps)
        for view, nbytes in zip(step.views, step.design.sequence.arguments, strict=True):
            if (group := self._lasting.get(view.store.role)) is not None:
                self._bytes += 0 if view.store in group else view.store.nbytes
                group[view.store] = max(group.get(view.store, view.store.nbytes), extent(view, nbytes))
        fits = 2 * self._bytes < BUFFER_BYTES or len(pack(*self._lasting.values()).sizes) <= LASTING_BUFFERS
        return fits and self._seconds <= MAX_SECONDS and self._instructions <= MAX_INSTRUCTIONS


def prefetches(steps: Sequence[Cores]) -> Iterator[tuple[int, int, int]]:
    """Constants, such as weights, can be on their way while other units work.

    Gives (step, index in its sequence, earlier step before whose last waits that transfer can be queued).
    """
    last: dict[str, tuple[int, int]] = {}  # the step that used a fifo last, and how many times
    for number, step in enumerate(steps):
        # Cores that wait for a command are not disturbed by data that comes early.
        is_commanded = any(transfer.command for transfer in transfers(step.design.sequence))
        used: Counter[str] = Counter()
        for index, each in enumerate(step.design.sequence.steps):
            if isinstance(each, Transfer):
                name, is_constant = each.fifo.name, step.views[each.argument].store.role is Role.CONSTANT
                earlier, queued = last.get(name, (0, QUEUE_DEPTH))
                if (
                    is_commanded
                    and is_constant
                    and not used[name]
                    and not each.token
                    and queued < QUEUE_DEPTH
                ):
                    yield number, index, earlier
                used[name] += 1
        last |= {name: (number, count) for name, count in used.items()}


def join(steps: Sequence[Cores]) -> Cores:
    """Its arguments are whole stores."""
    sizes: dict[Store, int] = {}
    for step in steps:
        for view, nbytes in zip(step.views, step.design.sequence.arguments, strict=True):
            sizes[view.store] = max(sizes.get(view.store, view.store.nbytes), extent(view, nbytes))
    numbers = {store: number for number, store in enumerate(sizes)}

    def moved(each: Instruction, views: Sequence[View]) -> Instruction:
        if not isinstance(each, Transfer):
            return each
        view = views[each.argument]
        return replace(each, argument=numbers[view.store], offset=view.offset + each.offset)

    parts = [[moved(each, step.views) for each in step.design.sequence.steps] for step in steps]
    early: list[list[Instruction]] = [[] for _ in steps]
    hoisted = set()
    for number, index, earlier in prefetches(steps):
        early[earlier].append(parts[number][index])
        hoisted.add((number, index))
    joined: list[Instruction] = []
    for number, part in enumerate(parts):
        own = [each for index, each in enumerate(part) if (number, index) not in hoisted]
        waits = next((i for i in range(len(own), 0, -1) if not isinstance(own[i - 1], Wait)), 0)
        joined += [*own[:waits], *early[number], *own[waits:]]
    sequence = RuntimeSequence(tuple(sizes.values()), tuple(numbered(joined)))
    return Cores(Design(steps[0].design.image, sequence), tuple(map(View.of, sizes)))
