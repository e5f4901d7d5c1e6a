"""Checks that are made once on a device, since Peano has miscompiled kernels like ours."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from iron.backends import cache
from iron.backends.npu import DispatchError
from iron.errors import CacheError, DeviceError

_KIND = "npu-verdict"
_TRIALS = 3  # This goes up when the checks get stricter, so that no earlier pass counts.
_PASSED = "passed"
_FAILED = "failed.txt"


def find_fault(name: str, key: tuple[object, ...], trial: Callable[[], None]) -> str | None:
    """Say what the trial found wrong, now or earlier. `key` names the binary, the trial and the device.

    A trial that did not get as far as comparing results raises its error. Neither that nor a wrong result
    that does not repeat leaves a verdict.
    """
    if folder := cache.lookup(_KIND, (*key, _TRIALS)):
        return None if (folder / _PASSED).exists() else (folder / _FAILED).read_text("utf-8")
    fault = _run(trial)
    if fault is not None and _run(trial) is None:
        return None
    _record(name, key, fault)
    return fault


def has_passed(key: tuple[object, ...]) -> bool:
    folder = cache.lookup(_KIND, (*key, _TRIALS))
    return folder is not None and (folder / _PASSED).exists()


def record_pass(name: str, key: tuple[object, ...]) -> None:
    _record(name, key, None)


def _run(trial: Callable[[], None]) -> str | None:
    try:
        trial()
    except DispatchError:
        raise
    except DeviceError as error:
        return str(error)
    return None


def _record(name: str, key: tuple[object, ...], fault: str | None) -> None:
    def write(folder: Path) -> None:
        (folder / (_PASSED if fault is None else _FAILED)).write_text(fault or "", "utf-8")

    with suppress(CacheError):  # A read-only cache only costs a trial in each process.
        cache.get_or_build(_KIND, (*key, _TRIALS), write, f"{name} {'passed' if fault is None else 'FAILED'}")
