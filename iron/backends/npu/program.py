"""A design, made ready to dispatch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from iron.backends.base import HostBuffer, Resident
from iron.backends.npu.contexts import Binary
from iron.dataflow import Design, Transfer
from iron.errors import IronValueError


@dataclass(frozen=True)
class Program:
    name: str
    xclbin: Binary
    instructions: Binary
    sizes: tuple[int, ...]
    outputs: frozenset[int]
    write_only: frozenset[int]  # outputs whose old contents need not be sent

    @classmethod
    def of(cls, design: Design, xclbin: Binary, instructions: Binary) -> "Program":
        sizes = design.sequence.arguments
        read: set[int] = set()
        written: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for step in design.sequence.steps:
            if isinstance(step, Transfer) and step.fifo.producer.kind == "shim":
                read.add(step.argument)
            elif isinstance(step, Transfer):
                written[step.argument].append((step.offset, step.offset + step.length))
        whole = {index for index, spans in written.items() if _covers(spans, sizes[index])}
        return cls(
            design.image.name, xclbin, instructions, sizes, frozenset(written), frozenset(whole - read)
        )

    def check(self, buffers: Sequence[HostBuffer]) -> None:
        if len(buffers) != len(self.sizes):
            raise IronValueError(f"expected {len(self.sizes)} buffers for {self.name}, got {len(buffers)}")
        for index, (buffer, nbytes) in enumerate(zip(buffers, self.sizes, strict=True)):
            array = buffer.data if isinstance(buffer, Resident) else buffer
            what = f"buffer {index} of {self.name}"
            if array.nbytes > nbytes:
                raise IronValueError(f"expected at most {nbytes} bytes in {what}, got {array.nbytes}")
            if not array.flags.c_contiguous:
                raise IronValueError(f"expected {what} to be C-contiguous, got strides {array.strides}")
            if index in self.outputs and (isinstance(buffer, Resident) or not array.flags.writeable):
                raise IronValueError(f"expected {what} to be writable, since it is an output")


def _covers(spans: list[tuple[int, int]], nbytes: int) -> bool:
    reached = 0
    for start, end in sorted(spans):
        if start <= reached:
            reached = max(reached, end)
    return reached >= nbytes
