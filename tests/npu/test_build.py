"""The build path and bundles, over stand-ins for Peano and aiecc."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from support.designs import X, Y, one_core
from support.fake_jobs import is_right, sums
from support.host_designs import KERNELS, OBJECT

from iron.backends import cache, get_builder
from iron.backends.npu import MissingBuildError
from iron.backends.npu.build import build_image, design_entries
from iron.backends.npu.probe import probe
from iron.dataflow import Acquire, Call, Kernel, KernelSource, Release, to_mlir
from iron.dataflow.patterns.stream import Stream, stream_design
from iron.dataflow.patterns.wiring import Grid
from iron.errors import BuildError, DesignError

EVERYTHING = ["object", "xclbin"]


def copying(path, nbytes=OBJECT):
    return stream_design(
        Stream(Kernel("copy", KernelSource(path)), (nbytes,), (nbytes,)), Grid("npu2", 1, 1), 1
    )


def test_only_what_changed_is_built(machine, tools):
    for design, expected in [
        (sums(1), EVERYTHING),
        (sums(1), []),
        (sums(2), []),
        (sums(2, columns=2), ["xclbin"]),
        (sums(2, "npu1"), EVERYTHING),
    ]:
        machine.restart()
        get_builder("npu").compile(design)
        assert tools.builds() == expected


def test_entries_keep_their_mlir_log_and_manifest(tools):
    _, image = design_entries(sums())
    assert set(os.listdir(image)) == {
        "image.xclbin",
        "insts.bin",
        "build.log",
        "design.mlir",
        "manifest.json",
    }
    assert (image / "design.mlir").read_text() == to_mlir(probe(sums().image))
    assert "--get-xclbin" in (image / "build.log").read_text()
    assert not cache.verify()


def test_a_core_links_several_objects_each_with_its_defines(tools):
    sources = [KernelSource(KERNELS / "patterns.cc", (("PART", part % 3),)) for part in range(4)]
    kernels = map(Kernel, ("scan", "copy", "halve", "dawdle"), sources)
    calls = [Call(kernel, (X, Y)) for kernel in kernels]
    design_entries(one_core(body=(Acquire(X), Acquire(Y), *calls, Release(X), Release(Y))))
    objects = [entry.path / "kernel.o" for entry in cache.entries() if entry.kind == "npu-object"]
    defines = sorted(json.loads(path.read_text())["defines"][-1] for path in objects)
    assert defines == ["-DPART=0", "-DPART=1", "-DPART=2"]


@pytest.mark.parametrize("versions", [{"mlir_aie": "1.4.5.dev7+g1234567"}, {"peano": "23.0.0"}])
def test_another_toolchain_rebuilds(machine, tools, versions):
    design_entries(sums())
    tools = machine.install_toolchain(**versions)
    design_entries(sums())
    assert tools.builds() == EVERYTHING


def test_peano_flags_go_last_and_are_part_of_the_key(machine, tools):
    for flags, expected in [
        ("", EVERYTHING),
        ("-mllvm '-a b' -O1", EVERYTHING),
        (" ", []),
        ("-Os", EVERYTHING),
    ]:
        machine.patch.setenv("IRON_PEANO_FLAGS", flags)
        machine.restart()
        design_entries(sums())
        assert tools.builds() == expected
    objects = [entry.path / "kernel.o" for entry in cache.entries() if entry.kind == "npu-object"]
    assert ["-mllvm", "-a b", "-O1"] in [json.loads(path.read_text())["words"][-7:-4] for path in objects]
    machine.patch.setenv("IRON_PEANO_FLAGS", "'-O1")
    machine.restart()
    with pytest.raises(BuildError, match=r"IRON_PEANO_FLAGS .*No closing quotation"):
        design_entries(sums(3, columns=2))


@pytest.mark.parametrize("has_it", [True, False])
def test_unified_is_passed_where_aiecc_has_it(tools, has_it):
    tools.sabotage("" if has_it else "no --unified")
    assert ("--unified" in (design_entries(sums())[1] / "build.log").read_text()) == has_it


def test_an_aiecc_that_wants_ports_gets_them_and_its_bundle_serves_any_machine(machine, chip):
    machine.tools.sabotage("new spelling")
    entries = design_entries(sums())
    text = (entries[1] / "design.mlir").read_text()
    assert "prod_port = #aie.end_port<DMA : 1>" in text and "cons_ports = [#aie.end_port<DMA : 0>]" in text
    machine.remove_toolchain()
    assert is_right(sums())


@pytest.mark.parametrize("device", ["npu1", "npu2"])
def test_only_npu1_gets_the_flag_against_its_misread(tools, device):
    design_entries(sums(target=device))
    (made,) = (entry.path / "kernel.o" for entry in cache.entries() if entry.kind == "npu-object")
    assert ("-aie-disable-fold-imm" in json.loads(made.read_text())["words"]) == (device == "npu1")


def test_an_edited_header_is_never_served_stale(machine, tools, tmp_path):
    (tmp_path / "k.cc").write_text('#include "k.h"\n')
    for text in ("// one", "// two"):
        (tmp_path / "k.h").write_text(text)
        design_entries(copying(tmp_path / "k.cc"))
        assert tools.builds() == EVERYTHING
    machine.remove_toolchain()
    (tmp_path / "k.h").write_text("// three")
    with pytest.raises(MissingBuildError):
        design_entries(copying(tmp_path / "k.cc"))


def test_a_damaged_entry_is_rebuilt(tools):
    (design_entries(sums())[1] / "image.xclbin").write_text("junk")
    tools.builds()
    design_entries(sums())
    assert tools.builds() == ["xclbin"]


def test_a_design_is_checked_before_any_compiler_runs(tools):
    with pytest.raises(DesignError):
        design_entries(copying(KERNELS / "patterns.cc", 1 << 15))
    assert not tools.builds()


@pytest.mark.parametrize("step", EVERYTHING)
def test_a_failed_build_shows_the_command_the_errors_and_the_log(tools, step):
    tools.sabotage(f"fail {step}")
    with pytest.raises(
        BuildError, match=rf"(?s)error: no {step} today.*Command: .*bin/(aiecc|clang)"
    ) as caught:
        design_entries(sums())
    assert "more chatter" in Path(re.search("Full log: (.*)", str(caught.value))[1]).read_text()
    tools.sabotage("")
    assert len(design_entries(sums())) == 2


def test_an_aiecc_that_encodes_otherwise_is_refused(tools):
    tools.sabotage("another format")
    with pytest.raises(BuildError, match=r"mlir-aie 1\.4\.4.* encodes instructions differently.*word \d+ is"):
        design_entries(sums())
    assert "npu-xclbin" not in {entry.kind for entry in cache.entries()}


def test_success_without_an_output_is_a_failure(tools):
    tools.sabotage("skip xclbin")
    with pytest.raises(BuildError, match=r"(?s)wrote no image\.xclbin.*xclbinutil: not found"):
        design_entries(sums())
    assert "npu-xclbin" not in {entry.kind for entry in cache.entries()}


def bundle(machine, name, designs, **versions):
    """Built on another machine. Afterwards this one has an empty cache and no toolchain."""
    machine.install_toolchain(**versions)
    machine.use_cache(f"{name} cache")
    cache.export([entry for design in designs for entry in design_entries(design)], machine.root / name)
    machine.remove_toolchain()
    machine.use_cache("laptop cache")
    return machine.root / name


def test_a_bundle_runs_without_a_toolchain(machine, chip):
    folder = bundle(machine, "bundle", [sums(1)])
    with pytest.raises(MissingBuildError, match=r"no xclbin .* mlir-aie is not installed.*iron cache import"):
        is_right(sums(1))
    cache.import_bundle(folder)
    assert all(is_right(sums(rounds)) for rounds in (1, 2, 777))
    with pytest.raises(MissingBuildError, match="no xclbin"):
        is_right(sums(1, columns=2))


def test_a_bundle_built_with_peano_flags_runs_without_them(machine, chip):
    machine.patch.setenv("IRON_PEANO_FLAGS", "-O1")
    folder = bundle(machine, "bundle", [sums()])
    machine.patch.delenv("IRON_PEANO_FLAGS")
    cache.import_bundle(folder)
    assert is_right(sums())


def test_a_bundle_does_not_depend_on_where_the_sources_are(machine, tmp_path):
    moved = shutil.copy(KERNELS / "patterns.cc", tmp_path)
    cache.import_bundle(bundle(machine, "bundle", [copying(KERNELS / "patterns.cc")]))
    assert len(design_entries(copying(Path(moved)))) == 2


def test_bundles_of_two_toolchains_serve_together(machine, chip):
    old = bundle(machine, "old", [sums(1), sums(1, columns=2)], mlir_aie="1.4.3")
    new = bundle(machine, "new", [sums(2)])
    for entry in cache.import_bundle(old):
        os.utime(entry.path, (0, 0))
    cache.import_bundle(new)
    assert is_right(sums(2)) and is_right(sums(1, columns=2))
    assert "1.4.4" in build_image(sums(1).image).identity, "of two, the last to be imported"


def test_a_toolchain_ignores_the_bundle_of_another(machine):
    cache.import_bundle(bundle(machine, "bundle", [sums()], mlir_aie="1.4.3"))
    tools = machine.install_toolchain()
    design_entries(sums())
    assert tools.builds() == EVERYTHING
