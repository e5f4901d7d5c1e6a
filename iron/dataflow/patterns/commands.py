"""Cores that are told what to do by the first object of each step."""

from iron.dataflow.device import Tile
from iron.dataflow.model import Buffer, Kernel, KernelSource, ObjectFifo, Statement, Worker
from iron.dataflow.patterns.wiring import apply
from iron.paths import KERNELS

SOURCE = KERNELS / "generic" / "command.cc"


def commanded(
    tile: Tile, fifo: ObjectFifo, buffer: Buffer, body: tuple[Statement, ...], stack_size: int = 4096
) -> Worker:
    """A round copies the start of an object of `fifo` into `buffer`, whose words the loops of `body` read."""
    name = f"command_{fifo.nbytes}_{buffer.nbytes}"  # in MLIR a function has one signature
    kernel = Kernel(name, KernelSource(SOURCE, (("IRON_BYTES", buffer.nbytes), ("IRON_NAME", name))))
    return Worker(tile, (*apply(kernel, fifo, buffer), *body), stack_size, command=buffer)
