"""How many threads this process should use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from iron.errors import IronValueError


def _quotas(cgroups: Path, membership: Path) -> Iterator[int]:
    """The CPU limits of our control group and its ancestors, in version 2's files or version 1's."""
    try:
        groups = {Path(line.split(":", 2)[-1].lstrip("/")) for line in membership.read_text().splitlines()}
    except OSError:
        groups = {Path()}
    for group in {ancestor for own in groups for ancestor in (own, *own.parents)}:
        version_1 = [cgroups / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([cgroups / group / "cpu.max"], version_1):
            try:
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
            except (OSError, ValueError):  # no such file, or "max"
                continue
            if quota > 0:
                yield math.ceil(quota / period)


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    return min([len(os.sched_getaffinity(0)), *_quotas(cgroups, membership)])


def default_threads() -> int:
    setting = os.environ.get("IRON_NUM_THREADS", "").strip()
    if not setting:
        return usable_cpus()
    if not setting.isdecimal() or int(setting) < 1:
        raise IronValueError(f"expected a positive integer in IRON_NUM_THREADS, got {setting!r}")
    return int(setting)
