"""The check of linked cores, on 32-bit ELF files that the host's clang and lld make with Peano's flags."""

import subprocess

import pytest
from support.fake_jobs import sums

from iron.backends import cache
from iron.backends.host.build import find_compiler
from iron.backends.npu.build import design_entries
from iron.errors import BuildError

SOURCE = """
#define FRAME(bytes) char frame[bytes]; asm volatile("" : : "r"(frame) : "memory")
extern "C" __attribute__((noinline)) void helper() { FRAME(HELPER); }
extern "C" __attribute__((noinline)) void sum_and_difference() { FRAME(KERNEL); helper(); }
extern "C" void never_called() { FRAME(9000); asm(".fill 20000"); }
extern "C" void _start() { sum_and_difference(); asm(".fill " CODE); }
"""


def link(tools, kernel=64, helper=64, code=64):
    host = find_compiler()
    if host.linker[-1] != "ld.lld":
        pytest.skip("needs the lld of the ziglang wheel")
    (tools.site / "core.cc").write_text(SOURCE)
    flags = ["--target=i386-none-elf", "-O1", "-ffunction-sections", "-fstack-size-section"]
    flags += [f"-DKERNEL={kernel}", f"-DHELPER={helper}", f'-DCODE="{code}"']
    subprocess.run([*host.compiler[:2], *flags, "-c", "core.cc"], cwd=tools.site, check=True)
    subprocess.run([*host.linker, "--gc-sections", "core.o", "-o", "core.elf"], cwd=tools.site, check=True)


def test_the_sizes_of_a_core_that_fits_are_logged(tools):
    link(tools, kernel=3000, helper=500, code=16000)
    last = (design_entries(sums())[1] / "build.log").read_text().splitlines()[-1].split()
    assert 16000 < int(last[last.index("program") + 1]) < 16384
    assert 3500 <= int(last[last.index("stack") + 1]) < 3600


@pytest.mark.parametrize("sabotage", ["", "refuse the ELF"])
def test_too_large_a_program_names_its_operator(tools, sabotage):
    link(tools, code=16384)
    tools.sabotage(sabotage)
    with pytest.raises(
        BuildError, match=r"patterns \(sum_and_difference\) .*\(0, 2\).* 16,4.. bytes of program"
    ):
        design_entries(sums())
    assert "npu-xclbin" not in {entry.kind for entry in cache.entries()}


@pytest.mark.parametrize(("kernel", "helper"), [(4200, 64), (2200, 2000)])
def test_too_deep_a_stack_names_its_function(tools, kernel, helper):
    link(tools, kernel, helper)
    with pytest.raises(BuildError, match=r"4,2.. bytes of stack \(.* in sum_and_difference\), but has 4,096"):
        design_entries(sums())
