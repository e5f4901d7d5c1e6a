"""Encodes a runtime sequence as the words that the firmware runs, just as aiecc would.

docs/instructions.md has the format. The encoder encodes what it is given, so `check` a design first.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from iron.dataflow.device import Device, Tile
from iron.dataflow.expression import Slots
from iron.dataflow.model import Design, Image, Instruction, Transfer, Wait
from iron.dataflow.query import (
    WORD,
    Channel,
    Sizes,
    bind_step,
    is_fixed,
    is_linear,
    known,
    pattern,
    shim_channels,
)
from iron.dataflow.sequence_checks import check_shape

_HEADER_WORDS = 4
_DESCRIPTOR_WORD, _ARGUMENT_WORD, _OFFSET_WORD = 4, 20, 22  # of a transfer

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
    words = [word for step in steps for word in step.words]
    count, size = sum(step.operations for step in steps), _HEADER_WORDS + len(words)
    return struct.pack(
        f"<{size}I", _GENERATIONS[device.target], 0x100 | device.columns, count, WORD * size, *words
    )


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


class InstructionTemplate:
    """A design's instructions, encoded once and then patched with each run's buffers and parameters."""

    def __init__(self, design: Design) -> None:
        self._target, self._slots = design.image.device.target, Slots()
        steps = design.sequence.steps
        encoded = list(_encode_each(design.image, [s if is_fixed(s) else _blank(s) for s in steps]))
        self._words = np.frombuffer(stream(design.image.device, encoded), "<u4")
        transfers = []
        shapes: dict[Transfer, list[tuple[int, int]]] = defaultdict(list)
        first = _HEADER_WORDS
        for step, (_, words) in zip(steps, encoded, strict=True):
            if isinstance(step, Transfer):
                transfers.append((first, step.argument, *self._slots.add(step.offset)))
                if not is_fixed(shape := replace(step, argument=0, offset=0, bd=0, command=())):
                    shapes[shape].append((first + _DESCRIPTOR_WORD, first + len(words) - 2))
            first += len(words)
        self._transfers = np.array(transfers, np.int64).reshape(-1, 4).T
        self._shapes = {shape: np.array(places).T for shape, places in shapes.items()}

    @property
    def nbytes(self) -> int:
        return self._words.nbytes

    @property
    def blank_words(self) -> np.ndarray:
        """These are the words before any run has patched them."""
        return self._words

    def words(self, places: Sequence[tuple[int, int]], values: Sequence[int]) -> np.ndarray:
        """Return the words for one run. `places` has the buffer and the offset of each argument."""
        words, table = self._words.copy(), np.array(self._slots.table(values))
        firsts, arguments, offsets, slots = self._transfers
        buffers, starts = np.array(places)[arguments].T
        words[firsts + _ARGUMENT_WORD] = buffers
        words[firsts + _OFFSET_WORD] = starts + offsets + table[slots]
        for shape, (descriptors, pushes) in self._shapes.items():
            bound = bind_step(shape, values)
            assert isinstance(bound, Transfer)
            check_shape(bound)
            sizes, strides = pattern(bound)
            words[descriptors[:, None] + np.arange(8)] = _descriptor(self._target, sizes, strides)
            words[pushes] |= _repeat_bits(sizes)
        return words


def _blank(step: Instruction) -> Transfer:
    """Return the transfer with placeholders in the words that are patched."""
    assert isinstance(step, Transfer)
    placed = replace(step, offset=0, command=())
    return placed if is_fixed(placed) else replace(placed, length=4, repeat=1, dims=())
