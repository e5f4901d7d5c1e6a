"""All that is particular to Linux: sysfs, /proc, control groups, resource limits and process groups."""

import ctypes
import math
import mmap
import os
import platform
import resource
import signal
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

ROOT = Path("/")  # Tests point this at a folder with a sys, dev, opt and usr of its own.
_CAP_IPC_LOCK = 14

MEMLOCK_FIX = (
    "add the line '* - memlock unlimited' to /etc/security/limits.d/99-amdxdna.conf, then log in again"
)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


@cache
def cpu_info() -> dict[str, str]:
    """Return the fields of the first processor in /proc/cpuinfo, such as "model name" and "flags"."""
    first = takewhile(str.strip, _read(Path("/proc/cpuinfo")).splitlines())
    fields = (line.partition(":") for line in first)
    return {name.strip(): value.strip() for name, _, value in fields}


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Count the processors that our affinity and our control groups let us keep busy."""
    return min([len(os.sched_getaffinity(0)), *_cpu_quotas(cgroups, membership)])


def _cpu_quotas(cgroups: Path, membership: Path) -> Iterator[int]:
    """Yield the limits of our control group and its ancestors, from version 2's files or version 1's."""
    own = [Path(line.split(":", 2)[-1].lstrip("/")) for line in _read(membership).splitlines()]
    groups = {Path(), *own, *(ancestor for group in own for ancestor in group.parents)}
    for group in groups:
        version_1 = [cgroups / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([cgroups / group / "cpu.max"], version_1):
            try:
                quota, period = map(int, " ".join(map(_read, files)).split())
            except ValueError:  # There is no such file, or it says "max".
                continue
            if quota > 0:
                yield math.ceil(quota / period)


def process_bytes(field: str) -> int:
    """Read a size from /proc/self/status: "VmRSS" is resident now, "VmHWM" was at the peak, and so on."""
    fields = dict(line.split(":", 1) for line in _read(Path("/proc/self/status")).splitlines())
    return 1024 * int(fields[field].removesuffix("kB"))


def keep_freed_memory() -> bool:
    """Have malloc keep what is freed, for the rest of the process. Return whether the C library can."""
    trim_threshold, most_mappings = -1, -4  # These are glibc's M_TRIM_THRESHOLD and M_MMAP_MAX.
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    return bool(mallopt and mallopt(most_mappings, 0) and mallopt(trim_threshold, 2**31 - 1))


def kill_process_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def memlock_limit() -> int | None:
    """Return how many bytes this process may lock into memory, or None if there is no limit."""
    soft, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    fields = dict(line.split(":", 1) for line in _read(ROOT / "proc/self/status").splitlines())
    is_exempt = int(fields.get("CapEff", "0"), 16) >> _CAP_IPC_LOCK & 1  # Root is.
    return None if soft == resource.RLIM_INFINITY or is_exempt else soft


def os_release() -> dict[str, str]:
    """Return the fields of /etc/os-release, such as "ID" and "VERSION_ID"."""
    fields = (line.partition("=") for line in _read(ROOT / "etc/os-release").splitlines())
    return {name: value.strip('"') for name, _, value in fields}


@dataclass(frozen=True)
class PciDevice:
    """A device on the PCI bus, whether or not it has a driver."""

    folder: Path

    def attribute(self, name: str) -> str:
        return _read(self.folder / name)

    @property
    def driver(self) -> str | None:
        link = self.folder / "driver"
        return link.resolve().name if link.exists() else None

    @property
    def accel_node(self) -> Path | None:
        return next((ROOT / "dev/accel" / found.name for found in self.folder.glob("accel/accel*")), None)


def pci_devices() -> list[PciDevice]:
    return [PciDevice(folder) for folder in sorted(ROOT.glob("sys/bus/pci/devices/*"))]


def module_version(name: str) -> str:
    """Describe a kernel module's version. One that comes with Linux has none but the kernel's."""
    module = ROOT / "sys/module" / name
    own = _read(module / "version") or _read(module / "srcversion")
    return f"{own} on Linux {platform.release()}" if own else f"of Linux {platform.release()}"


def xrt_prefix() -> Path:
    """Return the folder into which XRT's own installer puts it."""
    return ROOT / "opt/xilinx/xrt"


def system_libraries(pattern: str) -> list[Path]:
    return sorted([*ROOT.glob(f"usr/lib*/{pattern}"), *ROOT.glob(f"usr/lib/*/{pattern}")])


def loaded_libraries() -> set[Path]:
    lines = _read(Path("/proc/self/maps")).splitlines()
    return {Path(line.split(maxsplit=5)[-1]) for line in lines if ".so" in line}


def system_python_folders() -> list[Path]:
    """List where the distribution installs Python packages, which a virtual environment does not see."""
    return [*system_libraries("python3*/dist-packages"), *system_libraries("python3.*/site-packages")]


def zeroed_pages(nbytes: int) -> mmap.mmap:
    """Map zeros that take memory only as they are written, a small page at a time."""
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # A kernel without huge pages refuses the advice.
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return pages


def map_file(descriptor: int, start: int) -> memoryview:
    """Map a file from `start` to its end, for reading. Its pages come at once, which spares faults."""
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    return memoryview(mmap.mmap(descriptor, 0, flags, mmap.PROT_READ, offset=start))
