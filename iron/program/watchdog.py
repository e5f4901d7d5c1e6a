"""Keeps each dispatch well within the 2 s after which the driver resets it.

The full cost model must first run kernels on `sim`. So this goes by a bound: a step's time for moving its
data, times its task's `slowdown`, at the furthest values that the plan's parameters may take.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from iron.dataflow import Design, Instruction, RuntimeSequence, Transfer
from iron.dataflow.expression import evaluate
from iron.dataflow.patterns.script import numbered
from iron.dataflow.query import bind, known, transfers
from iron.program.plan import Plan
from iron.program.steps import CoreStep, Step
from iron.program.timing import NPUS

MAX_SECONDS = 1.0

_UNBOUNDED = 1 << 31


class Watchdog:
    def __init__(self, plan: Plan) -> None:
        furthest = _furthest_values(plan)
        self._values = [plan.values] if furthest == plan.values else [plan.values, furthest]
        self._seconds: dict[Design, float] = {}
        self._pieces: dict[Design, list[Design]] = {}

    def seconds(self, step: CoreStep) -> float:
        """Bound the modelled time of a lowered step."""
        assert step.lowered is not None
        design = step.lowered.design
        if design not in self._seconds:
            self._seconds[design] = self._bound(design, step)
        return self._seconds[design]

    def shortened(self, step: Step) -> list[Step]:
        """Cut a step that may be too long into several, between the waves that its design marks."""
        if not isinstance(step, CoreStep) or self.seconds(step) <= MAX_SECONDS:
            return [step]
        assert step.lowered is not None
        design = step.lowered.design
        if design not in self._pieces:
            self._pieces[design] = [_part(design, numbered(piece)) for piece in self._cut(design, step)]
        return [replace(step, lowered=step.lowered._replace(design=piece)) for piece in self._pieces[design]]

    def _cut(self, design: Design, step: CoreStep) -> Iterator[list[Instruction]]:
        piece: list[Instruction] = []
        total = 0.0
        for wave in _waves(design.sequence.steps):
            seconds = self._bound(_part(design, wave), step)
            if piece and total + seconds > MAX_SECONDS:
                yield piece
                piece, total = [], 0.0
            piece += wave
            total += seconds
        yield piece

    def _bound(self, design: Design, step: CoreStep) -> float:
        npu = NPUS[design.image.device.target]
        moving = 0.0
        for values in self._values:
            moved: Counter[str] = Counter()
            for transfer in transfers(bind(design, values).sequence):
                moved[transfer.fifo.name] += known(transfer.nbytes)
            stream = max(moved.values(), default=0) / npu.stream_bytes_per_cycle / npu.clock_hz
            moving = max(moving, stream, moved.total() / npu.dram_bytes_per_second)
        return max(npu.step_seconds) + step.task.slowdown * moving


def _part(design: Design, instructions: Iterable[Instruction]) -> Design:
    return Design(design.image, RuntimeSequence(design.sequence.arguments, tuple(instructions)))


def _waves(instructions: Sequence[Instruction]) -> Iterator[list[Instruction]]:
    """Split after each wait that ends a wave. Clipping an output may have doubled that wait."""
    wave: list[Instruction] = []
    tokens = 0
    for each in instructions:
        wave.append(each)
        if isinstance(each, Transfer):
            tokens += 1 if each.token else 0
            continue
        tokens -= 1
        if each.ends_wave and not tokens:
            yield wave
            wave = []
    if wave:
        yield wave


def _furthest_values(plan: Plan) -> list[int]:
    """Raise each int parameter as far as the guards allow, such as a position to the end of its cache."""
    values = list(plan.values)

    def holds(number: int, value: int) -> bool:
        tried = [*values[:number], value, *values[number + 1 :]]
        return all(evaluate(gap, tried) >= 0 for gap in plan.guards)

    for number in range(len(values) - len(plan.derived)):
        if type(values[number]) is int and not holds(number, _UNBOUNDED):
            beyond = _UNBOUNDED
            while beyond - values[number] > 1:
                middle = (values[number] + beyond) // 2
                if holds(number, middle):
                    values[number] = middle
                else:
                    beyond = middle
    return values
