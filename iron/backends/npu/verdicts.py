"""Trying an image before it is trusted, since Peano has miscompiled kernels like ours."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from iron.backends import cache
from iron.backends.npu import DispatchError
from iron.backends.npu.contexts import Binary
from iron.errors import CacheError, DeviceError

_KIND = "npu-verdict"
_TRIALS = 2  # goes up when the trials get stricter, so that no earlier pass counts
_PASSED = "passed"
_FAILED = "failed.txt"
_ADVICE = (
    "Two settings are known to avoid miscompiles, and each builds a new image with a trial of its own: try "
    "IRON_PEANO_FLAGS='-mllvm -aie-disable-fold-imm' first, and then IRON_PEANO_FLAGS=-O1."
)


def find_fault(name: str, xclbin: Binary, device: tuple[str, ...], trial: Callable[[], None]) -> str | None:
    """What the trial of this xclbin on this device, driver and firmware found wrong, now or earlier.

    A trial that did not get as far as comparing results raises its error, and leaves no verdict.
    """
    key = (xclbin.digest, device, _TRIALS)
    if folder := cache.lookup(_KIND, key):
        return None if (folder / _PASSED).exists() else (folder / _FAILED).read_text("utf-8")
    fault = None
    try:
        trial()
    except DispatchError:
        raise
    except DeviceError as error:
        fault = f"{error}\n{_ADVICE}"

    def record(folder: Path) -> None:
        (folder / (_PASSED if fault is None else _FAILED)).write_text(fault or "", "utf-8")

    with suppress(CacheError):  # a read-only cache only costs a trial in each process
        cache.get_or_build(
            _KIND, key, record, f"{name} {'passed' if fault is None else 'FAILED'} on {device[0]}"
        )
    return fault
