"""The cores of the attention unit, and the one loop nest that they all run."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from iron.dataflow import COLUMNS, Acquire, Call, Image, Kernel, Loop, ObjectFifo, Release, Rtp, Tile
from iron.dataflow.model import Statement
from iron.dataflow.patterns.wiring import Grid, Wiring, apply, commanded
from iron.operators.attention.layout import JOB_BYTES, STACK, Heads, Job, Layout, block_layout, token_layout
from iron.operators.common.kernels import source
from iron.program import Unit

_KERNELS = {
    "queries": ("begin", "collect_queries", "collect_part", "arrange"),
    "products": ("score", "weigh"),
    "softmax": ("softmax", "divide", "report", "merge"),
}


class Team(NamedTuple):
    """Cores that see the same objects."""

    keys: ObjectFifo  # also the commands, and partial results
    values: ObjectFifo  # also the queries. It may be the same fifo
    results: tuple[ObjectFifo, ...]  # of each column


@dataclass(frozen=True)
class AttentionUnit(Unit):
    """For one token if `kv_heads` and `group` are given, and else for blocks of queries."""

    of: Heads
    kv_heads: int = 0
    group: int = 0
    tile_size: int | None = None

    def image(self, grid: Grid) -> Image:
        return wired(self, grid)[0]

    def team_columns(self, grid: Grid) -> int:
        """A grid that leaves room for other units takes one shim input a column, so two columns pair up."""
        return 2 if self.group and grid.columns % 2 == 0 and grid.columns < COLUMNS[grid.target] else 1

    def layout(self, grid: Grid) -> Layout:
        return _layout(self, grid)


def grids(unit: AttentionUnit, target: str, columns: int | None, channels: int | None) -> tuple[Grid, ...]:
    """Blocks of queries take all the cores, and so an image of their own. A token can share one."""
    most = COLUMNS[target]
    widths = [columns] if columns else [n for n in (8, 4, 2, 1) if n <= most] if unit.group else [most]
    return tuple(Grid(target, n, channels or (2 if unit.group else 4)) for n in widths)


@cache
def _layout(unit: AttentionUnit, grid: Grid) -> Layout:
    if not unit.group:
        return block_layout(unit.of, grid.channels, unit.tile_size)
    fifos = min(grid.columns, 2)
    return token_layout(
        unit.of, unit.kv_heads, unit.group, unit.team_columns(grid), grid.channels, fifos, unit.tile_size
    )


@cache
def wired(unit: AttentionUnit, grid: Grid) -> tuple[Image, tuple[Team, ...]]:
    wiring, width = Wiring(grid), unit.team_columns(grid)
    teams = tuple(_add_team(wiring, unit, range(c, c + width)) for c in range(0, grid.columns, width))
    return wiring.image("attention"), teams


def _add_team(wiring: Wiring, unit: AttentionUnit, columns: range) -> Team:
    layout = unit.layout(wiring.grid)
    tiles = tuple(Tile.core(column, i) for column in columns for i in range(wiring.grid.channels))
    inputs = [
        ObjectFifo(f"{name}_{columns[0]}", Tile.shim(column), tiles, layout.object_bytes, layout.buffers)
        for name, column in (("keys", columns[0]), ("values", columns[-1]))[: layout.fifos]
    ]
    wiring.fifos += inputs
    ports = [wiring.join("results", column, layout.result_bytes) for column in columns]
    team = Team(inputs[0], inputs[-1], tuple(port.shim for port in ports))
    for member, result in enumerate(fifo for port in ports for fifo in port.cores):
        _add_core(wiring, unit, team, member, result)
    return team


def _add_core(wiring: Wiring, unit: AttentionUnit, team: Team, member: int, result: ObjectFifo) -> None:
    layout, tile, (keys, values, _) = unit.layout(wiring.grid), result.producer, team
    command, work = wiring.buffer("command", tile, JOB_BYTES), wiring.buffer("work", tile, layout.work_bytes)
    kernels = {
        name: Kernel(f"attention_{name}", source(f"attention/{stem}", **layout.defines))
        for stem, names in _KERNELS.items()
        for name in names
    }

    def times(word: str, *body: Statement) -> Loop:
        return Loop(Rtp(command, Job._fields.index(word)), body)

    score, weigh = apply(kernels["score"], keys, work), apply(kernels["weigh"], values, work)
    softmax = Call(kernels["softmax"], (work,))
    body: list[Statement] = [
        Call(kernels["begin"], (command, work, member)),
        times("query_objects", *apply(kernels["collect_queries"], values, work)),
        Call(kernels["arrange"], (work,)),
    ]
    if keys is values:
        body += [
            times("spans", Loop(layout.span, score), softmax, Loop(layout.span, weigh)),
            *(times("tail", *score), softmax, times("tail", *weigh)),
            times("junk", Acquire(keys), Release(keys)),
        ]
    else:
        body.append(times("spans", *score, softmax, *weigh))
    if unit.group:
        collect = times("part_objects", *apply(kernels["collect_part"], keys, work))
        body.append(times("parts", collect, Call(kernels["merge"], (work,))))
    body.append(times("pieces", *apply(kernels["divide"], work, result)))
    if unit.group:
        body.append(times("reports", *apply(kernels["report"], work, result)))
    wiring.workers.append(commanded(tile, keys, command, tuple(body), STACK))
