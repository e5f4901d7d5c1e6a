"""Encodes a runtime sequence as the words that the firmware runs, just as aiecc would.

docs/instructions.md has the format. The encoder encodes what it is given, so `check` a design first.
"""

import struct
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from iron.dataflow.device import Device, Tile
from iron.dataflow.expression import Expression, Slots
from iron.dataflow.model import Design, Image, Instruction, Transfer, Wait
from iron.dataflow.query import (
    WORD,
    Channel,
    Sizes,
    bind_step,
    is_linear,
    known,
    pattern,
    shim_channels,
)
from iron.dataflow.sequence_checks import check_shape

_HEADER_WORDS = 4
_DESCRIPTOR_WORD, _ARGUMENT_WORD, _OFFSET_WORD = 4, 20, 22  # of a transfer
_BLANK = (1, 1, 1, 1), (0, 0, 0, 1)  # These sizes and strides stand for those that each run patches.

_GENERATIONS = {"npu1": 0x06030100, "npu2": 0x06040100}
_BURSTS = {"npu1": 2, "npu2": 3}  # 256 and 512 bytes
_DESCRIPTORS, _CONTROLS = 0x1D000, 0x1D200
_ISSUE_TOKEN = 1 << 31
_CONTROLLER = 15  # the packet id that aiecc gives every shim's tokens


class Encoded(NamedTuple):
    """The words of one instruction, and how many of the firmware's operations they hold."""

    operations: int
    words: tuple[int, ...]


def _address(tile: Tile, place: int) -> int:
    return tile.column << 25 | tile.row << 20 | place


def write(tile: Tile, place: int, value: int) -> Encoded:
    return Encoded(1, (0, 0, _address(tile, place), 0, value & 0xFFFFFFFF, 24))


@cache
def sync(channel: Channel) -> Encoded:
    direction = 1 if channel.from_host else 0
    return Encoded(1, (0x80, 16, channel.column << 16 | direction, channel.number << 24 | 0x10100))


def _descriptor(target: str, sizes: Sizes, strides: Sizes) -> tuple[int, ...]:
    (n3, n2, n1, n0), (s3, s2, s1, s0) = sizes, strides
    inner, middle, outer = 0, _BURSTS[target] << 30, 0x02000000
    if not is_linear(sizes, strides):
        inner = n0 << 20 | s0 - 1
        middle |= n1 << 20 | (s1 - 1 if n1 > 1 else 0)
        outer |= s2 - 1 if n2 > 1 else 0
    iteration = (n3 - 1) << 20 | s3 - 1 if n3 > 1 and s3 > 0 else 0
    return n0 * n1 * n2, 0, 0, inner, middle, outer, iteration, 0x02000000


def _repeat_bits(sizes: Sizes) -> int:
    """Return the bits for the repeat count in the word that queues a transfer."""
    return (sizes[0] - 1) << 16


def transfer(
    target: str,
    channel: Channel,
    bd: int,
    argument: int,
    offset: int,
    shape: tuple[Sizes, Sizes],
    token: bool,
) -> Encoded:
    """Fill a descriptor, have the firmware patch in the host address, ask for a token, and queue it."""
    shim, token = Tile.shim(channel.column), token or not channel.from_host
    place = _address(shim, _DESCRIPTORS + 32 * bd)
    control = _CONTROLS + (16 if channel.from_host else 0) + 8 * channel.number
    operations = [
        (1, 0, place, 48, *_descriptor(target, *shape)),
        (0x81, 48, 0, 0, 0, 0, place + 4, 0, argument, 0, offset, 0),
    ]
    if token:
        operations.append((3, 0, _address(shim, control), 0, _CONTROLLER << 8, 0x1F00, 28))
    push = (_ISSUE_TOKEN if token else 0) | _repeat_bits(shape[0]) | bd
    operations.append(write(shim, control + 4, push).words)
    return Encoded(len(operations), sum(operations, ()))


def stream(device: Device, steps: Sequence[Encoded]) -> bytes:
    words = list(chain.from_iterable(step.words for step in steps))
    operations = sum(step.operations for step in steps)
    return _header(device, operations, _HEADER_WORDS + len(words)) + _packed(words)


