"""Checks what aiecc made of an image: that it encodes instructions as we do, and that each core fits.

aiecc reports a program that is too large only as XAIE_INVALID_ELF, and a stack that overflows silently
overwrites a buffer.
"""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from iron.dataflow import (
    Call,
    Design,
    Image,
    Instruction,
    Kernel,
    RuntimeSequence,
    Transfer,
    Wait,
    Worker,
    encode,
)
from iron.dataflow.device import MAX_HOST_BUFFERS
from iron.dataflow.patterns.script import numbered
from iron.dataflow.query import shim_channels, statements
from iron.errors import BuildError

_BYTES = 1 << 20


def probe(image: Image) -> Design:
    """Make a sequence that uses each shim channel and each field of a descriptor. It is never run."""
    channels = shim_channels(image)
    steps: list[Instruction] = []
    fifos = [fifo for fifo in image.fifos if fifo.name in channels]
    for i, fifo in enumerate(fifos):
        argument, is_output = i % MAX_HOST_BUFFERS, not channels[fifo.name].from_host
        steps.append(Transfer(fifo, argument, 64 * i, 256, 0, repeat=2, token=is_output))
        steps.append(Transfer(fifo, argument, 4, 64, 0, 2, True, ((3, 128), (5, 1024)), 8192))
    steps += [Wait(step.fifo) for step in steps if isinstance(step, Transfer) and step.token]
    return Design(image, RuntimeSequence((_BYTES,) * MAX_HOST_BUFFERS, tuple(numbered(steps))))


def compare(design: Design, theirs: bytes, toolchain: str) -> None:
    if (ours := encode(design)) == theirs:
        return
    a, b = (np.frombuffer(data, "<u4", min(len(ours), len(theirs)) // 4) for data in (ours, theirs))
    where = [f"word {i} is {b[i]:#x}, not {a[i]:#x}" for i in np.flatnonzero(a != b)[:3]]
    raise BuildError(
        f"the aiecc of {toolchain} encodes instructions differently from this library, so "
        f"{design.image.name} cannot be run safely: it wrote {len(theirs):,} bytes for our {len(ours):,}"
        f"{''.join(f'; {each}' for each in where)}. Install the mlir-aie that `iron doctor` names, and "
        "please report this."
    )


PROGRAM_BYTES = 16 << 10


@dataclass(frozen=True)
class Footprint:
    """The sizes in bytes of a linked core's program, and of the frames that the compiler recorded."""

    program: int
    frames: dict[str, int]

    @classmethod
    def read(cls, path: Path) -> "Footprint":
        # Only a build needs these, and they are slow to import.
        from elftools.common.construct_utils import ULEB128
        from elftools.common.exceptions import ELFError
        from elftools.elf.constants import SH_FLAGS
        from elftools.elf.elffile import ELFFile
        from elftools.elf.sections import SymbolTableSection

        try:
            elf = ELFFile(io.BytesIO(path.read_bytes()))
            sections = list(elf.iter_sections())
        except ELFError as error:
            raise BuildError(f"aiecc linked {path.name}, which cannot be read: {error}") from error
        names = {
            symbol["st_value"]: symbol.name
            for section in sections
            if isinstance(section, SymbolTableSection)
            for symbol in section.iter_symbols()
            if symbol["st_info"]["type"] == "STT_FUNC"
        }
        frames = {}
        records = io.BytesIO(b"".join(s.data() for s in sections if s.name == ".stack_sizes"))
        while word := records.read(elf.elfclass // 8):
            address = int.from_bytes(word, "little")
            frames[names.get(address, hex(address))] = ULEB128("size").parse_stream(records)
        return cls(sum(s["sh_size"] for s in sections if s["sh_flags"] & SH_FLAGS.SHF_EXECINSTR), frames)

    def stack(self, kernels: set[str]) -> int:
        """Kernels run one at a time. With no call graph, every other function counts as live beside them."""
        deepest = max((size for name, size in self.frames.items() if name in kernels), default=0)
        return deepest + sum(size for name, size in self.frames.items() if name not in kernels)


def check_cores(image: Image, scratch: Path) -> str:
    """Raise for a core that is too large, and else describe the sizes. `scratch` is aiecc's --tmpdir."""
    lines = []
    for worker in image.workers:
        found = scratch.rglob(f"*core_{worker.tile.column}_{worker.tile.row}.elf")
        path = next(filter(Path.is_file, found), None)
        sizes = _check(image, worker, Footprint.read(path)) if path else "not measured: aiecc left no ELF"
        lines.append(f"{worker.tile}: {sizes}\n")
    return "".join(lines)


def _check(image: Image, worker: Worker, footprint: Footprint) -> str:
    kernels = list(dict.fromkeys(s.kernel for s in statements(worker.body) if isinstance(s, Call)))
    stack = footprint.stack({kernel.name for kernel in kernels})
    who = f"{_operator(kernels)} is too large for {worker.tile} of the image {image.name}"
    if footprint.program > PROGRAM_BYTES:
        raise BuildError(
            f"{who}: it needs {footprint.program:,} bytes of program memory, but the limit is "
            f"{PROGRAM_BYTES:,}. Unroll less, or try IRON_PEANO_FLAGS=-Os."
        )
    if stack > worker.stack_size:
        deepest = max(footprint.frames, key=footprint.frames.__getitem__)
        raise BuildError(
            f"{who}: it needs {stack:,} bytes of stack ({footprint.frames[deepest]:,} in {deepest}), but has "
            f"{worker.stack_size:,}. Raise the worker's stack_size, or try IRON_PEANO_FLAGS=-Os."
        )
    return f"program {footprint.program} of {PROGRAM_BYTES} bytes, stack {stack} of {worker.stack_size}"


def _operator(kernels: list[Kernel]) -> str:
    """An image may hold several operators, so the core's own sources name the one that it runs."""
    files = dict.fromkeys(kernel.source.path.stem for kernel in kernels)
    return f"{' + '.join(files)} ({', '.join(kernel.name for kernel in kernels)})"
