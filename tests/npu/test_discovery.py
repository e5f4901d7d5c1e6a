"""Finding the toolchain, pyxrt and the NPU, and choosing a back end."""

import importlib.util
import os
import sys
import warnings

import pytest
from support.fake_jobs import sums
from support.fake_toolchain import PEANO, FakeToolchain, write_program

from iron.backends import backend_name, default_target, get_backend, get_builder
from iron.backends.npu import hardware, toolchain
from iron.errors import BuildError, DeviceError, IronValueError, IronWarning

without_real_pyxrt = pytest.mark.skipif(bool(importlib.util.find_spec("pyxrt")), reason="pyxrt is installed")


def test_wheels_are_found(tools):
    found = toolchain.find_toolchain()
    assert (found.mlir_aie.root, found.peano.root) == (tools.mlir_aie, tools.peano)
    assert (found.xclbinutil, found.identity) == (tools.xclbinutil, f"mlir-aie 1.4.4, Peano {PEANO}")


def test_variables_come_before_wheels(machine, tools):
    other = FakeToolchain(machine.root / "other", "1.5.0", "23.0")
    machine.patch.setenv("MLIR_AIE_INSTALL_DIR", str(other.mlir_aie))
    machine.patch.setenv("PEANO_INSTALL_DIR", str(other.peano))
    machine.patch.setenv("AIE_XCLBINUTIL", str(other.xclbinutil))
    found = toolchain.find_toolchain()
    assert (found.identity, found.xclbinutil) == ("mlir-aie 1.5.0, Peano 23.0", other.xclbinutil)


@pytest.mark.parametrize("variable", ["MLIR_AIE_INSTALL_DIR", "PEANO_INSTALL_DIR", "AIE_XCLBINUTIL"])
def test_a_wrong_variable_is_not_passed_over(machine, tools, variable):
    machine.patch.setenv(variable, str(machine.root / "nothing"))
    with pytest.raises(BuildError, match=f"{variable} is .*nothing"):
        get_builder("npu").compile(sums())


def test_source_builds_are_found_on_path_past_the_hosts_clang(machine):
    built = FakeToolchain(machine.root / "built")
    for metadata in built.site.glob("*.dist-info"):
        metadata.rmdir()
    write_program(machine.root / "usr/bin/clang++", "")
    folders = [machine.root / "usr/bin", built.mlir_aie / "bin", built.peano / "bin"]
    machine.patch.setenv("PATH", os.pathsep.join(map(str, folders)))
    machine.patch.setenv("XILINX_XRT", str(built.site / "xrt"))
    found = toolchain.find_toolchain()
    assert (found.peano.root, found.xclbinutil) == (built.peano, built.xclbinutil)
    assert "git SHA" in found.identity and str(built.site) not in found.identity


@pytest.mark.parametrize("version", ["0.0.1.2025120604", "1.3.4", "1.4.2"])
def test_old_wheels_are_refused(machine, version):
    tools = machine.install_toolchain(mlir_aie=version)
    with pytest.raises(
        BuildError, match=rf"expected mlir-aie 1\.4\.3 or later, .* {version}.*make toolchain"
    ):
        get_builder("npu").compile(sums())
    assert not tools.builds()


@pytest.mark.parametrize("version", ["1.4.3", "1.10.0", "2.0.0"])
def test_later_wheels_are_taken(machine, version):
    machine.install_toolchain(mlir_aie=version)
    assert toolchain.find_toolchain().mlir_aie.version == version


@pytest.mark.parametrize(
    ("program", "body", "message"),
    [
        ("aiecc.py", "", "1.4.3 or later.*only aiecc.py"),
        ("aiecc", "print('--aie-generate-xclbin')", "1.4.3 or later.*--aie-generate-xclbin"),
        ("aiecc", "print('--no-xchesscc')", "1.4.3 or later.*--no-xchesscc"),
        ("aiecc", "raise SystemExit('libLLVM.so is missing')", "failed .libLLVM.so is missing"),
    ],
)
def test_old_or_broken_source_builds_are_refused(machine, program, body, message):
    write_program(machine.root / "old/bin" / program, body)
    machine.patch.setenv("MLIR_AIE_INSTALL_DIR", str(machine.root / "old"))
    with pytest.raises(BuildError, match=message):
        get_builder("npu").compile(sums())


