"""The `cpu` back end: the design's kernels, on SIMD and threads, straight on the user's arrays."""

import ctypes
import os
import time
from array import array
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from numbers import Integral
from typing import Any

import numpy as np

from iron import dataflow
from iron.backends.base import Backend, Executable
from iron.backends.buffers import HostBuffer, Variable, on_host
from iron.backends.host.build import load_executor
from iron.backends.host.plan import Planner, is_native, programs
from iron.backends.host.tables import Status
from iron.backends.schedule import BYTE, Cores, Host, Schedule
from iron.dataflow import Design
from iron.errors import DesignError, IronTypeError, IronValueError
from iron.linux import usable_cpus
from iron.tensors import empty

_KEPT_SCRATCH = 64 << 20  # fresh pages cost more than most steps, so up to this much is used again
_spare: list[np.ndarray] = []
_NO_VALUES = array("q", [0])
_threads = 0  # not chosen yet


def default_threads() -> int:
    setting = os.environ.get("IRON_NUM_THREADS", "").strip()
    if not setting:
        return usable_cpus()
    if not setting.isdecimal() or int(setting) < 1:
        raise IronValueError(f"expected a positive integer in IRON_NUM_THREADS, got {setting!r}")
    return int(setting)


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
    library.iron_cpu_run.argtypes = (ctypes.c_void_p, ctypes.py_object, ctypes.c_int64, ctypes.c_void_p)
    return library.iron_cpu_run


class CpuBackend(Backend):
    """Holds no lock, so a fork leaves none held. Threads that prepare the same design get equal plans."""

    name = "cpu"
    dispatches = False

    def compile(self, design: Design) -> None:
        dataflow.check_step(design)
        _executor()
        programs(design.image)

    def prepare(self, schedule: Schedule) -> Executable:
        return _Prepared(schedule)


class _Prepared:
    """One native call, unless a step is in Python. Its buffers: arguments, fixed stores, scratch, table."""

    def __init__(self, schedule: Schedule) -> None:
        others = schedule.stores()[len(schedule.arguments) :]
        fixed, scratch = [s for s in others if s.buffer], [s for s in others if not s.buffer]
        self._numbers = {store: i for i, store in enumerate((*schedule.arguments, *fixed, *scratch))}
        self._fixed = [store.buffer.data for store in fixed if store.buffer]
        self._variables = [store.buffer for store in fixed if isinstance(store.buffer, Variable)]
        self._scratch = [store.nbytes for store in scratch]
        images = (step.design.image.name for step in schedule.steps if isinstance(step, Cores))
        self._name, self._run = ", ".join(dict.fromkeys(images)), _executor()
        planner = Planner(self._numbers)
        self._parts: list[tuple[int, Any]] = []  # each with the number of its first step
        self._steps = 0
        for native, group in groupby(schedule.steps, is_native):
            steps = list(group)
            self._parts += enumerate([ctypes.byref(planner.plan(steps))] if native else steps, self._steps)
            self._steps += len(steps)
        self._slots = planner.slots

    def timed(self, buffers: Sequence[HostBuffer], values: Sequence[int]) -> Sequence[int]:
        """Runs, and returns the nanoseconds of each step."""
        self(buffers, values, times := array("q", [0]) * self._steps)
        return times

    def __call__(self, buffers: Sequence[HostBuffer], values: Sequence[int], times: Any = None) -> None:
        for variable in self._variables:
            variable.take_back()
        scratch = [*map(_borrow, self._scratch)] if self._scratch else ()
        table = array("q", self._slots.table(values)) if values else _NO_VALUES
        memory: list[Any] = [each if type(each) is np.ndarray else on_host(each) for each in buffers]
        memory += (*self._fixed, *scratch, table)
        for number, part in self._parts:
            if type(part) is Host:
                start = time.perf_counter_ns() if times else 0
                part.function(*(view.over(memory[self._numbers[view.store]], values) for view in part.views))
                if times:
                    times[number] = time.perf_counter_ns() - start
                continue
            address = times.buffer_info()[0] + number * times.itemsize if times else None
            if status := self._run(part, memory, _threads or get_num_threads(), address):
                raise self._error(status)
        if scratch and scratch[0].nbytes <= _KEPT_SCRATCH and not _spare:
            _spare.append(scratch[0])

    def _error(self, status: int) -> Exception:
        if status == Status.OUT_OF_MEMORY:
            return MemoryError(f"no memory for the cores of {self._name}")
        if status == Status.BAD_BUFFERS:
            return IronValueError(f"{self._name}: expected arrays that expose their memory")
        return DesignError(f"a core of {self._name} waits for an object that never comes: run it on sim")


def _borrow(nbytes: int) -> np.ndarray:
    try:
        spare = _spare.pop()
    except IndexError:
        return empty((nbytes,), BYTE)
    return spare if spare.nbytes >= nbytes else empty((nbytes,), BYTE)
