"""The matmul pattern: activations are broadcast to every core, and each core has its own output channels.

So each weight leaves DRAM once and is expanded on one core, and GEMV and GEMM read the same packed stream.
A round computes one tile of channels. In it a core takes, in this order:

- an optional header from the activation stream (live rows, row scales);
- for each chunk of K, one weight record, and one activation object per row block;
- an optional trailer from the weight stream (bias, channel scales).
"""

from dataclasses import dataclass
from functools import cache, lru_cache

from iron.dataflow.checks.hardware import MAX_REPEAT
from iron.dataflow.device import Tile
from iron.dataflow.model import (
    Acquire,
    Buffer,
    Call,
    Design,
    Image,
    Kernel,
    Loop,
    ObjectFifo,
    Release,
    Rtp,
    RuntimeSequence,
    Statement,
    Step,
    Transfer,
    Wait,
    Worker,
    WriteRtp,
)
from iron.dataflow.patterns.wiring import ALIGNMENT, Grid, Port, Wiring, apply

_X, _W, _Y = range(3)


@dataclass(frozen=True)
class Matmul:
    """The kernels and the object sizes. `sums` and `side` are buffers that last through a round."""

    name: str
    begin: Kernel  # ([header,] sums, side)
    step: Kernel  # (x, w, sums), or with `expand`: (x, tile, sums, side, row block)
    trailer: Kernel  # (w, side)
    finish: Kernel  # (sums, side, y, row block)
    x_bytes: int
    w_bytes: int
    y_bytes: int
    sums_bytes: int
    side_bytes: int
    header: bool
    row_blocks: int = 1
    expand: Kernel | None = None  # (w, tile)
    tile_bytes: int = 0


@dataclass(frozen=True)
class _Wired:
    image: Image
    x: ObjectFifo
    columns: tuple[tuple[Port, Port], ...]
    rtps: tuple[Buffer, ...]


def _body(
    spec: Matmul, wiring: Wiring, rtp: Buffer, x: ObjectFifo, w: ObjectFifo, y: ObjectFifo
) -> tuple[Statement, ...]:
    sums = wiring.buffer("sums", rtp.tile, spec.sums_bytes)
    side = wiring.buffer("side", rtp.tile, spec.side_bytes)
    blocks = range(spec.row_blocks)
    chunk: tuple[Statement, ...]
    if spec.expand is None:
        chunk = apply(spec.step, x, w, sums)
    else:
        tile = wiring.buffer("tile", rtp.tile, spec.tile_bytes)
        steps = (s for block in blocks for s in apply(spec.step, x, tile, sums, side, block))
        chunk = (Acquire(w), Call(spec.expand, (w, tile)), Release(w), *steps)
    return (
        *(apply(spec.begin, x, sums, side) if spec.header else apply(spec.begin, sums, side)),
        # An RTP is only fresh after the run's first acquire, so the first chunk stands before the loop.
        *chunk,
        Loop(Rtp(rtp, 0), chunk),
        Loop(Rtp(rtp, 1), apply(spec.trailer, w, side)),
        *(s for block in blocks for s in apply(spec.finish, sums, side, y, block)),
    )


@cache
def _wire(spec: Matmul, grid: Grid) -> _Wired:
    wiring = Wiring(grid)
    x = wiring.broadcast("x", spec.x_bytes)
    columns, rtps = [], []
    for column in range(grid.columns):
        w, y = wiring.split("w", column, spec.w_bytes), wiring.join("y", column, spec.y_bytes)
        columns.append((w, y))
        for i in range(grid.channels):
            rtp = wiring.buffer("rtp", Tile.core(column, i), ALIGNMENT)
            rtps.append(rtp)
            wiring.workers.append(Worker(rtp.tile, _body(spec, wiring, rtp, x, w.cores[i], y.cores[i])))
    return _Wired(wiring.image(spec.name), x, tuple(columns), tuple(rtps))


def matmul_image(spec: Matmul, grid: Grid) -> Image:
    return _wire(spec, grid).image


@lru_cache(maxsize=256)
def matmul_design(spec: Matmul, grid: Grid, rounds: int, chunks: int, trailer: bool) -> Design:
    """Host buffers x, w and y. Each column takes a contiguous slice of w and y, and x is sent every round."""
    wired = _wire(spec, grid)
    x_bytes = (spec.header + chunks * spec.row_blocks) * spec.x_bytes
    w_round = (chunks + trailer) * spec.w_bytes * grid.channels
    y_round = spec.row_blocks * spec.y_bytes * grid.channels
    steps: list[Step] = []
    for rtp in wired.rtps:
        steps += [WriteRtp(Rtp(rtp, 0), chunks - 1), WriteRtp(Rtp(rtp, 1), int(trailer))]
    waits = [Wait(y.shim) for _, y in wired.columns]
    batches = range(0, rounds, MAX_REPEAT)
    for batch, first in enumerate(batches):
        # Two batches are in flight, on alternating descriptors.
        if batch >= 2:
            steps += waits
        count, bd = min(MAX_REPEAT, rounds - first), 3 * (batch % 2)
        starts = [column * rounds + first for column in range(grid.columns)]
        for start, (_, y) in zip(starts, wired.columns, strict=True):
            steps.append(Transfer(y.shim, _Y, start * y_round, count * y_round, bd, token=True))
        steps.append(Transfer(wired.x, _X, 0, x_bytes, bd + 1, repeat=count))
        for start, (w, _) in zip(starts, wired.columns, strict=True):
            steps.append(Transfer(w.shim, _W, start * w_round, count * w_round, bd + 2))
    steps += waits * min(2, len(batches))
    total = rounds * grid.columns
    return Design(wired.image, RuntimeSequence((x_bytes, total * w_round, total * y_round), tuple(steps)))
