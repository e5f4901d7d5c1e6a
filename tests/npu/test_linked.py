"""The check of linked cores, on 32-bit ELF files that the host's clang and lld make with Peano's flags."""

import subprocess

import pytest
from support.fake_jobs import sums
from support.folds import SumAndDifference
from support.host_designs import WORDS, words

from iron.backends import cache
from iron.backends.host.build import find_compiler
from iron.backends.npu.build import build_image, design_entries
from iron.backends.npu.footprints import measure_cores
from iron.dataflow import kernel_sources
from iron.errors import BuildError, IronWarning

SOURCE = """
#define FRAME(bytes) char frame[bytes]; asm volatile("" : : "r"(frame) : "memory")
extern "C" __attribute__((noinline)) void helper() { FRAME(HELPER); }
extern "C" __attribute__((noinline)) void sum_and_difference() { FRAME(KERNEL); helper(); }
extern "C" void never_called() { FRAME(9000); asm(".fill 20000"); }
extern "C" void _start() { sum_and_difference(); asm(".fill " CODE); }
"""


def link(tools, kernel=64, helper=64, code=64, frames=True, source=SOURCE):
    host = find_compiler()
    if host.linker[-1] != "ld.lld":
        pytest.skip("needs the lld of the ziglang wheel")
    (tools.site / "core.cc").write_text(source)
    flags = ["--target=i386-none-elf", "-O1", "-ffunction-sections", "-fno-optimize-sibling-calls"]
    flags += ["-fstack-size-section"] if frames else []
    flags += [f"-DKERNEL={kernel}", f"-DHELPER={helper}", f'-DCODE="{code}"']
    subprocess.run([*host.compiler[:2], *flags, "-c", "core.cc"], cwd=tools.site, check=True)
    subprocess.run([*host.linker, "--gc-sections", "core.o", "-o", "core.elf"], cwd=tools.site, check=True)


def test_the_sizes_of_a_core_that_fits_are_kept(tools):
    link(tools, kernel=3000, helper=500, code=16000)
    (core,) = build_image(sums().image).sizes
    assert 16000 < core["program"] < 16384 and 3500 <= core["stack"] < 3600


def test_a_core_without_frames_has_an_unknown_stack_and_a_warning(chip, tools):
    link(tools, kernel=9000, frames=False)
    with pytest.warns(IronWarning, match="no frames for sum_and_difference, so its stack is unchecked"):
        SumAndDifference(backend="npu")(words(1, WORDS), words(1, WORDS))


@pytest.mark.parametrize(("is_chain", "stack"), [(False, 650), (True, 3200)])
def test_the_stack_follows_the_calls_in_the_objects(tools, is_chain, stack):
    function = 'extern "C" __attribute__((noinline)) void {}() {{ FRAME({}); {} }}'.format
    helpers = [function(f"f{i}", 500, f"f{i - 1}();" if i and is_chain else "") for i in range(6)]
    kernel = function("sum_and_difference", 100, "".join(f"f{i}();" for i in range(6)))
    lines = SOURCE.strip().splitlines()
    link(tools, source="\n".join([lines[0], *helpers, kernel, lines[-1]]))
    (tools.site / "core.elf").rename(tools.site / "main_core_0_2.elf")
    image = sums().image
    (core,) = measure_cores(image, tools.site, dict.fromkeys(kernel_sources(image), tools.site / "core.o"))
    assert abs(core.stack - stack) < 100 and core.program / 2 < sum(core.code.values()) < core.program


@pytest.mark.parametrize("sabotage", ["", "refuse the ELF"])
def test_too_large_a_program_names_its_operator(tools, sabotage):
    link(tools, code=16384)
    tools.sabotage(sabotage)
    with pytest.raises(BuildError, match=r"patterns is too large .*\(0, 2\).* 16,4.. bytes of program"):
        design_entries(sums())
    assert "npu-xclbin" not in {entry.kind for entry in cache.entries()}


@pytest.mark.parametrize(("kernel", "helper"), [(4200, 64), (2200, 2000)])
def test_too_deep_a_stack_names_its_function(tools, kernel, helper):
    link(tools, kernel, helper)
    with pytest.raises(BuildError, match=r"4,2.. bytes of stack \(.* in sum_and_difference\), but has 4,096"):
        design_entries(sums())
