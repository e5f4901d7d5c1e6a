"""The matmul pattern: each column has strips of weights of its own, and the activations reach every column.

A column's records wait in its memory tile, and go to all its cores. Two cores take the halves of a strip, and
in a GEMM two more do so for other rows. Sums stay in the core through all of K, and leave a row at a time,
so that the result is row-major. A core knows several routines, and its command picks one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from iron.dataflow.device import MAX_REPEAT, MAX_STRIDE, Tile
from iron.dataflow.model import (
    Acquire,
    Buffer,
    Call,
    Design,
    Image,
    Kernel,
    Link,
    Loop,
    ObjectFifo,
    Release,
    Rtp,
    Statement,
    Worker,
)
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.wiring import ALIGNMENT, Grid, Wiring, apply, commanded, share_evenly, wired_once

GEMV_ROWS, GEMM_ROWS, BAND_ROWS = 2, 128, 8  # of one core, and of one object of a GEMM's activations
MAX_ROUTINES = 8

_X, _W, _Y = range(3)
_PREFETCHED = 12  # objects; 14 would use up the memory tile's descriptors
_MOST_PAIRED = 10 << 10  # a GEMV's objects of up to so many bytes wait in pairs, so that twice as many can
_STAGED_BYTES = 36 << 10
_STACK_BYTES = 3072
_COMMAND_BYTES, _STATE_BYTES, _ROW_SUMS_BYTES = 192, 832, 128

# The words of a command. Those before _DIRECT are the `Command` of matmul.h.
_PARTS, _DIRECT, _WINDOWS, _PIECES, _SPAN, _ROWS = 1, 8, 9, 10, 11, 12
_ROUTINES = 16  # There is a word for each routine.
_STRIPS, _UNUSED_X, _UNUSED_W = 24, 32, 40  # Each has a word for each column.


@dataclass(frozen=True)
class Routine:
    """The kernels of one format."""

    step: Kernel  # (x, w, sums, state), or after `expand`: (x, work, sums, state)
    record_bytes: int
    expand: Kernel | None = None  # (w, work, state)


@dataclass(frozen=True)
class Matmul:
    """What the cores can do. A record that is larger than an object is first staged, in a GEMV only."""

    name: str
    routines: tuple[Routine, ...]
    begin: Kernel  # (command, sums, state, half)
    stage: Kernel  # (w, staged, state)
    finish: Kernel  # (sums, state, y)
    x_bytes: int  # of one row, for one record
    w_bytes: int
    y_bytes: int  # of one row, from one core
    work_bytes: int = 0  # of a GEMM

    @property
    def is_gemm(self) -> bool:
        return self.work_bytes > 0

    @property
    def is_paired(self) -> bool:
        return not self.is_gemm and self.w_bytes <= _MOST_PAIRED


@dataclass(frozen=True)
class Product:
    """One step, whose arguments are x, the weights and y. Strides are in bytes."""

    routine: Routine
    slices: int
    flags: tuple[bool, ...]  # the last words of the `Command`
    rows: int
    records: int  # of a strip
    strips: int
    x_strides: tuple[int, int]  # of rows, and of records
    strip_bytes: int
    y_offset: int
    y_pitch: int
    w_pitch: int = 0  # of the channels, where the weights are a plain matrix


class _Wired(NamedTuple):
    image: Image
    x: tuple[ObjectFifo, ...]  # for each group of rows
    w: tuple[ObjectFifo, ...]
    y: tuple[ObjectFifo, ...]


def used_grid(grid: Grid, gemm: bool) -> Grid:
    """Return the part of a grid that a matmul can use. A second group of rows needs a second shim."""
    channels = 4 if gemm and grid.channels == 4 and grid.columns > 1 else min(grid.channels, 2)
    return Grid(grid.target, grid.columns, channels)


def matmul_image(spec: Matmul, grid: Grid) -> Image:
    return _wire(spec, grid).image


def matmul_design(spec: Matmul, grid: Grid, product: Product) -> Design:
    wired, script = _wire(spec, grid), Script()
    for starts, rows in _row_blocks(spec, product, len(wired.x)):
        for half in range(2 if grid.channels == 1 else 1):
            _write_round(script, spec, wired, product, starts, rows, half)
            script.wait()
    return Design(wired.image, script.sequence(3))


@wired_once
def _wire(spec: Matmul, grid: Grid) -> _Wired:
    wiring = Wiring(grid)
    cores = [[Tile.core(c, i) for i in range(grid.channels)] for c in range(grid.columns)]
    x_bytes = spec.x_bytes * BAND_ROWS if spec.is_gemm else -(-spec.x_bytes // ALIGNMENT) * ALIGNMENT
    x, w, y = [], [], []
    for group, first in enumerate(range(0, grid.channels, 2)):
        takers = tuple(tile for column in cores for tile in column[first : first + 2])
        x.append(ObjectFifo(f"x_{group}", Tile.shim(group), takers, x_bytes))
    wiring.fifos += x
    # A GEMM expands a record at once, and the next arrives while it multiplies.
    depth, core_depth = (4, 1) if spec.is_gemm else (_PREFETCHED, 2)
    for column, tiles in enumerate(cores):
        # In this order the weights' two channels draw on different halves of the tile's descriptors.
        results = wiring.join("y", column, spec.y_bytes)
        memory = Tile.memory(column)
        outer_bytes = 2 * spec.w_bytes if spec.is_paired else spec.w_bytes
        outer = ObjectFifo(f"w_{column}", Tile.shim(column), (memory,), outer_bytes, depth)
        inner = ObjectFifo(f"w_{column}_cores", memory, tuple(tiles), spec.w_bytes, depth, core_depth)
        wiring.fifos += [outer, inner]
        wiring.links.append(Link((outer,), (inner,)))
        w.append(outer)
        y.append(results.shim)
        for i, tile in enumerate(tiles):
            wiring.workers.append(_worker(spec, wiring, tile, i % 2, x[i // 2], inner, results.cores[i]))
    return _Wired(wiring.image(spec.name), tuple(x), tuple(w), tuple(y))


def _worker(
    spec: Matmul, wiring: Wiring, tile: Tile, half: int, x: ObjectFifo, w: ObjectFifo, y: ObjectFifo
) -> Worker:
    command, state = (
        wiring.buffer("command", tile, _COMMAND_BYTES),
        wiring.buffer("state", tile, _STATE_BYTES),
    )
    sums = wiring.buffer("sums", tile, _ROW_SUMS_BYTES * (GEMM_ROWS if spec.is_gemm else GEMV_ROWS))

    def loop(word: int, *body: Statement) -> Loop:
        return Loop(Rtp(command, word), body)

    def chosen(calls: dict[int, Call]) -> list[Statement]:
        """Make the one of these calls whose routine the command names."""
        return [*calls.values()] if len(calls) == 1 else [loop(_ROUTINES + i, c) for i, c in calls.items()]

    def multiply(routines: dict[int, Routine], weights: ObjectFifo | Buffer) -> Loop:
        calls = {i: Call(r.step, (x, weights, sums, state)) for i, r in routines.items()}
        return loop(_PARTS, Acquire(x), *chosen(calls), Release(x))

    direct = {i: r for i, r in enumerate(spec.routines) if r.record_bytes <= spec.w_bytes}
    larger = {i: r for i, r in enumerate(spec.routines) if i not in direct}
    records: list[Statement] = []
    if spec.is_gemm:
        work = wiring.buffer("work", tile, spec.work_bytes)
        expand = chosen({i: Call(r.expand, (w, work, state)) for i, r in direct.items() if r.expand})
        records.append(loop(_DIRECT, Acquire(w), *expand, Release(w), multiply(direct, work)))
    elif direct:
        records.append(loop(_DIRECT, Acquire(w), multiply(direct, w), Release(w)))
    if larger:
        staged = wiring.buffer("staged", tile, _STAGED_BYTES)
        stage = loop(_PIECES, *apply(spec.stage, w, staged, state))
        records.append(loop(_WINDOWS, stage, loop(_SPAN, multiply(larger, staged))))
    begin, finish = Call(spec.begin, (command, sums, state, half)), apply(spec.finish, sums, state, y)
    body = (
        loop(_STRIPS + tile.column, begin, *records, loop(_ROWS, *finish)),
        loop(_UNUSED_X + tile.column, Acquire(x), Release(x)),  # for a strip fewer than other columns have
        *([loop(_UNUSED_W + tile.column, Acquire(w), Release(w))] if spec.is_paired else []),
    )
    return commanded(tile, x, command, body, _STACK_BYTES)


def _row_blocks(spec: Matmul, product: Product, groups: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Yield each group's first row, and the rows of one. Groups overlap rather than pass the end."""
    most = GEMM_ROWS if spec.is_gemm else GEMV_ROWS
    if groups > 1:  # their rows lie one stride apart
        most = min(most, MAX_STRIDE // product.y_pitch)
    elif product.y_pitch > MAX_STRIDE:
        most = 1
    granule = groups * (BAND_ROWS if most >= BAND_ROWS else 1)
    granules = -(-product.rows // granule)
    count = -(-granules // (groups * most // granule))
    ends = [min(-(-granules * i // count) * granule, product.rows) for i in range(count + 1)]
    for first, end in pairwise(ends):
        rows = -(-(end - first) // groups)
        yield (first, max(end - rows, first + 1))[:groups], rows


def _window(spec: Matmul, product: Product) -> tuple[int, int]:
    """Choose how many records to send at once, and in how many objects, to read the fewest bytes."""
    record = product.routine.record_bytes
    if record <= spec.w_bytes:
        return 1, 1
    windows = [(span, -(-span * record // spec.w_bytes)) for span in (1, 2, 3) if product.records % span == 0]
    return min((w for w in windows if w[1] * spec.w_bytes <= _STAGED_BYTES), key=lambda w: w[1] / w[0])


def _write_round(
    script: Script,
    spec: Matmul,
    wired: _Wired,
    product: Product,
    starts: tuple[int, ...],
    rows: int,
    half: int,
) -> None:
    parts = -(-rows // BAND_ROWS) if spec.is_gemm else rows
    counts = share_evenly(product.strips, len(wired.w))
    record, (span, pieces) = product.routine.record_bytes, _window(spec, product)
    is_staged = record > spec.w_bytes

    words = [0] * (_COMMAND_BYTES // 4)
    words[:_DIRECT] = product.slices, parts, half, record if is_staged else 0, *map(int, product.flags)
    words[_WINDOWS if is_staged else _DIRECT] = product.records // span
    words[_PIECES], words[_SPAN], words[_ROWS] = pieces, span, rows
    words[_ROUTINES + spec.routines.index(product.routine)] = 1
    for column, count in enumerate(counts):
        words[_STRIPS + column] = count
        words[_UNUSED_X + column] = (counts[0] - count) * product.records * parts
        if spec.is_paired:
            words[_UNUSED_W + column] = count * (product.records // span) * pieces % 2
    for x in wired.x:
        script.command(x, words)

    row_stride, record_stride = product.x_strides
    x_dims = (parts * BAND_ROWS if spec.is_gemm else rows, row_stride), (product.records, record_stride)
    strip_y = 2 * spec.y_bytes
    batch = MAX_REPEAT if product.strip_bytes <= MAX_STRIDE else 1
    for done in range(0, counts[0], batch):
        script.wait(keep=1)
        for column, (w, y) in enumerate(zip(wired.w, wired.y, strict=True)):
            first, count = sum(counts[:column]) + done, min(batch, counts[column] - done)
            if count <= 0:
                continue
            _send_weights(script, w, product, first, count, span, pieces * spec.w_bytes)
            if done + count == counts[column] and words[_UNUSED_W + column]:  # it completes the last pair
                script.send(w, _W, 0, spec.w_bytes)
            at = product.y_offset + starts[0] * product.y_pitch + first * strip_y + half * spec.y_bytes
            if len(starts) == 1:
                script.receive(y, _Y, at, y.nbytes, ((rows, product.y_pitch), (count, strip_y)))
            else:
                dims = (2, (starts[1] - starts[0]) * product.y_pitch), (rows, product.y_pitch)
                script.receive(y, _Y, at, strip_y, dims, count, strip_y)
        for x, start in zip(wired.x, starts, strict=True):
            run = spec.x_bytes if spec.is_gemm else x.nbytes
            script.send(x, _X, start * row_stride, run, x_dims, min(batch, counts[0] - done))


def _send_weights(
    script: Script, w: ObjectFifo, product: Product, first: int, count: int, span: int, window: int
) -> None:
    """A window may reach past its records, into bytes that the cores ignore."""
    at, windows = first * product.strip_bytes, product.records // span
    stride = product.strip_bytes if count > 1 else 0
    if product.w_pitch:
        channels = product.strip_bytes // product.w_pitch
        run = window // channels
        script.send(w, _W, at, run, ((channels, product.w_pitch), (windows, run)), count, stride)
    elif windows * window == product.strip_bytes and window == span * product.routine.record_bytes:
        script.send(w, _W, at, count * product.strip_bytes)
    else:
        script.send(w, _W, at, window, ((windows, span * product.routine.record_bytes),), count, stride)