def _header(device: Device, operations: int, words: int) -> bytes:
    return _packed((_GENERATIONS[device.target], 0x100 | device.columns, operations, WORD * words))


def _packed(words: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)


def _encode_each(image: Image, steps: Sequence[Instruction]) -> Iterator[Encoded]:
    channels = shim_channels(image)
    for step in steps:
        match step:
            case Transfer(fifo, argument, offset, _, bd):
                where = image.device.target, channels[fifo.name], bd
                yield transfer(*where, argument, known(offset), pattern(step), step.token)
            case Wait(fifo):
                yield sync(channels[fifo.name])


def encode(design: Design) -> bytes:
    return stream(design.image.device, list(_encode_each(design.image, design.sequence.steps)))


class _Unplaced(NamedTuple):
    """An instruction's bytes, but for its buffer and offset. If it `varies`, its sizes are blank too."""

    operations: int
    words: int
    data: bytes
    varies: bool

    @classmethod
    def of(cls, encoded: Encoded, varies: bool = False) -> "_Unplaced":
        return cls(encoded.operations, len(encoded.words), _packed(encoded.words), varies)


class InstructionTemplate:
    """A design's instructions, encoded once and then patched with each run's buffers and parameters."""

    def __init__(self, design: Design) -> None:
        self._target, self._slots = design.image.device.target, Slots()
        channels = shim_channels(design.image)
        waits = {name: _Unplaced.of(sync(channel)) for name, channel in channels.items()}
        alike: dict[Hashable, _Unplaced] = {}  # Most transfers differ from others only in buffer and offset.
        shapes: dict[Hashable, tuple[Transfer, list[tuple[int, int]]]] = {}
        encoded: list[_Unplaced] = []
        transfers: list[int] = []  # Each has four numbers here.
        first = _HEADER_WORDS
        for step in design.sequence.steps:
            if isinstance(step, Wait):
                own = waits[step.fifo.name]
            else:
                shape = step.length, step.repeat, step.dims, step.stride
                key = step.fifo.name, step.bd, step.token, shape
                own = alike.get(key) or alike.setdefault(key, self._unplaced(step, channels[step.fifo.name]))
                transfers += first, step.argument, *self._slots.add(step.offset)
                if own.varies:
                    _, places = shapes.setdefault(shape, (replace(step, offset=0, command=()), []))
                    places.append((first + _DESCRIPTOR_WORD, first + own.words - 2))
            encoded.append(own)
            first += own.words
        header = _header(design.image.device, sum(each.operations for each in encoded), first)
        self._words = np.frombuffer(b"".join([header, *(each.data for each in encoded)]), "<u4")
        self._transfers = np.array(transfers, np.int64).reshape(-1, 4).T
        self._shapes = [(step, np.array(places).T) for step, places in shapes.values()]

    def _unplaced(self, step: Transfer, channel: Channel) -> "_Unplaced":
        varies = Expression in map(type, (step.length, step.repeat, *(n for n, _ in step.dims)))
        sizes = _BLANK if varies else pattern(step)
        return _Unplaced.of(transfer(self._target, channel, step.bd, 0, 0, sizes, step.token), varies)

    @property
    def nbytes(self) -> int:
        return self._words.nbytes

    @property
    def blank_words(self) -> np.ndarray:
        """These are the words before any run has patched them."""
        return self._words

    def words(
        self,
        places: Sequence[tuple[int, int]] | np.ndarray,
        values: Sequence[int],
        into: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return the words for one run. `places` has the buffer and the offset of each argument."""
        words = np.empty_like(self._words) if into is None else into
        words[:] = self._words
        table = np.array(self._slots.table(values))
        firsts, arguments, offsets, slots = self._transfers
        buffers, starts = np.asarray(places).take(arguments, axis=0).T
        words[firsts + _ARGUMENT_WORD] = buffers
        words[firsts + _OFFSET_WORD] = starts + offsets + table[slots]
        for shape, (descriptors, pushes) in self._shapes:
            bound = bind_step(shape, values)
            assert isinstance(bound, Transfer)
            check_shape(bound)
            sizes, strides = pattern(bound)
            words[descriptors[:, None] + np.arange(8)] = _descriptor(self._target, sizes, strides)
            words[pushes] |= _repeat_bits(sizes)
        return words