@without_real_pyxrt
@pytest.mark.parametrize("folder", ["usr/lib/python3/dist-packages", "opt/xilinx/xrt/python"])
def test_pyxrt_is_found_outside_the_environment(machine, folder):
    (machine.root / folder).mkdir(parents=True)
    (machine.root / folder / "pyxrt.py").write_text("answer = 42")
    before = list(sys.path)
    assert hardware.import_pyxrt().answer == 42
    assert sys.path == before


@without_real_pyxrt
@pytest.mark.parametrize(
    ("file", "message"),
    [("pyxrt.cpython-39-x86_64-linux-gnu.so", "another Python"), ("pyxrt.so", "be loaded")],
)
def test_an_unusable_pyxrt_is_explained(machine, file, message):
    folder = machine.root / "usr/lib/python3/dist-packages"
    folder.mkdir(parents=True)
    (folder / file).touch()
    assert message in hardware.import_pyxrt().cause


def test_device_names():
    known = {
        "npu1": ["RyzenAI-npu1", "NPU Phoenix"],
        "npu2": ["RyzenAI-npu4", "RyzenAI-npu6", "NPU Strix Halo", "NPU Krackan 2", "NPU Gorgon Point 1"],
        None: ["RyzenAI-npu3", "RyzenAI-npu10", "RyzenAI-npu11-pf", "xilinx_u250"],
    }
    assert all(hardware.target_named(name) == found for found, names in known.items() for name in names)


def test_backend_names(monkeypatch):
    monkeypatch.delenv("IRON_BACKEND")
    assert backend_name(None) == "auto"
    monkeypatch.setenv("IRON_BACKEND", "gpu")
    assert backend_name("sim") == "sim"
    with pytest.raises(IronValueError, match="IRON_BACKEND to be one of auto, npu, cpu, sim, got 'gpu'"):
        backend_name(None)
    with pytest.raises(IronValueError, match="target to be one of npu1, npu2, got 'npu3'"):
        get_backend("cpu", "npu3")


@without_real_pyxrt
@pytest.mark.filterwarnings("error")
def test_without_an_npu(machine):
    assert default_target() == "npu2"
    assert get_backend("auto") is get_backend("cpu")
    assert get_builder("npu", "npu1").name == "npu"
    with pytest.raises(DeviceError, match="no Ryzen AI NPU"):
        get_backend("npu")


@pytest.mark.filterwarnings("error")
def test_with_an_npu(machine, tools):
    chip = machine.plug_in("npu1")
    assert default_target() == "npu1"
    builder = get_builder("npu")
    assert chip.counts["opens"] == 0
    assert get_backend("auto") is get_backend("npu", "npu1") is builder
    with pytest.raises(DeviceError, match="target is npu2"):
        get_backend("npu", "npu2")
    with pytest.warns(IronWarning, match="target is npu2"):
        assert get_backend("auto", "npu2").name == "cpu"


def test_an_npu_that_sysfs_hides_is_still_usable(machine, chip):
    machine.pci.unlink()
    assert get_backend("npu").name == "npu"


FAULTS = {
    "amdxdna driver has not taken": lambda m: (m.pci / "driver").unlink(),
    "no device node": lambda m: (m.root / "dev/accel/accel0").unlink(),
    "usermod -aG render": lambda m: m.patch.setattr(os, "access", lambda path, mode: mode == os.X_OK),
    "cannot open the device .busy": lambda m: setattr(m.chip, "open_error", "busy"),
    "RyzenAI-npu10.* neither": lambda m: setattr(m.chip, "name", "RyzenAI-npu10"),
    "pyxrt is too old": lambda m: delattr(sys.modules["pyxrt"], "hw_context"),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_npu_raises_and_auto_warns_once(machine, chip, reason):
    FAULTS[reason](machine)
    with pytest.raises(DeviceError, match=reason):
        get_backend("npu")
    with pytest.warns(IronWarning, match=f"running on cpu.*{reason}"):
        assert get_backend("auto").name == "cpu"
    with warnings.catch_warnings(action="error"):
        assert get_backend("auto").name == get_backend("auto", "npu1").name == "cpu"


def test_auto_needs_a_toolchain_or_builds(machine, chip):
    get_builder("npu").compile(sums())
    machine.remove_toolchain()
    assert get_backend("auto").name == "npu"
    machine.use_cache("empty")
    with pytest.warns(IronWarning, match="no bundle has been imported, and mlir-aie is not installed"):
        assert get_backend("auto").name == "cpu"
