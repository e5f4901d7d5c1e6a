"""The cores of the delta rule. A column's cores each hold 32 columns of one head's state.

A column has one channel each way, so that it fits beside a decoder's other units. A *round* is what one
command covers: some tokens of a head, whose state stays in the cores for the next round, or else one token of
several heads. It has an *entry* for each token of each head.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from iron.dataflow import Call, Design, Image, Int, Kernel, Loop, ObjectFifo, Rtp, Tile
from iron.dataflow.device import MAX_REPEAT, QUEUE_DEPTH
from iron.dataflow.expression import maximum, minimum
from iron.dataflow.patterns.script import Dims, Script
from iron.dataflow.patterns.wiring import Grid, Wiring, apply, commanded, wired_once
from iron.formats.packing import ceil_div, round_up
from iron.operators.common.kernels import source
from iron.program import Task, Unit

LANES = 32  # columns of the state in a core
DEPTH_STEP = 32  # the keys' size is a multiple of this
MOST_DEPTH = 256

_ROW = 4 * LANES  # bytes in a core's row of the state
_RESULT_ROWS = 8  # of the state, in an object of results. One of y has twice as many entries
_TILE = 1024  # values of the state in an object that comes in
_ROUND_BYTES = 256
_STACK = 2 << 10
_Q, _K, _V, _G, _BETA, _STATE, _Y, _NEW_STATE, _SPARE = range(9)


class DeltaCommand(NamedTuple):
    """The start of the `Round` of gated_delta_rule.cc. The core's loops count by the first six words."""

    operand_objects: int
    heads: int
    objects_in: int  # of each head's state
    objects_out: int
    result_objects: int
    tokens: int
    live: Int
    offsets: tuple[int, ...]  # of k, v, g and beta
    key_rows: list[int]

    def words(self) -> list[Int]:
        return [*self[:7], *self.offsets, *[0] * 5, *self.key_rows]


