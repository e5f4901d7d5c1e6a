"""The limits of the array, the same on npu1 and npu2. They follow mlir-aie's AIETargetModel.h."""

from typing import NamedTuple

from iron.dataflow.sequences import WORD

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
