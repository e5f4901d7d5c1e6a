"""The two-pass pattern, for a row that must be seen whole before any of it can be written.

Both inputs of a core read the same host buffer. The second simply waits until the first pass is over, so
a row may be of any length.
"""

from dataclasses import dataclass
from functools import cache, lru_cache

from iron.dataflow.device import Tile
from iron.dataflow.model import Buffer, Design, Image, Kernel, Loop, Rtp, RuntimeSequence, Worker, WriteRtp
from iron.dataflow.patterns.stream import Columns, stream_columns, wire_columns
from iron.dataflow.patterns.wiring import ALIGNMENT, Grid, Wiring, apply


@dataclass(frozen=True)
class TwoPass:
    name: str
    begin: Kernel  # (state)
    scan: Kernel  # (x, state), for each tile of the row
    summarize: Kernel  # (state, summary)
    convert: Kernel  # (x, state, y), for each tile of the row
    x_bytes: int
    y_bytes: int
    state_bytes: int


@cache
def _image(spec: TwoPass, grid: Grid) -> tuple[Image, Columns, tuple[Buffer, ...]]:
    wiring = Wiring(grid)
    columns = wire_columns(wiring, (spec.x_bytes, spec.x_bytes), (spec.y_bytes, ALIGNMENT))
    rtps = []
    for column, ports in enumerate(columns):
        for i in range(grid.channels):
            tile = Tile.core(column, i)
            first, second, y, summary = (port.cores[i] for port in ports)
            rtp, state = wiring.buffer("rtp", tile, ALIGNMENT), wiring.buffer("state", tile, spec.state_bytes)
            scan = apply(spec.scan, first, state)
            body = (
                *apply(spec.begin, state),
                *scan,  # an RTP is only fresh after the run's first acquire
                Loop(Rtp(rtp, 0), scan),
                *apply(spec.summarize, state, summary),
                Loop(Rtp(rtp, 1), apply(spec.convert, second, state, y)),
            )
            wiring.workers.append(Worker(tile, body))
            rtps.append(rtp)
    return wiring.image(spec.name), columns, tuple(rtps)


@lru_cache(maxsize=256)
def two_pass_design(spec: TwoPass, grid: Grid, rounds: int, tiles: int) -> Design:
    """Every core handles `rounds` rows of `tiles` tiles. Host buffers: x, y, and 64 bytes of summary a row.

    The cores of a column take tiles in turn, so with two of them x and y interleave pairs of rows.
    """
    image, columns, rtps = _image(spec, grid)
    moves = stream_columns(columns, (rounds * tiles,) * 3 + (rounds,), (0, 0, 1, 2))
    writes = (WriteRtp(Rtp(rtp, i), value) for rtp in rtps for i, value in enumerate((tiles - 1, tiles)))
    return Design(image, RuntimeSequence(moves.arguments, (*writes, *moves.steps)))
