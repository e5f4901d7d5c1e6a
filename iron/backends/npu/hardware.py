"""What Linux says about the NPU. Nothing here opens it."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path("/")  # where sys, dev and proc are

_AMD = "0x1022"
_TARGETS = {"0x1502": "npu1", "0x17f0": "npu2"}


@dataclass(frozen=True)
class Npu:
    folder: Path
    target: str | None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def find_npu() -> Npu | None:
    for folder in sorted(ROOT.glob("sys/bus/pci/devices/*")):
        if _read(folder / "vendor") == _AMD and (device := _read(folder / "device")) in _TARGETS:
            return Npu(folder, _TARGETS[device])
    return None
