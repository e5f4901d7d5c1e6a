"""Finds the NPU, its driver and XRT, and says what is in the way. Nothing here opens the device."""

import importlib
import importlib.util
import os
import re
import shutil
import sys
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from iron import linux

DRIVER_HEAP = 64 << 20  # So many bytes are locked as soon as the device is opened.

_AMD = "0x1022"
# The PCI ids of amdxdna. Those without a target are of a later architecture.
_TARGETS: dict[str, str | None] = {
    "0x1502": "npu1",
    "0x17f0": "npu2",
    **dict.fromkeys(("0x17f1", "0x17f2", "0x17f3", "0x1b0a", "0x1b0b", "0x1b0c")),
}
# Whole names, since "RyzenAI-npu10" is no npu1.
_NAMES = {
    "npu1": re.compile(r"RyzenAI-npu1|NPU Phoenix"),
    "npu2": re.compile(r"RyzenAI-npu[456]|NPU (Strix|Strix Halo|Krackan|Gorgon Point)( ?\d)?"),
}


@dataclass(frozen=True)
class InstalledNpu:
    pci: linux.PciDevice
    device_id: str

    @property
    def target(self) -> str | None:
        return _TARGETS[self.device_id]

    @property
    def firmware(self) -> str:
        return self.pci.attribute("fw_version")


def find_npu() -> InstalledNpu | None:
    for pci in linux.pci_devices():
        if pci.attribute("vendor") == _AMD and (device_id := pci.attribute("device")) in _TARGETS:
            return InstalledNpu(pci, device_id)
    return None


def target_named(name: str) -> str | None:
    """Return the target of the device that XRT calls `name`."""
    return next((target for target, pattern in _NAMES.items() if pattern.fullmatch(name.strip())), None)


def driver_version() -> str:
    return linux.module_version("amdxdna")


def xrt_version() -> str:
    """Read XRT's version from the name of its library: the one that is loaded, or else the newest."""
    pattern = "libxrt_coreutil.so.*.*"
    installed = [
        *(f for p in _prefixes() for f in p.glob(f"lib*/{pattern}")),
        *linux.system_libraries(pattern),
    ]
    libraries = [path for path in linux.loaded_libraries() if path.match(pattern)] or installed
    versions = (path.name.partition(".so.")[2] for path in libraries)
    return max(versions, key=release, default="unknown")


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def fingerprint() -> tuple[str, ...]:
    """Name all beside the toolchain that decides whether an image runs rightly here."""
    npu = find_npu()
    device = (npu.device_id, npu.pci.attribute("revision"), npu.firmware) if npu else ()
    return *device, driver_version(), xrt_version()


@dataclass(frozen=True)
class Obstacle:
    """Something that keeps us from the NPU."""

    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}. To fix it, {self.fix}"


def driver_obstacle(npu: InstalledNpu) -> Obstacle | None:
    if npu.pci.driver == "amdxdna":
        return None
    if npu.pci.driver:
        return Obstacle(
            f"the NPU is bound to {npu.pci.driver}, not amdxdna", f"unbind it from {npu.pci.driver}"
        )
    return Obstacle(
        "the amdxdna driver has not taken the NPU",
        "boot Linux 6.17 or later, and on Ubuntu 24.04 install amdxdna-dkms from ppa:amd-team/xrt; if so, "
        "`sudo dmesg | grep -i xdna` says why it did not load (Secure Boot, firmware)",
    )


def permission_obstacle(npu: InstalledNpu) -> Obstacle | None:
    node = npu.pci.accel_node
    if node is None or not node.exists():
        return Obstacle(
            f"the NPU has no device node {node or 'in /dev/accel'}",
            "start a container with `--device /dev/accel/accel0`; elsewhere, reload the amdxdna module",
        )
    if not os.access(node, os.R_OK | os.W_OK):
        return Obstacle(
            f"this user may not read and write {node}",
            "run `sudo usermod -aG render $USER`, then log in again",
        )
    return None


def install_xrt(packages: str = "libxrt2 libxrt-npu2 libxrt-utils libxrt-utils-npu python3-xrt") -> str:
    """Say how to get XRT's packages on this distribution."""
    system = linux.os_release()
    if system.get("ID") != "debian":
        return f"install {packages} from ppa:amd-team/xrt"
    if system.get("VERSION_ID") == "13":  # Its own python3-xrt is an X-ray tracer.
        return f"enable trixie-backports, and run `sudo apt install -t trixie-backports {packages}`"
    return f"install {packages}, which Debian has from trixie-backports on"


def _prefixes() -> list[Path]:
    chosen = os.environ.get("XILINX_XRT")
    return [*([Path(chosen)] if chosen else []), linux.xrt_prefix()]


def find_program(name: str) -> Path | None:
    """Find one of XRT's programs, on PATH or in XRT's own folder."""
    folders = [os.environ.get("PATH", os.defpath), *(str(prefix / "bin") for prefix in _prefixes())]
    found = shutil.which(name, path=os.pathsep.join(folders))
    return Path(found).absolute() if found else None


def _binding_folders() -> list[Path]:
    return [*(prefix / "python" for prefix in _prefixes()), *linux.system_python_folders()]


def _load(spec: ModuleSpec) -> ModuleType:
    # Only this module: the system's folder on sys.path would bring the system's NumPy along.
    module = importlib.util.module_from_spec(spec)
    assert spec.loader is not None
    spec.loader.exec_module(module)
    return sys.modules.setdefault("pyxrt", module)


def import_pyxrt() -> ModuleType | Obstacle:
    folders = _binding_folders()
    try:
        if "pyxrt" in sys.modules or importlib.util.find_spec("pyxrt"):
            return importlib.import_module("pyxrt")
        if (spec := PathFinder.find_spec("pyxrt", [str(folder) for folder in folders])) and spec.loader:
            return _load(spec)
    except (ImportError, OSError) as error:
        return Obstacle(
            f"pyxrt cannot be loaded ({error})",
            "run `source /opt/xilinx/xrt/setup.sh` if XRT is in that folder, or else reinstall XRT",
        )
    if foreign := next((path for folder in folders for path in sorted(folder.glob("pyxrt.*.so"))), None):
        return Obstacle(
            f"{foreign} was built for another Python than this {sys.version_info[0]}.{sys.version_info[1]}",
            "make the virtual environment with the Python in that file's name, usually /usr/bin/python3",
        )
    return Obstacle(
        "pyxrt, the Python binding of XRT, is not installed",
        f"{install_xrt()} (pyxrt is in python3-xrt); if it is in an unusual folder, add that to PYTHONPATH",
    )
