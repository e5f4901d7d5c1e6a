"""The NPUs, their tiles, and the limits of each. The limits follow mlir-aie's AIETargetModel.h."""

from dataclasses import dataclass
from typing import NamedTuple

COLUMNS = {"npu1": 4, "npu2": 8}
ARCHITECTURES = {"npu1": "aie2", "npu2": "aie2p"}
TARGETS = tuple(COLUMNS)
CORES_PER_COLUMN = 4
FIRST_CORE_ROW = 2
LINKS_DOWN = 4  # streams from a column's lowest core to its memory tile, and through that to the shim


class Tile(NamedTuple):
    """Row 0 is the shim, which reaches DRAM; row 1 is the memory tile; the rows above are cores."""

    column: int
    row: int

    @classmethod
    def shim(cls, column: int) -> "Tile":
        return cls(column, 0)

    @classmethod
    def memory(cls, column: int) -> "Tile":
        return cls(column, 1)

    @classmethod
    def core(cls, column: int, index: int) -> "Tile":
        return cls(column, FIRST_CORE_ROW + index)

    @property
    def kind(self) -> str:
        return "core" if self.row >= FIRST_CORE_ROW else ("shim", "memory")[self.row]

    def __str__(self) -> str:
        return f"{self.kind} tile ({self.column}, {self.row})"


@dataclass(frozen=True)
class Device:
    """The first `columns` columns of an NPU."""

    target: str
    columns: int


WORD = 4  # bytes
VECTOR_BYTES = 64
INT32 = range(-(1 << 31), 1 << 31)

QUEUE_DEPTH = 4  # transfers outstanding on a shim channel
MAX_REPEAT = 64  # of one transfer
MAX_COUNT = 1023  # words in a run, and runs in the first of the dims, unless the transfer is contiguous
MAX_STRIDE = WORD << 20
MAX_OFFSET = (1 << 32) - WORD  # an instruction holds it in one word, and aiecc drops the higher bits
MAX_HOST_BUFFERS = 5  # what every xclbin declares; XRT crashes when given more
MAX_KERNEL_ARGUMENTS = 6
GLOBALS_BYTES = 1024  # of L1, left for the kernels' constants and aiecc's fifo counters


class TileLimits(NamedTuple):
    memory: int
    channels: int  # in each direction
    descriptors: int
    locks: int
    descriptor_bytes: int


LIMITS = {
    "core": TileLimits(64 << 10, 2, 16, 16, WORD * ((1 << 14) - 1)),
    "memory": TileLimits(512 << 10, 6, 48, 64, WORD * ((1 << 17) - 1)),
    "shim": TileLimits(0, 2, 16, 16, WORD * ((1 << 32) - 1)),
}
