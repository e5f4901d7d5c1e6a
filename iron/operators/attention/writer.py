"""What the runtime sequences of attention have in common."""

import math
from dataclasses import dataclass

import numpy as np

from iron.dataflow import ObjectFifo
from iron.dataflow.expression import Int
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.wiring import Grid
from iron.formats.dtypes import BF16
from iron.operators.attention.layout import Layout
from iron.operators.attention.unit import AttentionUnit, Team, wired

NO_WINDOW = 1 << 30
Q, K, V, OUT = range(4)


@dataclass(frozen=True)
class Problem:
    """Pitches are the bytes from token to token of q, k and v. `most_positions` bounds `positions`."""

    tokens: int
    heads: int
    kv_heads: int
    positions: Int
    most_positions: int
    window: int
    scale: float
    value_scale: float
    pitches: tuple[int, ...] = ()

    def constants(self, value_scale: float) -> tuple[int, ...]:
        factor = self.scale * math.log2(math.e)
        limits = np.array([-126.75 / factor, 8 / factor], np.float32).view(np.int32)
        return (*_limbs(factor), *limits.tolist(), *_limbs(value_scale))


def _limbs(value: float) -> list[int]:
    high = np.array(value).astype(BF16)
    return [int(limb.view(np.int16)) for limb in (high, np.array(value - float(high)).astype(BF16))]


def covering(a: Int, b: Int) -> Int:
    return (a + b - 1) // b


class Writer:
    def __init__(self, unit: AttentionUnit, grid: Grid, problem: Problem) -> None:
        self.unit, self.grid, self.problem, self.script = unit, grid, problem, Script()
        self.layout: Layout = unit.layout(grid)
        self.team_count = grid.columns // unit.team_columns(grid)

    def team(self, job: int) -> Team:
        """Jobs go to the teams in turn, and each wave of them awaits the one before."""
        if job % self.team_count == 0:
            self.script.wait()
        return wired(self.unit, self.grid)[1][job % self.team_count]

    def send_cache(self, team: Team, head: int, first: Int, count: Int, token: bool = False) -> None:
        """A head that is no multiple of 32 values is sent with what follows it."""
        of, slab = self.layout.of, self.layout.slab
        size = of.size * of.cache_itemsize
        for fifo, argument in ((team.keys, K), (team.values, V)):
            pitch = self.problem.pitches[argument]
            dims = ((slab, size), (count, pitch))
            self.script.send(
                fifo, argument, first * pitch + head * size, of.depth * of.cache_itemsize, dims, token=token
            )
            if token:
                self.script.wait(keep=2)

    def drop(self, fifo: ObjectFifo, argument: int, nbytes: int) -> None:
        """The rest of the last objects goes past the result's end, to a place of the column's own."""
        end = 2 * self.problem.tokens * self.problem.heads * self.layout.of.depth
        if nbytes:
            self.script.receive(fifo, argument, end + fifo.consumers[0].column * fifo.nbytes, nbytes)
