"""Measures the cores that aiecc has linked, against their program memory and their stacks.

aiecc reports a program that is too large only as XAIE_INVALID_ELF, and a stack that overflows silently
overwrites a buffer.
"""

import io
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from iron.dataflow import Image, KernelSource, Worker, object_name
from iron.dataflow.query import core_kernels
from iron.errors import BuildError

PROGRAM_BYTES = 16 << 10

CallGraph = dict[str, set[str]]


@dataclass(frozen=True)
class LinkedCore:
    """The sizes of one core, in bytes."""

    image: Image
    worker: Worker
    program: int
    code: dict[KernelSource, int]  # This is the part of the program that each kernel file has.
    stack: int | None  # It is None if the compiler recorded no frames.
    deepest: KernelSource | None  # This kernel needs the most stack, if that is known.
    largest_frame: str

    def excess(self) -> str | None:
        """Say what does not fit."""
        kernels = core_kernels(self.worker)
        files = " + ".join(dict.fromkeys(kernel.source.path.stem for kernel in kernels))
        who = f"{files} is too large for {self.worker.tile} of the image {self.image.name}"
        if self.program > PROGRAM_BYTES:
            return f"{who}: it needs {self.program:,} bytes of program memory, but has {PROGRAM_BYTES:,}."
        if (self.stack or 0) > self.worker.stack_size:
            needs = f"{self.stack:,} bytes of stack ({self.largest_frame})"
            return f"{who}: it needs {needs}, but has {self.worker.stack_size:,}."
        return None

    def sizes(self) -> dict[str, Any]:
        """Return the sizes as data for JSON. The stack's is null where it is unknown."""
        code = {object_name(source): size for source, size in self.code.items()}
        stack = {"stack": self.stack, "stack_limit": self.worker.stack_size}
        return {"tile": str(self.worker.tile), "program": self.program, **stack, "kernels": code}


class CoreSizeError(BuildError):
    """Some cores' programs or stacks do not fit."""

    def __init__(self, cores: list[LinkedCore]) -> None:
        super().__init__(cores[0].excess())
        self.cores = cores


def measure_cores(image: Image, scratch: Path, objects: dict[KernelSource, Path]) -> list[LinkedCore]:
    """Measure each core that has an ELF in `scratch`, aiecc's --tmpdir. Raise if any is too large."""
    cores = []
    graphs: dict[KernelSource, CallGraph | None] = {}
    for worker in image.workers:
        found = scratch.rglob(f"*core_{worker.tile.column}_{worker.tile.row}.elf")
        if path := next(filter(Path.is_file, found), None):
            graphs = graphs or {source: _call_graph(file) for source, file in objects.items()}
            cores.append(_measure(image, worker, path, graphs))
    if too_large := [core for core in cores if core.excess()]:
        raise CoreSizeError(too_large)
    return cores


def _measure(
    image: Image, worker: Worker, path: Path, graphs: dict[KernelSource, CallGraph | None]
) -> LinkedCore:
    from elftools.elf.constants import SH_FLAGS

    if (elf := _open(path)) is None:
        raise BuildError(f"aiecc linked {path.name}, which is no ELF file")
    program = sum(s["sh_size"] for s in elf.iter_sections() if s["sh_flags"] & SH_FLAGS.SHF_EXECINSTR)
    sizes = {symbol.name: symbol["st_size"] for symbol in _functions(elf)}
    frames = _frames(elf)
    kernels = core_kernels(worker)

    # An object's relocations say whom each function calls. A function that they do not cover may call any.
    functions: dict[KernelSource, set[str]] = defaultdict(set)
    depths = {}
    helpers = [size for name, size in frames.items() if name not in {kernel.name for kernel in kernels}]
    for kernel in kernels:
        graph = graphs[kernel.source]
        functions[kernel.source] |= _reached(kernel.name, graph or {})
        if graph is None:
            depths[kernel] = frames.get(kernel.name, 0) + max(helpers, default=0)
        else:
            depths[kernel] = _depth(kernel.name, graph, frames)
    code = {source: sum(sizes.get(name, 0) for name in names) for source, names in functions.items()}
    if not frames:
        return LinkedCore(image, worker, program, code, None, None, "")

    loops = sum(size for name, size in frames.items() if name == "main" or name.startswith("core_"))
    kernel = max(depths, key=depths.__getitem__)
    deepest = kernel.source if kernel.name in frames else None
    largest = max(frames, key=frames.__getitem__)
    stack = max(loops + depths[kernel], frames[largest])
    return LinkedCore(image, worker, program, code, stack, deepest, f"{frames[largest]:,} in {largest}")


def _reached(name: str, graph: CallGraph, callers: frozenset[str] = frozenset()) -> set[str]:
    callees = graph.get(name, set()) - callers - {name}
    return {name}.union(*(_reached(callee, graph, callers | {name}) for callee in callees))


def _depth(name: str, graph: CallGraph, frames: dict[str, int], callers: frozenset[str] = frozenset()) -> int:
    callees = graph.get(name, set()) - callers - {name}
    below = (_depth(callee, graph, frames, callers | {name}) for callee in callees)
    return frames.get(name, 0) + max(below, default=0)


def _open(path: Path) -> Any:
    # Only a build needs these, and they are slow to import.
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile

    try:
        return ELFFile(io.BytesIO(path.read_bytes()))
    except ELFError:
        return None


def _functions(elf: Any) -> Iterable[Any]:
    symbols = (symbol for table in elf.iter_sections("SHT_SYMTAB") for symbol in table.iter_symbols())
    return (symbol for symbol in symbols if symbol["st_info"]["type"] == "STT_FUNC")


def _frames(elf: Any) -> dict[str, int]:
    """Read the size of each function's frame, as -fstack-size-section records it."""
    from elftools.common.construct_utils import ULEB128

    names = {symbol["st_value"]: symbol.name for symbol in _functions(elf)}
    records = io.BytesIO(b"".join(s.data() for s in elf.iter_sections() if s.name == ".stack_sizes"))
    frames: dict[str, int] = {}
    while word := records.read(elf.elfclass // 8):
        address = int.from_bytes(word, "little")
        name = names.get(address, hex(address))
        frames[name] = max(frames.get(name, 0), ULEB128("size").parse_stream(records))
    return frames


def _call_graph(path: Path) -> CallGraph | None:
    """Each function of an object has a section of its own, whose relocations name its callees."""
    if (elf := _open(path)) is None:
        return None
    in_section = {symbol["st_shndx"]: symbol.name for symbol in _functions(elf)}
    graph: CallGraph = defaultdict(set)
    for section in (*elf.iter_sections("SHT_REL"), *elf.iter_sections("SHT_RELA")):
        if caller := in_section.get(section["sh_info"]):
            symbols = elf.get_section(section["sh_link"])
            for relocation in section.iter_relocations():
                symbol = symbols.get_symbol(relocation["r_info_sym"])
                is_section = symbol["st_info"]["type"] == "STT_SECTION"
                graph[caller].add(in_section.get(symbol["st_shndx"], "") if is_section else symbol.name)
    return graph
