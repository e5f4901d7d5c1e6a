"""What Linux says about the NPU. Nothing here opens it."""

import os
import re
import resource
from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")  # where sys, dev, opt and usr are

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

MEMLOCK_FIX = (
    "add the line '* - memlock unlimited' to /etc/security/limits.d/99-amdxdna.conf, then log in again"
)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


@dataclass(frozen=True)
class Npu:
    """A device on the PCI bus, whether or not it has a driver."""

    folder: Path
    device_id: str

    @property
    def target(self) -> str | None:
        return _TARGETS[self.device_id]

    @property
    def driver(self) -> str | None:
        link = self.folder / "driver"
        return link.resolve().name if link.exists() else None

    @property
    def node(self) -> Path | None:
        return next((ROOT / "dev/accel" / found.name for found in self.folder.glob("accel/accel*")), None)

    @property
    def firmware(self) -> str:
        return _read(self.folder / "fw_version")


def find_npu() -> Npu | None:
    for folder in sorted(ROOT.glob("sys/bus/pci/devices/*")):
        if _read(folder / "vendor") == _AMD and (device_id := _read(folder / "device")) in _TARGETS:
            return Npu(folder, device_id)
    return None


def target_named(name: str) -> str | None:
    """The target of the device that XRT calls `name`."""
    return next((target for target, pattern in _NAMES.items() if pattern.fullmatch(name.strip())), None)


def driver_version() -> str:
    """The driver that comes with Linux has no version but the kernel's."""
    module = ROOT / "sys/module/amdxdna"
    own = _read(module / "version") or _read(module / "srcversion")
    return f"{own} on Linux {os.uname().release}" if own else f"of Linux {os.uname().release}"


def memlock_limit() -> int | None:
    """In bytes, or None for no limit. XRT locks every buffer into memory."""
    soft = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if soft == resource.RLIM_INFINITY else soft


@dataclass(frozen=True)
class Obstacle:
    """Something that keeps us from the NPU."""

    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}. To fix it, {self.fix}"


def driver_obstacle(npu: Npu) -> Obstacle | None:
    if npu.driver == "amdxdna":
        return None
    if npu.driver:
        return Obstacle(f"the NPU is bound to {npu.driver}, not amdxdna", f"unbind it from {npu.driver}")
    return Obstacle(
        "the amdxdna driver has not taken the NPU",
        "install amdxdna-dkms from ppa:amd-team/xrt and reboot; if it is installed, "
        "`sudo dmesg | grep -i xdna` says why it did not load (Secure Boot, firmware)",
    )


def permission_obstacle(npu: Npu) -> Obstacle | None:
    node = npu.node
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
