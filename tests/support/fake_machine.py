"""A machine in a folder: its sysfs, its NPU, its toolchain and its cache. The code under test is all real."""

import os
import sys
import threading

import pytest
from support.fake_pyxrt import NAMES, Chip
from support.fake_toolchain import FakeToolchain, digest

import iron.backends
from iron import linux
from iron.backends.cache import store
from iron.backends.host import build as host_build
from iron.backends.npu import build, hardware, runtime, toolchain

_DEVICE_IDS = {"npu1": "0x1502", "npu2": "0x17f0"}
_VARIABLES = ("MLIR_AIE_INSTALL_DIR", "PEANO_INSTALL_DIR", "AIE_XCLBINUTIL", "XILINX_XRT", "IRON_PEANO_FLAGS")


@pytest.fixture
def machine(tmp_path):
    """With no NPU, no toolchain and an empty cache, whatever the real one has."""
    with pytest.MonkeyPatch.context() as patch:
        made = Machine(tmp_path / "machine", patch)
        yield made
        made.restart()
    assert not (made.chip and made.chip.violations)


class Machine:
    def __init__(self, root, monkeypatch):
        self.root, self.patch = root, monkeypatch
        self.pci = root / "sys/bus/pci/devices/0000:c5:00.1"
        self.images, self.chip, self.tools = {}, None, None
        self._spare_the_host_builds()
        self._hide_what_is_installed()
        image_mlir = build.image_mlir

        def remember(image):
            text = image_mlir(image)
            self.images[digest(text)] = image
            return text

        monkeypatch.setattr(build, "image_mlir", remember)
        monkeypatch.setattr(runtime, "_runtime", None)
        self.use_cache("cache")

    def _spare_the_host_builds(self):
        """cpu and sim keep the usual cache, or every test would compile their kernels again."""
        usual, ours, get_or_build = store.cache_dir(), store.cache_dir, host_build.get_or_build
        local = threading.local()

        def in_usual_cache(*arguments):
            local.host = True
            try:
                return get_or_build(*arguments)
            finally:
                local.host = False

        self.patch.setattr(host_build, "get_or_build", in_usual_cache)
        self.patch.setattr(store, "cache_dir", lambda: usual if getattr(local, "host", False) else ours())

    def _hide_what_is_installed(self):
        candidates, find_program = toolchain._candidates, hardware.find_program

        def inside(path):
            return path is not None and path.is_relative_to(self.root)

        self.patch.setattr(linux, "ROOT", self.root)
        self.patch.setattr(toolchain, "_candidates", lambda wheel: filter(inside, candidates(wheel)))
        for module in (toolchain, hardware):
            self.patch.setattr(module, "find_program", lambda n: p if inside(p := find_program(n)) else None)
        self.patch.setitem(sys.modules, "pyxrt", None)  # so that it is restored, or removed, afterwards
        del sys.modules["pyxrt"]
        for variable in _VARIABLES:
            self.patch.delenv(variable, raising=False)

    def restart(self):
        """Forget all that a new process would not know."""
        if runtime._runtime:
            runtime._runtime.close()
        runtime._runtime = None
        hosts = {name: made for name, made in iron.backends._instances.items() if name != "npu"}
        self.patch.setattr(iron.backends, "_instances", hosts)
        self.patch.setattr(iron.backends, "_warned", threading.Lock())
        for memo in (
            iron.backends._choose,
            iron.backends.default_target,
            toolchain.find_toolchain,
            toolchain.wants_ports,
        ):
            memo.cache_clear()

    def use_cache(self, name):
        self.patch.setenv("IRON_CACHE_DIR", str(self.root / name))
        self.restart()

    def plug_in(self, target):
        driver = self.root / "sys/bus/pci/drivers/amdxdna"
        device = self.root / "sys/devices/mock" / self.pci.name
        for folder in (driver, device / "accel/accel0", self.pci.parent, self.root / "dev/accel"):
            folder.mkdir(parents=True)
        self.pci.symlink_to(device)
        attributes = {
            "vendor": "0x1022",
            "device": _DEVICE_IDS[target],
            "device_type": "0",
            "vbnv": NAMES[target],
            "fw_version": "1.0.0.63",
        }
        for name, text in attributes.items():
            (self.pci / name).write_text(f"{text}\n")
        (self.pci / "driver").symlink_to(driver)
        (driver / self.pci.name).symlink_to(self.pci)
        (self.root / "dev/accel/accel0").touch()
        self.chip = Chip(target, self.images)
        sys.modules["pyxrt"] = self.chip.module()
        self.restart()
        return self.chip

    def install_toolchain(self, **versions):
        self.remove_toolchain()
        self.tools = FakeToolchain(self.root / f"site {os.urandom(4).hex()}", **versions)
        self.patch.setattr(sys, "path", [*sys.path, str(self.tools.site)])
        self.patch.setenv("PATH", str(self.tools.xclbinutil.parent), prepend=os.pathsep)
        return self.tools

    def remove_toolchain(self):
        if self.tools:
            self.tools.site.rename(self.tools.site.with_suffix(".removed"))
        self.tools = None
        self.restart()
