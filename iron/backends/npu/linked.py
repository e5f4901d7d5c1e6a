"""Does each linked core fit its program memory and its stack?

aiecc reports the first only as XAIE_INVALID_ELF, and a stack that overflows silently overwrites a buffer.
"""

import io
from dataclasses import dataclass
from pathlib import Path

from iron.dataflow import Call, Image, Kernel, Worker
from iron.dataflow.query import statements
from iron.errors import BuildError

PROGRAM_BYTES = 16 << 10


@dataclass(frozen=True)
class Footprint:
    """In bytes. `frames` has the functions whose frame the compiler recorded."""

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
    """Raises for a core that is too large, and else returns the sizes. `scratch` is aiecc's --tmpdir."""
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
