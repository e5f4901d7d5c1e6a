"""The `cpu` back end: the design's kernels, on SIMD and threads, straight on the user's arrays."""

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from numbers import Integral
from typing import Any
from weakref import WeakKeyDictionary

from iron import dataflow
from iron.backends.base import Backend, HostBuffer, Resident
from iron.backends.host.arguments import refusal
from iron.backends.host.build import load_executor
from iron.backends.host.cpus import default_threads
from iron.backends.host.plan import Route, make_plan, route
from iron.backends.host.program import CoreProgram, load_programs
from iron.backends.host.tables import Status
from iron.dataflow import Design, Image
from iron.errors import DesignError, IronTypeError, IronValueError

_threads = 0  # not chosen yet


def get_num_threads() -> int:
    """The most threads that one `cpu` call uses, the caller's included."""
    global _threads
    _threads = _threads or default_threads()
    return _threads


def set_num_threads(count: int) -> None:
    global _threads
    if not isinstance(count, Integral) or isinstance(count, bool):
        raise IronTypeError(f"expected an integer number of threads, got {type(count).__name__}")
    if count < 1:
        raise IronValueError(f"expected at least 1 thread, got {count}")
    _threads = int(count)


@cache
def _executor() -> Any:
    library = load_executor("cpu")
    os.register_at_fork(after_in_child=library.iron_forget_threads)
    library.iron_cpu_run.argtypes = (ctypes.c_void_p, ctypes.py_object, ctypes.c_int64)
    return library.iron_cpu_run


class CpuBackend(Backend):
    """Holds no lock, so a fork leaves none held. Threads that prepare the same design get equal plans."""

    name = "cpu"

    def __init__(self) -> None:
        self._cores: WeakKeyDictionary[Image, list[tuple[CoreProgram, list[Route]]]] = WeakKeyDictionary()
        self._plans: WeakKeyDictionary[Design, Any] = WeakKeyDictionary()

    def compile(self, design: Design) -> None:
        if design not in self._plans:
            self._prepare(design)

    def run(self, design: Design, buffers: Sequence[HostBuffer]) -> None:
        plan = self._plans.get(design) or self._prepare(design)
        arrays = [buffer.data if isinstance(buffer, Resident) else buffer for buffer in buffers]
        status = _executor()(plan, arrays, _threads or get_num_threads())
        if not status:
            return
        if status == Status.BAD_BUFFERS:
            raise refusal(design, arrays)
        if status == Status.OUT_OF_MEMORY:
            raise MemoryError(f"no memory for the cores of {design.image.name}")
        raise DesignError(
            f"a core of {design.image.name} waits for an object that never comes: run it on sim"
        )

    def _prepare(self, design: Design) -> Any:
        dataflow.check(design)
        _executor()
        image = design.image
        if image not in self._cores:
            self._cores[image] = [
                (program, [route(image, fifo) for fifo in program.ports])
                for program in load_programs(image, self.name)
            ]
        plan = self._plans[design] = ctypes.byref(make_plan(design, self._cores[image]))
        return plan
