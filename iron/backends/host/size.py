"""An estimate of a core's program size, for as long as there is no Peano to ask.

The host's clang compiles a kernel for a plain 32-bit processor, and each aie_api call leaves a mark with the
number of operations that it takes on the chip. The marks and the scalar instructions are then counted.
"""

import re
from functools import cache
from pathlib import Path

from iron.backends.cache import define_flags, get_or_build, run_compiler, source_digest
from iron.backends.host.build import AIE_ARCH, INCLUDE_DIRS, find_compiler
from iron.dataflow import Call, KernelSource, Loop, Worker
from iron.dataflow.query import statements

PROGRAM_BYTES = 16 << 10  # of a core

# tests/bench/test_size.py holds these against the objects that Peano made of mlir-aie's kernels. They allow
# for no-ops, for the copies that pipelining makes, and for a function's entry and exit.
_OPERATION_BYTES, _FUNCTION_BYTES = 6, 256
_LOOP_OPERATIONS, _LOCK_OPERATIONS = 6, 4  # in the loop nest, where a call takes one for each argument too

_FLAGS = "--target=riscv32-none-elf -ffreestanding -fno-exceptions -std=c++20 -O2 -fno-unroll-loops"
_FUNCTION = re.compile(r"^define [^@]*@(\w+)\(.*?^}", re.M | re.S)
_MARK = re.compile(r"@iron_operations\(i32 [a-z ]*(-?\d+)")
_SCALAR = re.compile(
    r"^  (?:%\S+ = )?(?:load|store|add|sub|mul|shl|lshr|ashr|and|or|xor|icmp|select|br|getelementptr"
    r"|f\w+|[us]div|[us]rem|(?:tail )?call \w+ @llvm\.[us]m\w+)\b(?!.*<\d+ x )",
    re.M,
)


def estimated_bytes(operations: int, functions: int) -> int:
    return _OPERATION_BYTES * operations + _FUNCTION_BYTES * functions


def program_bytes(worker: Worker, target: str) -> int:
    """Estimate one core's whole program: its loop nest, its kernels, and the helpers in their files."""
    kernels = {each.kernel for each in statements(worker.body) if isinstance(each, Call)}
    called = {kernel.name for kernel in kernels}
    functions = [
        count
        for source in {kernel.source for kernel in kernels}
        for name, count in operations(source, target).items()
        if name in called or name.startswith("_Z")  # The linker drops a kernel that nobody calls.
    ]
    return estimated_bytes(nest_operations(worker) + sum(functions), len(functions))


def nest_operations(worker: Worker) -> int:
    total = 0
    for statement in statements(worker.body):
        if isinstance(statement, Call):
            total += 1 + len(statement.arguments)
        else:
            total += _LOOP_OPERATIONS if isinstance(statement, Loop) else _LOCK_OPERATIONS
    return total


@cache
def operations(source: KernelSource, target: str) -> dict[str, int]:
    """Count the operations of each function in a file."""
    found = find_compiler()
    # Of the system's headers, only the compiler's own suit another processor.
    compiler = [word for word in found.compiler if "-isystem" not in word or word.endswith("lib/include")]
    options = [
        *_FLAGS.split(),
        "-DIRON_SIZING=1",
        f"-D__AIE_ARCH__={AIE_ARCH[target]}",
        *define_flags(source),
    ]

    def build(folder: Path) -> None:
        includes = (f"-I{path}" for path in INCLUDE_DIRS)
        run_compiler(
            [*compiler, *includes, *options, "-S", "-emit-llvm", source.path.absolute(), "-o", "kernel.ll"],
            folder,
        )

    key = [source_digest(source, INCLUDE_DIRS), options, found.version]
    code = (get_or_build("size", key, build, f"{source.path.name} {target}") / "kernel.ll").read_text()
    return {
        function[1]: sum(map(int, _MARK.findall(function[0]))) + len(_SCALAR.findall(function[0]))
        for function in _FUNCTION.finditer(code)
    }
