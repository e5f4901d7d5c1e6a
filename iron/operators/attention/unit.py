"""The cores of the attention unit, and the one loop nest that they all run."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from iron.dataflow import COLUMNS, Acquire, Call, Image, Kernel, Loop, ObjectFifo, Release, Rtp, Tile
from iron.dataflow.model import Statement
from iron.dataflow.patterns.wiring import Grid, Wiring, apply, commanded, wired_once
from iron.operators.attention.layout import (
    JOB_BYTES,
    STACK,
    AttentionJob,
    AttentionLayout,
    HeadFormat,
    block_layout,
    lone_layout,
    team_layout,
)
from iron.operators.common.kernels import source
from iron.program import Unit

_KERNELS = {
    "queries": ("begin", "note", "collect", "arrange"),
    "products": ("score", "weigh"),
    "softmax": ("softmax", "divide", "report", "merge"),
}


class Team(NamedTuple):
    """A team is the cores that see the same objects, and these are its fifos."""

    keys: ObjectFifo  # also the commands, the extras and partial results
    values: ObjectFifo  # also the queries. It may be the same fifo
    results: tuple[ObjectFifo, ...]  # of each column


@dataclass(frozen=True)
class AttentionUnit(Unit):
    """Cores for passes of a few tokens if `kv_heads` and `group` are given, and else for blocks of more."""

    head: HeadFormat
    kv_heads: int = 0
    group: int = 0  # heads of q for each head of the cache
    tile_size: int | None = None
    has_sinks: bool = False  # the code for them, which a call need not use
    has_cap: bool = False

    @property
    def decodes(self) -> bool:
        return self.group > 0

    def image(self, grid: Grid) -> Image:
        return wired(self, grid).image

    def joined(self, other: Unit) -> "AttentionUnit | None":
        if not isinstance(other, AttentionUnit):
            return None
        both = replace(
            self, has_sinks=self.has_sinks or other.has_sinks, has_cap=self.has_cap or other.has_cap
        )
        return both if both == replace(other, has_sinks=both.has_sinks, has_cap=both.has_cap) else None

    def merges(self, grid: Grid) -> bool:
        """Say whether cores may share out the positions, and so need the code that merges their results."""
        return self.decodes and grid.channels > 1 and grid.columns > 1

    def team_columns(self, grid: Grid) -> int:
        """A grid that leaves room for other units takes one shim input a column, so two columns pair up."""
        leaves_room = grid.columns % 2 == 0 and grid.columns < COLUMNS[grid.target]
        return 2 if self.decodes and grid.channels > 1 and leaves_room else 1

    def layout(self, grid: Grid) -> AttentionLayout:
        return _layout(self, grid)


def grids(
    unit: AttentionUnit, target: str, columns: int | None, channels: int | None, encodes: bool
) -> tuple[Grid, ...]:
    """A decoder's blocks take all the cores, and so an image of their own. A pass can share one.

    So can an encoder, whose sequences are too short for attention to be worth a switch of images.
    """
    widths = [n for n in (8, 4, 2, 1) if n <= COLUMNS[target]]
    if columns or not (unit.decodes or encodes):
        widths = [columns or COLUMNS[target]]
    return tuple(Grid(target, n, channels or (2 if unit.decodes else 4)) for n in widths)


@cache
def _layout(unit: AttentionUnit, grid: Grid) -> AttentionLayout:
    if not unit.decodes:
        return block_layout(unit.head, grid.channels, unit.tile_size)
    if grid.channels == 1:
        return lone_layout(unit.head, unit.group, unit.tile_size)
    fifos = min(grid.columns, 2)
    return team_layout(
        unit.head, unit.kv_heads, unit.group, unit.team_columns(grid), grid.channels, fifos, unit.tile_size
    )


class WiredTeams(NamedTuple):
    image: Image
    teams: tuple[Team, ...]


@wired_once
def wired(unit: AttentionUnit, grid: Grid) -> WiredTeams:
    wiring, width = Wiring(grid), unit.team_columns(grid)
    teams = tuple(_add_team(wiring, unit, range(c, c + width)) for c in range(0, grid.columns, width))
    return WiredTeams(wiring.image("attention"), teams)


def _add_team(wiring: Wiring, unit: AttentionUnit, columns: range) -> Team:
    layout = unit.layout(wiring.grid)
    tiles = tuple(Tile.core(column, i) for column in columns for i in range(wiring.grid.channels))

    def fifo(name: str, column: int) -> ObjectFifo:
        shim = Tile.shim(column)
        wiring.fifos.append(
            ObjectFifo(f"{name}_{columns[0]}", shim, tiles, layout.object_bytes, layout.buffers)
        )
        return wiring.fifos[-1]

    keys = fifo("keys", columns[0])
    values = fifo("values", columns[-1]) if layout.fifos == 2 else keys
    ports = [wiring.join("results", column, layout.result_bytes, layout.result_buffers) for column in columns]
    team = Team(keys, values, tuple(port.shim for port in ports))
    for member, result in enumerate(fifo for port in ports for fifo in port.cores):
        _add_core(wiring, unit, team, member, result)
    return team


def _add_core(wiring: Wiring, unit: AttentionUnit, team: Team, member: int, result: ObjectFifo) -> None:
    layout, tile = unit.layout(wiring.grid), result.producer
    keys, values = team.keys, team.values
    command, work = wiring.buffer("command", tile, JOB_BYTES), wiring.buffer("work", tile, layout.work_bytes)
    merges = unit.merges(wiring.grid)
    defines = layout.defines | {"sinks": unit.has_sinks, "cap": unit.has_cap, "merges": merges}
    kernels = {
        name: Kernel(f"attention_{name}", source(f"attention/{stem}", **defines))
        for stem, names in _KERNELS.items()
        for name in names
    }

    def times(word: str, *body: Statement) -> Loop:
        return Loop(Rtp(command, AttentionJob._fields.index(word)), body)

    score, weigh = apply(kernels["score"], keys, work), apply(kernels["weigh"], values, work)
    softmax = Call(kernels["softmax"], (work,))
    body: list[Statement] = [
        Call(kernels["begin"], (command, work, member)),
        times("extra_objects", *apply(kernels["note"], keys, work)),
        times("query_objects", *apply(kernels["collect"], values, work, 0)),
        Call(kernels["arrange"], (work,)),
    ]
    if keys is values:
        body += [
            times("lead", *score),
            softmax,
            times("lead", *weigh),
            times("spans", Loop(layout.span, score), softmax, Loop(layout.span, weigh)),
            times("tail", *score),
            softmax,
            times("tail", *weigh),
            times("junk", Acquire(keys), Release(keys)),
        ]
    else:
        body.append(times("spans", *score, softmax, *weigh))
    if merges:
        collect = times("part_objects", *apply(kernels["collect"], keys, work, 1))
        body.append(times("parts", collect, Call(kernels["merge"], (work,))))
    body.append(times("pieces", *apply(kernels["divide"], work, result)))
    if merges:
        body.append(times("reports", *apply(kernels["report"], work, result)))
    wiring.workers.append(commanded(tile, keys, command, tuple(body), STACK))