@dataclass(frozen=True)
class DeltaUnit(Unit):
    depth: int
    tile_size: int | None

    @property
    def tile(self) -> int:
        return self.tile_size or _TILE

    @property
    def entries(self) -> int:
        """Count those of a round. Deeper states and larger objects leave room for fewer."""
        return 32 if self.depth <= 128 and self.tile <= _TILE else 8

    def state_rows(self, cores: int) -> int:
        """Count the rows in an object that comes in. It must also hold a command."""
        wanted = max(ceil_div(self.tile, LANES * cores), _ROUND_BYTES // _ROW)
        return wanted if wanted > self.depth else next(n for n in range(wanted, 0, -1) if self.depth % n == 0)

    def image(self, grid: Grid) -> Image:
        return _wired(self, grid)[0]


@dataclass(frozen=True)
class DeltaTask(Task):
    """Its outputs are y, the new state, and a place for the rest of y's last objects."""

    unit: DeltaUnit
    grids: tuple[Grid, ...]
    tokens: int
    count: Int  # of the tokens, those that are no padding
    key_heads: tuple[int, ...]  # the head of q and k that each head of v uses
    width: int  # of a head of v
    pitches: tuple[int, ...]  # bytes from token to token of q, k, v, g and beta

    @property
    def slowdown(self) -> float:
        """One token waits for its state, and many for the cores."""
        return 8 if self.tokens == 1 else 64

    def most_cycles(self, nbytes: int) -> float:
        return nbytes + self.tokens * len(self.key_heads) * self.unit.depth * self.width

    def design(self, unit: DeltaUnit, grid: Grid) -> Design:
        return _design(self, grid)


@wired_once
def _wired(unit: DeltaUnit, grid: Grid) -> tuple[Image, list[tuple[ObjectFifo, ObjectFifo]]]:
    cores, rows = grid.channels, unit.state_rows(grid.channels)
    nbytes = rows * cores * _ROW
    operand_bytes = round_up(unit.entries * (4 * unit.depth + 2 * LANES * cores + 8), nbytes)
    work_bytes = _ROUND_BYTES + unit.depth * _ROW + 2 * LANES * max(unit.entries, 16) + operand_bytes
    sizes = {"object": nbytes, "state_rows": rows, "operand_bytes": operand_bytes, "work_bytes": work_bytes}
    code = source("gated_delta_rule", depth=unit.depth, cores=cores, entries=unit.entries, **sizes)
    names = ("begin", "take_operands", "take_state", "step", "give_state", "give_results")
    begin, take_operands, take_state, step, give_state, give_results = (
        Kernel(f"delta_{n}", code) for n in names
    )
    wiring, columns = Wiring(grid), []
    for column in range(grid.columns):
        tiles = tuple(Tile.core(column, i) for i in range(cores))
        inputs = ObjectFifo(f"inputs_{column}", Tile.shim(column), tiles, nbytes)
        wiring.fifos.append(inputs)
        port = wiring.join("results", column, _RESULT_ROWS * _ROW)
        for number, (tile, results) in enumerate(zip(tiles, port.cores, strict=True)):
            command, work = (
                wiring.buffer("command", tile, _ROUND_BYTES),
                wiring.buffer("work", tile, work_bytes),
            )
            operand_objects, heads, objects_in, objects_out, result_objects, tokens = (
                Rtp(command, i) for i in range(6)
            )
            each_head = (
                Loop(objects_in, apply(take_state, inputs, work)),
                Loop(tokens, (Call(step, (work,)),)),
                Loop(objects_out, apply(give_state, work, results)),
            )
            body = (
                Call(begin, (command, work, number)),
                Loop(operand_objects, apply(take_operands, inputs, work)),
                Loop(heads, each_head),
                Loop(result_objects, apply(give_results, work, results)),
            )
            wiring.workers.append(commanded(tile, inputs, command, body, _STACK))
        columns.append((inputs, port.shim))
    return wiring.image("gated_delta_rule"), columns


class _Round(NamedTuple):
    heads: range
    tokens: range
    first_lane: int  # of the head's values, the first that the column works on


class _Move(NamedTuple):
    """A transfer, as `Script.send` takes it after the fifo."""

    argument: int
    offset: int
    length: int
    dims: Dims = ()
    repeat: int = 1
    stride: int = 0


@lru_cache(maxsize=256)
def _design(task: DeltaTask, grid: Grid) -> Design:
    """The columns take a round each at a time. Their queues are short, so each is awaited in parts."""
    image, columns = _wired(task.unit, grid)
    writer, script = _RoundsWriter(task, grid, columns[0][0].nbytes), Script()
    jobs = list(writer.jobs())
    rounds = [
        [each for job in jobs[column :: grid.columns] for each in job] for column in range(grid.columns)
    ]
    for wave in zip_longest(*rounds):
        busy = [(column, each, *columns[column]) for column, each in enumerate(wave) if each]
        for _, each, inputs, _ in busy:
            script.command(inputs, writer.command(each).words())
        # The cores take q, k and v whatever happens to the results, so those can be awaited first.
        for _, each, inputs, _ in busy:
            for number, move in enumerate(writer.inputs(each)[:3]):
                script.send(inputs, *move, token=number == 2)
        script.wait()
        for _, each, inputs, _ in busy:
            for move in writer.inputs(each)[3:]:
                script.send(inputs, *move)
        for queued, moves in enumerate(
            zip_longest(*(writer.outputs(each, column) for column, each, *_ in busy))
        ):
            if queued >= QUEUE_DEPTH:
                script.wait(keep=QUEUE_DEPTH - 1)
            for (*_, results), move in zip(busy, moves, strict=True):
                if move:
                    script.receive(results, *move)
        if busy[0][1].tokens.stop == task.tokens:  # No core then keeps a state.
            script.end_wave()
        script.wait()
    return Design(image, script.sequence(_SPARE + 1))


class _RoundsWriter:
    """Cuts a step into rounds, and lists the transfers of each."""

    def __init__(self, task: DeltaTask, grid: Grid, object_bytes: int) -> None:
        self.task, self.grid, self.object_bytes = task, grid, object_bytes
        self.depth, self.lanes, self.heads = task.unit.depth, LANES * grid.channels, len(task.key_heads)

    def jobs(self) -> Iterator[list[_Round]]:
        """Yield the rounds that must follow each other on one column."""
        task, most = self.task, self.task.unit.entries
        slices = range(0, task.width, self.lanes)
        together = 1
        if task.tokens == 1:
            together = min(ceil_div(self.heads * len(slices), self.grid.columns), most)
        first = 0
        for end in range(1, self.heads + 1):
            # The key heads of a round must be one run.
            if end in (self.heads, first + together) or task.key_heads[end] < task.key_heads[end - 1]:
                batches = [range(t, min(t + most, task.tokens)) for t in range(0, task.tokens, most)]
                yield from ([_Round(range(first, end), each, lane) for each in batches] for lane in slices)
                first = end

    def command(self, own: _Round) -> DeltaCommand:
        task, tokens = self.task, len(own.tokens)
        sizes = [_bytes_of(move) for move in self._operands(own)]
        keys = task.key_heads[own.heads.start : own.heads.stop]
        state_bytes = 4 * self.depth * self.lanes
        return DeltaCommand(
            operand_objects=ceil_div(sum(sizes), self.object_bytes),
            heads=len(own.heads),
            objects_in=state_bytes // self.object_bytes if own.tokens.start == 0 else 0,
            objects_out=self.depth // _RESULT_ROWS if own.tokens.stop == task.tokens else 0,
            result_objects=ceil_div(tokens * len(own.heads), 2 * _RESULT_ROWS),
            tokens=tokens,
            live=maximum(minimum(task.count - own.tokens.start, tokens), 0),
            offsets=tuple(sum(sizes[:i]) for i in range(1, len(sizes))),
            key_rows=list(range(tokens)) if tokens > 1 else [key - keys[0] for key in keys],
        )

    def inputs(self, own: _Round) -> list[_Move]:
        moves = self._operands(own)
        if padding := -sum(map(_bytes_of, moves)) % self.object_bytes:
            moves.append(_Move(_Q, 0, padding))
        if own.tokens.start == 0:
            rows = [(len(own.heads) * self.depth, 4 * self.task.width)]
            moves.append(_Move(_STATE, self._state_offset(own), 4 * self.lanes, rows))
        return moves

    def outputs(self, own: _Round, column: int) -> Iterator[_Move]:
        """An object has some rows from each core in turn."""
        task, cores = self.task, self.grid.channels
        if own.tokens.stop == task.tokens:
            pitch, objects = 4 * task.width, len(own.heads) * self.depth // _RESULT_ROWS
            dims, stride = [(_RESULT_ROWS, pitch), (cores, _ROW)], _RESULT_ROWS * pitch
            for first in range(0, objects, MAX_REPEAT):
                offset = self._state_offset(own) + first * stride
                yield _Move(_NEW_STATE, offset, _ROW, dims, min(objects - first, MAX_REPEAT), stride)

        row, rows = 2 * LANES, 2 * _RESULT_ROWS
        pitch = 2 * task.width * (self.heads if len(own.tokens) > 1 else 1)
        offset = 2 * ((own.tokens.start * self.heads + own.heads.start) * task.width + own.first_lane)
        whole, rest = divmod(len(own.heads) * len(own.tokens), rows)
        for done in range(0, whole * rows, rows):
            yield _Move(_Y, offset + done * pitch, row, [(rows, pitch), (cores, row)])
        for core in range(cores if rest else 0):
            yield _Move(_Y, offset + whole * rows * pitch + core * row, row, [(rest, pitch)])
            yield _Move(_SPARE, column * rows * row, (rows - rest) * row)

    def _operands(self, own: _Round) -> list[_Move]:
        """List the transfers of q, k, v, g and beta, which lie end to end in the cores."""
        task, head, heads = self.task, own.heads.start, len(own.heads)
        first_key, key_bytes = task.key_heads[head], 2 * self.depth
        keys = task.key_heads[own.heads[-1]] + 1 - first_key
        of_keys = first_key * key_bytes, key_bytes, (keys, key_bytes)
        of_values = 2 * (head * task.width + own.first_lane), 2 * self.lanes, (heads, 2 * task.width)
        of_gates = 4 * head, 4, (heads, 4)
        parts = zip((of_keys, of_keys, of_values, of_gates, of_gates), task.pitches, strict=True)
        return [
            _Move(argument, own.tokens.start * pitch + offset, length, [across, (len(own.tokens), pitch)])
            for argument, ((offset, length, across), pitch) in enumerate(parts)
        ]

    def _state_offset(self, own: _Round) -> int:
        return 4 * (own.heads.start * self.depth * self.task.width + own.first_lane)


def _bytes_of(move: _Move) -> int:
    return move.length * math.prod(int(count) for count, _ in move.dims)
