"""The back ends, and how one is chosen. Each is imported when it is first asked for."""

import functools
import os
import threading
import warnings
from typing import TYPE_CHECKING, cast

from iron.backends.base import Backend
from iron.backends.buffers import HostBuffer, Resident
from iron.dataflow import TARGETS
from iron.errors import DeviceError, IronValueError, IronWarning

if TYPE_CHECKING:
    from iron.backends.npu.backend import NpuBackend

__all__ = [
    "BACKENDS",
    "Backend",
    "HostBuffer",
    "Resident",
    "backend_name",
    "check_target",
    "default_target",
    "get_backend",
    "get_builder",
    "npu_backend",
]

BACKENDS = ("auto", "npu", "cpu", "sim")

_instances: dict[str, Backend] = {}
_warned = threading.Lock()  # It is taken once, and never released.


def backend_name(name: str | None = None) -> str:
    """Return one of BACKENDS. None stands for IRON_BACKEND, else "auto". No device is touched."""
    origin = "backend"
    if name is None:
        origin, name = "IRON_BACKEND", os.environ.get("IRON_BACKEND") or "auto"
    if not isinstance(name, str) or name not in BACKENDS:
        raise IronValueError(f"expected {origin} to be one of {', '.join(BACKENDS)}, got {name!r}")
    return name


@functools.cache
def default_target() -> str:
    """Name the NPU on the PCI bus, or else npu2."""
    from iron.backends.npu.hardware import find_npu

    npu = find_npu()
    return npu.target if npu and npu.target else "npu2"


def get_backend(name: str | None = None, target: str | None = None) -> Backend:
    """Return a back end that can run designs for `target`.

    "npu" never falls back: it raises DeviceError. "auto" takes the NPU if it opens, else cpu.
    """
    name = backend_name(name)
    check_target(target)
    if name == "auto":
        return _instance(_choose(target or default_target()))
    if name == "npu":
        _require_npu(target)
    return _instance(name)


def get_builder(name: str | None = None, target: str | None = None) -> Backend:
    """Return a back end only for `compile`, so that "npu" needs no device."""
    check_target(target)
    return _instance("npu") if backend_name(name) == "npu" else get_backend(name, target)


def npu_backend() -> "NpuBackend":
    return cast("NpuBackend", _instance("npu"))


def check_target(target: str | None) -> None:
    if target is not None and (not isinstance(target, str) or target not in TARGETS):
        raise IronValueError(f"expected target to be one of {', '.join(TARGETS)}, got {target!r}")


def _instance(name: str) -> Backend:
    if name not in _instances:
        made: Backend
        if name == "npu":
            from iron.backends.npu.backend import NpuBackend

            made = NpuBackend()
        else:
            from iron.backends.host import CpuBackend, SimBackend

            made = CpuBackend() if name == "cpu" else SimBackend()
        _instances.setdefault(name, made)  # Of two threads that race, the first wins.
    return _instances[name]


def _require_npu(target: str | None) -> None:
    from iron.backends.npu.runtime import require_device

    require_device(target)


@functools.cache
def _choose(target: str) -> str:
    from iron.backends.npu.hardware import find_npu

    if find_npu() is None:
        return "cpu"
    from iron.backends.npu.backend import require_binaries

    try:
        _require_npu(target)
        require_binaries()
    except DeviceError as error:
        if _warned.acquire(blocking=False):
            warnings.warn(f"running on cpu, since {error}", IronWarning, stacklevel=3)
        return "cpu"
    return "npu"


# A forked child cannot use the device that its parent opened.
os.register_at_fork(after_in_child=_choose.cache_clear)
