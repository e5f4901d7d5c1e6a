"""The steps of attention. A block of queries takes one. A token takes two: teams of cores each attend to a
range of the cache, and then their partial results are merged."""

from dataclasses import dataclass, replace
from functools import lru_cache

from iron.dataflow import Design
from iron.dataflow.device import WORD
from iron.dataflow.patterns.wiring import Grid
from iron.formats.dtypes import U8
from iron.operators.attention.block import BlockWriter
from iron.operators.attention.token import TokenWriter
from iron.operators.attention.unit import AttentionUnit
from iron.operators.attention.writer import Problem
from iron.program import Array, Plan, Task, Unit


@dataclass(frozen=True)
class AttentionTask(Task):
    """Attends: from q, k and v to the result, or for one token to partial results. Or it merges those."""

    unit: AttentionUnit
    grids: tuple[Grid, ...]
    problem: Problem
    merges: bool = False

    def design(self, unit: Unit, grid: Grid) -> Design:
        return _design(self, grid)

    @property
    def partial_bytes(self) -> int:
        return max(TokenWriter(self.unit, grid, self.problem).partial_bytes for grid in self.grids)


def attend(
    plan: Plan,
    unit: AttentionUnit,
    grids: tuple[Grid, ...],
    problem: Problem,
    q: Array,
    k: Array,
    v: Array,
    y: Array,
) -> None:
    """In a block of queries, heads that are no multiple of 32 values take host steps for q and y."""
    if unit.of.size * k.itemsize % WORD:  # the DMA cannot find the start of such a head
        k, v = (plan.padded(x, unit.of.size + 2) for x in (k, v))
        unit = replace(unit, of=replace(unit.of, size=unit.of.size + 2))
    width = unit.of.size if unit.group else unit.of.depth
    inputs, pitches = zip(*(plan.pitched(x, axes=2) for x in (plan.padded(q, width), k, v)), strict=True)
    task, y = AttentionTask(unit, grids, replace(problem, pitches=pitches)), plan.cropped(y, width)
    if unit.group:
        plan.step(task, inputs, (partial := plan.scratch((task.partial_bytes,), U8),))
        plan.step(replace(task, merges=True), (partial,), (y,))
    else:
        plan.step(task, inputs, (y,))


@lru_cache(maxsize=256)
def _design(task: AttentionTask, grid: Grid) -> Design:
    if task.unit.group:
        writer = TokenWriter(task.unit, grid, task.problem)
        sequence = writer.merge() if task.merges else writer.attend(task.partial_bytes)
    else:
        sequence = BlockWriter(task.unit, grid, task.problem).attend()
    return Design(task.unit.image(grid), sequence)
