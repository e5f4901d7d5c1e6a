"""Writes the runtime sequence of one step."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle

from iron.dataflow.device import MAX_COUNT, QUEUE_DEPTH, WORD
from iron.dataflow.expression import Int, maximum, same
from iron.dataflow.model import Instruction, ObjectFifo, RuntimeSequence, Transfer, Wait
from iron.dataflow.query import shim_of

Dims = Sequence[tuple[Int, int]]
_COMMANDS = -1  # until we know which argument comes last


class Script:
    """Offsets, lengths and strides are in bytes. `Transfer` says what `dims`, `repeat` and `stride` mean."""

    def __init__(self) -> None:
        self._steps: list[Instruction] = []
        self._tokens: Counter[ObjectFifo] = Counter()
        self._commands: dict[str, int] = {}
        self._command_bytes = 0

    def command(self, fifo: ObjectFifo, *parts: Sequence[Int], token: bool = False) -> None:
        """Send one list of words to all the fifo's cores, or one to each part into which it is split."""
        command = tuple(map(tuple, parts))
        offset = self._commands.setdefault(f"{fifo.nbytes} {command}", self._command_bytes)
        self._command_bytes = max(self._command_bytes, offset + fifo.nbytes)
        self._steps.append(Transfer(fifo, _COMMANDS, offset, fifo.nbytes, 0, token=token, command=command))
        self._tokens[fifo] += 1 if token else 0

    def send(
        self,
        fifo: ObjectFifo,
        argument: int,
        offset: Int,
        length: Int,
        dims: Dims = (),
        repeat: Int = 1,
        stride: int = 0,
        token: bool = False,
    ) -> None:
        """Queue a transfer, in the fifo's own direction. With `token`, `wait` awaits an input too."""
        length, dims = _fitted(length, dims)
        token = token or fifo.producer.kind != "shim"
        self._steps.append(Transfer(fifo, argument, offset, length, 0, repeat, token, dims, stride))
        self._tokens[fifo] += 1 if token else 0

    receive = send

    def wait(self, keep: int = 0) -> None:
        """Await every output but the last `keep` of each fifo."""
        for left in range(max(self._tokens.values(), default=0), keep, -1):
            self._steps += [Wait(fifo) for fifo, count in self._tokens.items() if count >= left]
        self._tokens = Counter({fifo: min(count, keep) for fifo, count in self._tokens.items()})

    def end_wave(self) -> None:
        """Await all outputs, where the cores keep nothing for later. A long step may be cut here."""
        self.wait()
        if self._steps and isinstance(last := self._steps[-1], Wait):
            self._steps[-1] = Wait(last.fifo, ends_wave=True)

    def sequence(self, argument_count: int) -> RuntimeSequence:
        """Finish the sequence by awaiting all outputs. Commands, if any, are one further argument."""
        self.wait()
        steps = [
            s.placed(argument_count, s.offset, s.bd) if isinstance(s, Transfer) and s.command else s
            for s in self._steps
        ]
        ends: list[list[Int]] = [[] for _ in range(argument_count + 1 if self._commands else argument_count)]
        for step in steps:
            if isinstance(step, Transfer):
                ends[step.argument].append(step.end)
        sizes = tuple(maximum(*each) if each else 0 for each in ends)
        return RuntimeSequence(sizes, tuple(numbered(steps)))


class Descriptors:
    """A shim has 4 descriptors for each of its 4 channels, so one is free whenever the queue has room."""

    def __init__(self) -> None:
        self._channels: Counter[int] = Counter()
        self._turns: dict[str, Iterator[int]] = {}

    def take(self, fifo: ObjectFifo) -> int:
        if fifo.name not in self._turns:
            column = shim_of(fifo).column
            first = QUEUE_DEPTH * self._channels[column]
            self._channels[column] += 1
            self._turns[fifo.name] = cycle(range(first, first + QUEUE_DEPTH))
        return next(self._turns[fifo.name])


def numbered(steps: Iterable[Instruction]) -> Iterator[Instruction]:
    descriptors = Descriptors()
    for step in steps:
        if isinstance(step, Transfer) and step.bd != (bd := descriptors.take(step.fifo)):
            step = step.placed(step.argument, step.offset, bd)
        yield step


def _fitted(length: Int, dims: Dims) -> tuple[Int, tuple[tuple[Int, int], ...]]:
    """Describe the same bytes with the fewest dims, or use a spare one to keep counts within their fields."""
    left = [(count, stride) for count, stride in dims if not same(count, 1)]
    while left and same(length, left[0][1]):
        length = length * left.pop(0)[0]
    if len(left) == 1 and isinstance(length, int):
        words, count = length // WORD, left[0][0]
        if words > MAX_COUNT:
            run = WORD * next(n for n in range(MAX_COUNT, 0, -1) if words % n == 0)
            return run, ((length // run, run), *left)
        if not isinstance(count, int) or count > MAX_COUNT:  # the outer count has no field of its own
            return length, ((1, 0), *left)
    return length, tuple(left)
