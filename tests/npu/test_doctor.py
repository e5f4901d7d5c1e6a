"""Each fault of a machine becomes one finding, with its fix."""

import functools
import importlib.metadata
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest
from support.fake_toolchain import write_program

from iron import linux
from iron.backends.doctor import diagnose
from iron.backends.npu import toolchain


@pytest.fixture
def healthy(machine, chip):
    # Listing every installed package takes a second, and only the fake ones matter.
    fakes = functools.partial(importlib.metadata.distributions, path=[str(machine.tools.site)])
    machine.patch.setattr(importlib.metadata, "distributions", fakes)
    machine.patch.setattr(linux, "memlock_limit", lambda: None)
    return machine


def test_a_healthy_machine(healthy):
    findings = {finding.name: finding for finding in diagnose()}
    assert {finding.status for finding in findings.values()} == {"ok"}
    assert "firmware 1.0.0.63" in findings["driver"].detail
    assert "NPU Strix" in findings["device"].detail
    assert "1.4.4" in findings["mlir-aie"].detail
    assert "clang" in findings["host compiler"].detail


def test_a_machine_without_an_npu_has_no_errors(machine):
    findings = diagnose()
    assert {f.name for f in findings if f.status == "warning"} == {"NPU", "mlir-aie", "Peano", "xclbinutil"}
    assert all(f.status != "error" and bool(f.fix) == (f.status == "warning") for f in findings)


def test_the_fix_installs_what_the_requirements_pin():
    lines = (Path(__file__).parents[2] / "requirements-toolchain.txt").read_text().splitlines()
    assert (
        f"`pip install {' '.join(line for line in lines if not line.startswith('#'))}`" in toolchain.INSTALL
    )


def install_amds_iron(machine):
    metadata = machine.tools.site / "iron-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: iron\nVersion: 1.0\n")
    (metadata / "top_level.txt").write_text("iron\n")


def put_amds_iron_on_the_path(machine):
    (machine.tools.site / "iron").mkdir()
    (machine.tools.site / "iron/__init__.py").touch()


def remove_xrt(machine):
    if sys.modules.pop("pyxrt") and importlib.util.find_spec("pyxrt"):
        pytest.skip("pyxrt is installed")


def limit_memlock(nbytes):
    return lambda machine: machine.patch.setattr(linux, "memlock_limit", lambda: nbytes)


@pytest.mark.parametrize(
    ("fault", "name", "status", "fix"),
    [
        (lambda m: (m.pci / "device").write_text("0x17f1"), "NPU", "warning", "cpu"),
        (lambda m: (m.pci / "driver").unlink(), "driver", "error", "amdxdna-dkms"),
        (
            lambda m: m.patch.setattr(os, "access", lambda p, mode: mode == os.X_OK),
            "permissions",
            "error",
            "render",
        ),
        (limit_memlock(8 << 20), "memlock", "error", "memlock unlimited"),
        (limit_memlock(4 << 30), "memlock", "warning", "memlock unlimited"),
        (remove_xrt, "XRT", "error", "python3-xrt"),
        (lambda m: setattr(m.chip, "open_error", "busy"), "device", "error", "xrt-smi examine"),
        (lambda m: m.install_toolchain(mlir_aie="1.3.4"), "mlir-aie", "error", "make toolchain"),
        (lambda m: shutil.rmtree(m.tools.mlir_aie / "include"), "mlir-aie", "error", "make toolchain"),
        (lambda m: shutil.rmtree(m.tools.peano), "Peano", "warning", "make toolchain"),
        (lambda m: write_program(m.tools.xclbinutil, ""), "xclbinutil", "error", "libxrt-utils"),
        (lambda m: m.tools.xclbinutil.unlink(), "xclbinutil", "warning", "libxrt-utils"),
        (lambda m: m.patch.setenv("IRON_PEANO_FLAGS", "'-O1"), "Peano flags", "error", "quotes"),
        (lambda m: m.patch.setenv("IRON_CXX", str(m.root / "nothing")), "host compiler", "error", "IRON_CXX"),
        (lambda m: (m.root / "cache").touch(), "cache", "error", "IRON_CACHE_DIR"),
        (install_amds_iron, "iron package", "error", "environment of its own"),
        (put_amds_iron_on_the_path, "iron package", "error", "PYTHONPATH"),
    ],
)
def test_the_first_complaint_names_the_fault(healthy, fault, name, status, fix):
    fault(healthy)
    first = next(finding for finding in diagnose() if finding.status != "ok")
    assert (first.name, first.status) == (name, status)
    assert fix in first.fix
