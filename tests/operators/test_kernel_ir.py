"""The optimized IR of every kernel, for what Peano has no way to legalize.

It is made by the host's clang over the host's aie_api, for a 32-bit target without vector instructions. So
it shows what LLVM makes of a kernel's own loads, stores and scalar code, but not of Peano's intrinsics.
"""

import functools
import re
import subprocess

import pytest
from support.registry import each_case, example

from iron.backends.cache import define_flags
from iron.backends.host.build import INCLUDE_DIRS, find_compiler
from iron.dataflow import KernelSource, kernel_sources

FLAGS = (
    "--target=riscv32-none-elf -ffreestanding -fno-exceptions -std=c++20 -O2 -DNDEBUG -D__AIE_ARCH__=21 "
    "-DIRON_NO_TWINS"
)
HAZARDS = {
    "an integer of over 64 bits": r"\bi(?:6[5-9]|[7-9]\d|\d{3,})\b",
    "a double or a half": r"\b(?:double|half|fp128)\b",
    "a call to a library": r"^declare .* @(?!llvm\.)\w+",
    "a function of libm": r"@llvm\.(?:exp|log|pow|sqrt|sin|cos|tan|copysign|floor|ceil|round|rint)\w*\.f32",
}


@functools.cache
def hazards(source):
    compiler = [word for word in find_compiler().compiler if not word.startswith("--target")]
    headers = [word for word in compiler if "-isystem" not in word or word.endswith("lib/include")]
    includes = [f"-I{folder}" for folder in INCLUDE_DIRS]
    command = [
        *headers,
        *FLAGS.split(),
        "-S",
        "-emit-llvm",
        *includes,
        *define_flags(source),
        source.path,
        "-o",
        "-",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    code = "\n".join(re.findall(r"^(?:  |declare ).*", done.stdout, re.M))
    return {
        name: found[0]
        for name, pattern in HAZARDS.items()
        if (found := re.search(f".*{pattern}.*", code, re.M))
    }


@each_case
@pytest.mark.extensive
@pytest.mark.spread(40)
def test_no_kernel_has_what_peano_cannot_legalize(operator, case):
    op, inputs = example(operator, case=case)
    for source in {source for design in op.all_designs(*inputs) for source in kernel_sources(design.image)}:
        assert not hazards(source), source


@pytest.mark.parametrize(
    ("body", "hazard"),
    [
        ("copy<64>(y, x); store(y + 64, load<int8_t, 16>(x + 16).grow_replicate<64>());", "over 64 bits"),
        ("*(float *)y = *(const float *)x * 0.1;", "double"),
        ("*(float *)y = __builtin_elementwise_exp(*(const float *)x);", "libm"),
        ("void elsewhere(); elsewhere();", "library"),
    ],
)
def test_the_scan_finds_them(tmp_path, body, hazard):
    text = f"#include <iron/kernel.h>\nusing namespace iron;\nvoid k(Input x, Output y) {{ {body} }}\n"
    (tmp_path / "k.cc").write_text(text)
    (found,) = hazards(KernelSource(tmp_path / "k.cc"))
    assert hazard in found
