"""A runtime sequence as the words that the firmware runs, the same as aiecc's. docs/npu.md has the format.

The encoder encodes what it is given: `check` a design first.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from iron.dataflow.device import Device, Tile
from iron.dataflow.model import Design, Image, Step, Transfer, Wait
from iron.dataflow.query import Channel, shim_channels
from iron.dataflow.sequences import WORD, Sizes, is_linear, known, pattern

HEADER_WORDS = 4
DESCRIPTOR_WORD, ARGUMENT_WORD, OFFSET_WORD = 4, 20, 22  # of a transfer

_GENERATIONS = {"npu1": 0x06030100, "npu2": 0x06040100}
_BURSTS = {"npu1": 2, "npu2": 3}  # 256 and 512 bytes
_DESCRIPTORS, _CONTROLS = 0x1D000, 0x1D200
_CONTROLLER = 15  # the packet id that aiecc gives every shim's tokens


class Encoded(NamedTuple):
    """One step."""

    operations: int
    words: tuple[int, ...]


def _address(tile: Tile, place: int) -> int:
    return tile.column << 25 | tile.row << 20 | place


def write(tile: Tile, place: int, value: int) -> Encoded:
    return Encoded(1, (0, 0, _address(tile, place), 0, value & 0xFFFFFFFF, 24))


def sync(channel: Channel) -> Encoded:
    return Encoded(1, (0x80, 16, channel.column << 16 | channel.from_host, channel.number << 24 | 0x10100))


def descriptor(target: str, sizes: Sizes, strides: Sizes) -> tuple[int, ...]:
    (n3, n2, n1, n0), (s3, s2, s1, s0) = sizes, strides
    inner, middle, outer = 0, _BURSTS[target] << 30, 0x02000000
    if not is_linear(sizes, strides):
        inner = n0 << 20 | s0 - 1
        middle |= n1 << 20 | (s1 - 1 if n1 > 1 else 0)
        outer |= s2 - 1 if n2 > 1 else 0
    iteration = (n3 - 1) << 20 | s3 - 1 if n3 > 1 and s3 > 0 else 0
    return n0 * n1 * n2, 0, 0, inner, middle, outer, iteration, 0x02000000


def repeats(sizes: Sizes) -> int:
    """Their bits in the word that queues a transfer, which is its last but one."""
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
    control = _CONTROLS + 16 * channel.from_host + 8 * channel.number
    words = (
        *(1, 0, place, 48, *descriptor(target, *shape)),
        *(0x81, 48, 0, 0, 0, 0, place + 4, 0, argument, 0, offset, 0),
        *((3, 0, _address(shim, control), 0, _CONTROLLER << 8, 0x1F00, 28) if token else ()),
        *write(shim, control + 4, token << 31 | repeats(shape[0]) | bd).words,
    )
    return Encoded(3 + token, words)


def stream(device: Device, steps: Sequence[Encoded]) -> bytes:
    words = [word for step in steps for word in step.words]
    count, size = sum(step.operations for step in steps), HEADER_WORDS + len(words)
    return struct.pack(
        f"<{size}I", _GENERATIONS[device.target], 0x100 | device.columns, count, WORD * size, *words
    )


def encode_steps(image: Image, steps: Sequence[Step]) -> Iterator[Encoded]:
    channels = shim_channels(image)
    for step in steps:
        match step:
            case Transfer(fifo, argument, offset, _, bd):
                where = image.device.target, channels[fifo.name], bd
                yield transfer(*where, argument, known(offset), pattern(step), step.token)
            case Wait(fifo):
                yield sync(channels[fifo.name])


def encode(design: Design) -> bytes:
    return stream(design.image.device, list(encode_steps(design.image, design.sequence.steps)))
