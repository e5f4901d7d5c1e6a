"""The matmul pattern: each column has strips of weights of its own, and the activations reach every column.

A column's records wait in its memory tile, and go to all its cores. Two cores take the halves of a strip, and
in a GEMM two more do so for other rows. Sums stay in the core through all of K, and leave a row at a time,
so that the result is row-major. A core knows several routines, and its command picks one.

A GEMV takes up to eight rows of x, each as an object, so that one row costs the traffic of one. It multiplies
them in turn, or gathers them into a band.

A GEMM may be gated: before each strip it computes a strip of gates, activates those, and keeps them to
multiply the other. That is a GLU whose inputs never reach DRAM.

A GEMM's cores may also have a guest: other work that uses their streams and their memory between products.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Protocol

from iron.dataflow.device import MAX_REPEAT, MAX_STRIDE, Tile
from iron.dataflow.expression import Int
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

BAND_ROWS, MOST_CORE_ROWS = 8, 128  # that a core multiplies at once, and that it has sums for
COMMAND_BYTES = 256  # An object of x is at least so large, since a command arrives as one.

_X, _W, _Y = range(3)
_PREFETCHED = 12  # objects; 14 would use up the memory tile's descriptors
_MOST_PAIRED = 10 << 10  # a GEMV's objects of up to so many bytes wait in pairs, so that twice as many can
_STACK_BYTES = 3072
_STATE_BYTES, _ROW_SUMS_BYTES = 896, 128
_FREE_BYTES = (63 << 10) - _STACK_BYTES - _STATE_BYTES - COMMAND_BYTES  # Globals may take 1 KB of a core.
_MOST_STAGED_OBJECTS = 4
_GATES_ROLE = 2  # `begin` is given this and the core's half, for a strip of gates.
_LARGE_X_OBJECT = 9 << 10  # Beside larger ones there is room for only half of the sums.

# The words of a command begin with a `_KernelCommand`. These are the loop counts that follow it.
_GATED = 14  # This word of the `_KernelCommand` is a loop count too.
_DIRECT, _WINDOWS, _PIECES, _SPAN, _X_OBJECTS, _GATHERS, _Y_OBJECTS = range(16, 23)
_STEPS, _BANDS = 24, 32  # Each has a word for each routine.
_STRIPS, _UNUSED_X, _UNUSED_W = 40, 48, 56  # Each has a word for each column.
MAX_ROUTINES = _BANDS - _STEPS
_GUEST = _STRIPS - 1  # A GEMM has no bands. The words before this one are the guest's, in its rounds.


class _KernelCommand(NamedTuple):
    """Mirrors the `Command` of matmul.h, word for word."""

    slices: int
    parts: int
    half: int
    record_stride: int
    has_bias: bool
    has_row_scales: bool
    has_channel_scales: bool
    has_integer_sums: bool
    rows: int
    part_rows: int
    has_tiles: bool
    is_in_pieces: bool
    x_pitch: int
    pairs: int
    is_gated: bool


@dataclass(frozen=True)
class Routine:
    """The kernels of one format. A GEMV has a `step`, a `band` or both."""

    step: Kernel | None  # (x, w, sums, state), or after `expand`: (x, work, sums, state)
    record_bytes: int
    expand: Kernel | None = None  # (w, work, state)
    band: Kernel | None = None  # (gathered rows, w, sums, state)
    band_has_tiles: bool = False  # of sums, as every GEMM has


class GuestCore(NamedTuple):
    """What a guest finds in one core, which is number `member` of its column's."""

    column: int
    member: int
    command: Buffer
    work: Buffer
    sums: Buffer
    x: ObjectFifo
    w: ObjectFifo
    y: ObjectFifo


class Guest(Protocol):
    def statements(self, core: GuestCore) -> tuple[Statement, ...]:
        """Return what a core does after a `guest_command`."""


@dataclass(frozen=True)
class Matmul:
    """What the cores can do. A record that is larger than an object is first staged, in a GEMV only."""

    name: str
    routines: tuple[Routine, ...]
    begin: Kernel  # (command, sums, state, role)
    stage: Kernel  # (w, staged, state)
    gather: Kernel  # (x, gathered rows, state)
    finish: Kernel  # (sums, state, y), or with a gate: (sums, state, work, y)
    x_bytes: int  # of one row, for one record
    w_bytes: int
    y_bytes: int  # of one row, from one core
    work_bytes: int = 0  # of a GEMM
    object_rows: int = 1  # of x
    guest: Guest | None = None
    gate: Kernel | None = None  # (work, sums, state)

    @property
    def is_gemm(self) -> bool:
        return self.work_bytes > 0

    @property
    def is_paired(self) -> bool:
        return self.object_rows == 1 and self.w_bytes <= _MOST_PAIRED

    @property
    def core_rows(self) -> int:
        if self.object_rows == 1:
            return BAND_ROWS
        return MOST_CORE_ROWS if self.x_object_bytes <= _LARGE_X_OBJECT else MOST_CORE_ROWS // 2

    @property
    def x_object_bytes(self) -> int:
        return max(-(-self.x_bytes * self.object_rows // ALIGNMENT) * ALIGNMENT, COMMAND_BYTES)

    @property
    def gathered_bytes(self) -> int:
        return BAND_ROWS * self.x_object_bytes if any(routine.band for routine in self.routines) else 0

    @property
    def spare_bytes(self) -> int:
        """Count what a GEMM leaves of a core's memory."""
        objects = 2 * (self.x_object_bytes + self.y_bytes) + self.w_bytes + (self.y_bytes if self.gate else 0)
        return _FREE_BYTES - objects - self.work_bytes - self.core_rows * _ROW_SUMS_BYTES

    @property
    def staged_bytes(self) -> int:
        """Give staged records as many objects as the other buffers leave room for."""
        objects = 2 * (self.x_object_bytes + self.w_bytes + self.y_bytes)
        room = _FREE_BYTES - objects - self.gathered_bytes - self.core_rows * _ROW_SUMS_BYTES
        return min(room // self.w_bytes, _MOST_STAGED_OBJECTS) * self.w_bytes


@dataclass(frozen=True)
class Product:
    """One step, whose arguments are x, the weights and y. Strides are in bytes."""

    slices: int
    rows: int
    records: int  # of a strip
    strips: int
    x_strides: tuple[int, int]  # of rows, and of records
    strip_bytes: int
    y_offset: int
    y_pitch: int
    w_pitch: int = 0  # of the channels, where the weights are a plain matrix
    y_pieces: int = 1  # objects that a core gives for each row. Each piece is like a strip of its own.
    pairs: int = 0  # of values in K
    has_bias: bool = False
    has_row_scales: bool = False
    has_channel_scales: bool = False
    has_integer_sums: bool = False
    x_offset: int = 0
    w_offset: Int = 0
    gates_offset: int | None = None  # This is where the weights of the gates begin, if it is gated.

    @property
    def passes(self) -> int:
        """Count the strips of weights for each strip of y."""
        return 1 if self.gates_offset is None else 2


class WiredMatmul(NamedTuple):
    image: Image
    x: tuple[ObjectFifo, ...]  # for each group of rows
    w: tuple[ObjectFifo, ...]
    y: tuple[ObjectFifo, ...]


def used_grid(grid: Grid, gemm: bool) -> Grid:
    """Return the part of a grid that a matmul can use. A second group of rows needs a second shim."""
    channels = 4 if gemm and grid.channels == 4 and grid.columns > 1 else min(grid.channels, 2)
    return Grid(grid.target, grid.columns, channels)


def matmul_image(spec: Matmul, grid: Grid) -> Image:
    return wire_matmul(spec, grid).image


def matmul_design(spec: Matmul, grid: Grid, routine: Routine, *products: Product) -> Design:
    """Each product's transfers are queued while the one before it still runs."""
    wired, script = wire_matmul(spec, grid), Script()
    for product in products:
        keep = 1
        for starts, rows in _row_blocks(spec, product, len(wired.x)):
            for half in range(2 if grid.channels == 1 else 1):
                script.wait(keep)
                _write_round(script, spec, wired, routine, product, starts, rows, half)
                keep = 0
    return Design(wired.image, script.sequence(3))


def guest_command(words: Sequence[Int], unused_x: Sequence[Int]) -> list[Int]:
    """Make a command that runs the guest. Each column then drops its number of objects of x."""
    command: list[Int] = [0] * (COMMAND_BYTES // 4)
    command[: len(words)] = words
    command[_GUEST] = 1
    command[_UNUSED_X : _UNUSED_X + len(unused_x)] = unused_x
    return command


@wired_once
def wire_matmul(spec: Matmul, grid: Grid) -> WiredMatmul:
    wiring = Wiring(grid)
    cores = [[Tile.core(c, i) for i in range(grid.channels)] for c in range(grid.columns)]
    x, w, y = [], [], []
    for group, first in enumerate(range(0, grid.channels, 2)):
        takers = tuple(tile for column in cores for tile in column[first : first + 2])
        x.append(ObjectFifo(f"x_{group}", Tile.shim(group), takers, spec.x_object_bytes))
    wiring.fifos += x
    # A GEMM expands a record at once, and the next arrives while it multiplies.
    depth, core_depth = (4, 1) if spec.object_rows > 1 else (_PREFETCHED, 2)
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
            wiring.workers.append(_worker(spec, wiring, tile, i, x[i // 2], inner, results.cores[i]))
    return WiredMatmul(wiring.image(spec.name), tuple(x), tuple(w), tuple(y))


def _worker(
    spec: Matmul, wiring: Wiring, tile: Tile, member: int, x: ObjectFifo, w: ObjectFifo, y: ObjectFifo
) -> Worker:
    command = wiring.buffer("command", tile, COMMAND_BYTES)
    state = wiring.buffer("state", tile, _STATE_BYTES)
    sums = wiring.buffer("sums", tile, _ROW_SUMS_BYTES * spec.core_rows)
    gathered = wiring.buffer("gathered", tile, spec.gathered_bytes) if spec.gathered_bytes else None

    def loop(word: int, *body: Statement) -> Loop:
        return Loop(Rtp(command, word), body)

    def chosen(first_word: int, calls: dict[int, Call]) -> list[Statement]:
        """Make the one of these calls that the command names, if it names any."""
        if len({call.kernel for call in calls.values()}) == 1 and not gathered:
            return [next(iter(calls.values()))]
        return [loop(first_word + i, call) for i, call in calls.items()]

    def multiply(routines: dict[int, Routine], weights: ObjectFifo | Buffer) -> list[Statement]:
        steps = {i: Call(r.step, (x, weights, sums, state)) for i, r in routines.items() if r.step}
        on_each_object, at_the_end = chosen(_STEPS, steps), []
        if gathered:
            on_each_object.append(loop(_GATHERS, Call(spec.gather, (x, gathered, state))))
            bands = {i: Call(r.band, (gathered, weights, sums, state)) for i, r in routines.items() if r.band}
            at_the_end = chosen(_BANDS, bands)
        return [loop(_X_OBJECTS, Acquire(x), *on_each_object, Release(x)), *at_the_end]

    direct = {i: r for i, r in enumerate(spec.routines) if r.record_bytes <= spec.w_bytes}
    larger = {i: r for i, r in enumerate(spec.routines) if i not in direct}
    records: list[Statement] = []
    guest: list[Statement] = []
    if spec.is_gemm:
        work = wiring.buffer("work", tile, spec.work_bytes)
        if spec.guest:
            core = GuestCore(tile.column, member, command, work, sums, x, w, y)
            guest.append(loop(_GUEST, *spec.guest.statements(core)))
        expand = chosen(_STEPS, {i: Call(r.expand, (w, work, state)) for i, r in direct.items() if r.expand})
        records.append(loop(_DIRECT, Acquire(w), *expand, Release(w), *multiply(direct, work)))
    elif direct:
        records.append(loop(_DIRECT, Acquire(w), *multiply(direct, w), Release(w)))
    if larger:
        staged = wiring.buffer("staged", tile, spec.staged_bytes)
        stage = loop(_PIECES, *apply(spec.stage, w, staged, state))
        records.append(loop(_WINDOWS, stage, loop(_SPAN, *multiply(larger, staged))))

    def strip(role: int, *finish: Statement) -> list[Statement]:
        return [Call(spec.begin, (command, sums, state, role)), *records, loop(_Y_OBJECTS, *finish)]

    if spec.gate:
        unsent = wiring.buffer("unsent", tile, spec.y_bytes)  # It stands in for y, which gates do not reach.
        gates = strip(member % 2 + _GATES_ROLE, Call(spec.finish, (sums, state, work, unsent)))
        first = loop(_GATED, *gates, Call(spec.gate, (work, sums, state)))
        each_strip = [first, *strip(member % 2, *apply(spec.finish, sums, state, work, y))]
    else:
        each_strip = strip(member % 2, *apply(spec.finish, sums, state, y))
    strips = loop(_STRIPS + tile.column, *each_strip)
    body = (
        *([strips] if spec.routines else []),
        *guest,
        loop(_UNUSED_X + tile.column, Acquire(x), Release(x)),  # for a strip fewer than other columns have
        *([loop(_UNUSED_W + tile.column, Acquire(w), Release(w))] if spec.is_paired else []),
    )
    return commanded(tile, x, command, body, _STACK_BYTES)


def _row_blocks(spec: Matmul, product: Product, groups: int) -> Iterator[tuple[tuple[int, ...], int]]:
    """Yield each group's first row, and the rows of one. Groups overlap rather than pass the end."""
    most = spec.core_rows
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


def _window(spec: Matmul, record: int, product: Product) -> tuple[int, int]:
    """Choose how many records to send at once, and in how many objects, to read the fewest bytes."""
    if record <= spec.w_bytes:
        return 1, 1
    windows = [(span, -(-span * record // spec.w_bytes)) for span in (1, 2, 3) if product.records % span == 0]
    return min((w for w in windows if w[1] * spec.w_bytes <= spec.staged_bytes), key=lambda w: w[1] / w[0])


def _command(
    spec: Matmul, routine: Routine, product: Product, counts: list[int], rows: int, half: int
) -> list[int]:
    """Tell the cores of one round. `counts` has the strips of each column."""
    span, pieces = _window(spec, routine.record_bytes, product)
    is_staged = routine.record_bytes > spec.w_bytes
    is_band = routine.band is not None and (rows > 1 or routine.step is None)
    x_objects = -(-rows // spec.object_rows)
    for_kernels = _KernelCommand(
        slices=product.slices,
        parts=1 if is_band else x_objects,
        half=half,
        record_stride=routine.record_bytes if is_staged else 0,
        has_bias=product.has_bias,
        has_row_scales=product.has_row_scales,
        has_channel_scales=product.has_channel_scales,
        has_integer_sums=product.has_integer_sums,
        rows=rows,
        part_rows=BAND_ROWS if is_band else spec.object_rows,
        has_tiles=routine.band_has_tiles if is_band else spec.is_gemm,
        is_in_pieces=product.y_pieces > 1,
        x_pitch=spec.x_bytes,
        pairs=product.pairs,
        is_gated=product.gates_offset is not None,
    )
    words = [0] * (COMMAND_BYTES // 4)
    words[: len(for_kernels)] = map(int, for_kernels)
    words[_WINDOWS if is_staged else _DIRECT] = product.records // span
    words[_PIECES], words[_SPAN] = pieces, span
    words[_X_OBJECTS], words[_GATHERS], words[_Y_OBJECTS] = x_objects, int(is_band), rows * product.y_pieces
    words[(_BANDS if is_band else _STEPS) + spec.routines.index(routine)] = 1
    for column, count in enumerate(counts):
        words[_STRIPS + column] = count
        words[_UNUSED_X + column] = (counts[0] - count) * product.passes * product.records * x_objects
        if spec.is_paired:
            words[_UNUSED_W + column] = count * (product.records // span) * pieces % 2
    return words


def _write_round(
    script: Script,
    spec: Matmul,
    wired: WiredMatmul,
    routine: Routine,
    product: Product,
    starts: tuple[int, ...],
    rows: int,
    half: int,
) -> None:
    counts = share_evenly(product.strips, len(wired.w))
    words = _command(spec, routine, product, counts, rows, half)
    for x in wired.x:
        script.command(x, words)

    row_stride, record_stride = product.x_strides
    x_run = spec.x_object_bytes // spec.object_rows
    x_dims = (words[_X_OBJECTS] * spec.object_rows, row_stride), (product.records, record_stride)
    piece_y = 2 * spec.y_bytes
    # A transfer has one stride between strips, so those that alternate with gates go one at a time.
    is_regular = product.strip_bytes <= MAX_STRIDE and product.gates_offset is None
    batch = MAX_REPEAT // product.y_pieces if is_regular else 1
    for done in range(0, counts[0], batch):
        script.wait(keep=1)
        for column, (w, y) in enumerate(zip(wired.w, wired.y, strict=True)):
            first, count = sum(counts[:column]) + done, min(batch, counts[column] - done)
            if count <= 0:
                continue
            if product.gates_offset is not None:
                gates = replace(product, w_offset=product.gates_offset)
                _send_weights(script, spec, w, routine.record_bytes, gates, first, count)
            _send_weights(script, spec, w, routine.record_bytes, product, first, count)
            if done + count == counts[column] and words[_UNUSED_W + column]:  # it completes the last pair
                script.send(w, _W, 0, spec.w_bytes)
            first_piece, pieces = first * product.y_pieces, count * product.y_pieces
            at = product.y_offset + starts[0] * product.y_pitch + first_piece * piece_y + half * spec.y_bytes
            if len(starts) == 1:
                script.receive(y, _Y, at, y.nbytes, ((rows, product.y_pitch), (pieces, piece_y)))
            else:
                dims = (2, (starts[1] - starts[0]) * product.y_pitch), (rows, product.y_pitch)
                script.receive(y, _Y, at, piece_y, dims, pieces, piece_y)
        repeats = product.passes * min(batch, counts[0] - done)
        for x, start in zip(wired.x, starts, strict=True):
            script.send(x, _X, product.x_offset + start * row_stride, x_run, x_dims, repeats)


def _send_weights(
    script: Script, spec: Matmul, w: ObjectFifo, record: int, product: Product, first: int, count: int
) -> None:
    """A window may reach past its records, into bytes that the cores ignore."""
    span, pieces = _window(spec, record, product)
    window, windows = pieces * spec.w_bytes, product.records // span
    at = product.w_offset + first * product.strip_bytes
    stride = product.strip_bytes if count > 1 else 0
    if product.w_pitch:
        channels = product.strip_bytes // product.w_pitch
        run = window // channels
        script.send(w, _W, at, run, ((channels, product.w_pitch), (windows, run)), count, stride)
    elif windows * window == product.strip_bytes and window == span * record:
        script.send(w, _W, at, count * product.strip_bytes)
    else:
        script.send(w, _W, at, window, ((windows, span * record),), count, stride)
