"""The `cpu` back end: the design's kernels, on SIMD and threads, straight on the user's arrays.

It works out once where in the buffers each core finds its objects, so that few are copied.
"""

import ctypes
import os
import time
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby
from numbers import Integral
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from iron import dataflow
from iron.backends import base
from iron.backends.base import Backend, Dispatch, Dispatches, HostStep, Run, all_stores
from iron.backends.buffers import BYTE, HostBuffer, Store, Variable, View, on_host
from iron.backends.host import tables
from iron.backends.host.build import load_executor
from iron.backends.host.program import CoreProgram, load_programs
from iron.backends.host.tables import Status, WorkCode, span
from iron.dataflow import Design, Image, Transfer
from iron.dataflow.expression import Int, Slots, same
from iron.dataflow.query import Route, is_fixed, routes, transfers, written_arguments
from iron.errors import DesignError, IronTypeError, IronValueError
from iron.linux import usable_cpus
from iron.tensors import empty

_KEPT_SCRATCH = 64 << 20  # Fresh pages cost more than most steps, so up to this much is used again.
_spare: list[np.ndarray] = []
_NO_VALUES = array("q", [0])
_threads = 0  # Zero means that it is not chosen yet.
_programs: WeakKeyDictionary[Image, list[tuple[CoreProgram, list[Route]]]] = WeakKeyDictionary()
_fixed_cores: WeakKeyDictionary[Design, Any] = WeakKeyDictionary()  # These designs have no parameters.


def default_threads() -> int:
    setting = os.environ.get("IRON_NUM_THREADS", "").strip()
    if not setting:
        return usable_cpus()
    if not setting.isdecimal() or int(setting) < 1:
        raise IronValueError(f"expected a positive integer in IRON_NUM_THREADS, got {setting!r}")
    return int(setting)


def get_num_threads() -> int:
    """Return the most threads that one `cpu` call uses, the caller's included."""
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
    """It holds no lock, so a fork leaves none held. Threads that prepare one design get equal results."""

    name = "cpu"
    shares_images = False

    def compile(self, design: Design) -> None:
        dataflow.check_step(design)
        _executor()
        _core_programs(design.image)

    def prepare(self, arguments: Sequence[Store], dispatches: Dispatches) -> Run:
        return _CpuRun(arguments, dispatches)


class _CpuRun:
    """Runs all steps in one native call, unless one is in Python.

    The executor's buffers are the arguments, the stores with buffers of their own, scratch, and the table of
    values that depend on the parameters.
    """

    def __init__(self, arguments: Sequence[Store], dispatches: Dispatches) -> None:
        others = all_stores(arguments, dispatches)[len(arguments) :]
        fixed = [store for store in others if store.buffer]
        scratch = [store for store in others if not store.buffer]
        self._numbers = {store: i for i, store in enumerate((*arguments, *fixed, *scratch))}
        self._fixed = [store.buffer.data for store in fixed if store.buffer]
        self._variables = [store.buffer for store in fixed if isinstance(store.buffer, Variable)]
        self._scratch = [store.nbytes for store in scratch]
        images = [each.design.image.name for each in dispatches if isinstance(each, Dispatch)]
        self._name = ", ".join(dict.fromkeys(images))
        self._run = _executor()
        writer = _TableWriter(self._numbers)
        self._parts: dict[int, Any] = {}  # Native runs of steps and steps in Python, by their first step.
        self._steps = 0
        for is_native, group in groupby(dispatches, _is_native):
            steps = list(group)
            if is_native:
                self._parts[self._steps] = ctypes.byref(writer.table(steps))
            else:
                self._parts.update(enumerate(steps, self._steps))
            self._steps += len(steps)
        self._slots = writer.slots

    def timed(self, buffers: Sequence[HostBuffer], values: Sequence[int]) -> Sequence[int]:
        """Run, and return the nanoseconds of each step."""
        times = array("q", [0]) * self._steps
        self(buffers, values, times)
        return times

    def __call__(self, buffers: Sequence[HostBuffer], values: Sequence[int], times: Any = None) -> None:
        for variable in self._variables:
            variable.take_back()
        scratch = [*map(_borrow, self._scratch)] if self._scratch else ()
        table = array("q", self._slots.table(values)) if values else _NO_VALUES
        memory: list[Any] = [each if type(each) is np.ndarray else on_host(each) for each in buffers]
        memory += (*self._fixed, *scratch, table)
        for number, part in self._parts.items():
            if type(part) is HostStep:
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


def _is_native(step: Dispatch | HostStep) -> bool:
    return isinstance(step, Dispatch) or step.function in (base.copy, base.take)


def _core_programs(image: Image) -> list[tuple[CoreProgram, list[Route]]]:
    """Return each core's program, with the route from the shim to each of its ports."""
    if image not in _programs:
        by_fifo = routes(image)
        programs = load_programs(image, "cpu")
        _programs[image] = [(program, [by_fifo[fifo.name] for fifo in program.ports]) for program in programs]
    return _programs[image]


class _CopyAxis(NamedTuple):
    size: Int
    to_stride: int
    source_stride: int


class _TableWriter:
    """Writes steps as the executor's structs. `numbers` gives each store's place among its buffers."""

    def __init__(self, numbers: Mapping[Store, int]) -> None:
        self.slots = Slots()
        self._numbers = numbers
        self._cores: dict[Design, Any] = {}

    def table(self, steps: Dispatches) -> tables.PlanStruct:
        written = {view.store for step in steps for view in step.outputs}
        arguments = [(store in written,) for store in self._numbers]
        arguments.append((False,))  # The last buffer is the table of `slots`.
        work = [self._on_cores(s) if isinstance(s, Dispatch) else self._on_host(s) for s in steps]
        return tables.PlanStruct(span(tables.ArgumentStruct, arguments), span(tables.WorkStruct, work))

    def _on_cores(self, step: Dispatch) -> tables.WorkStruct:
        design, views = step
        if len(views) > tables.MAX_PLACES:
            raise DesignError(f"a step has {len(views)} arguments; cpu takes {tables.MAX_PLACES}")
        if design not in self._cores:
            self._cores[design] = _fixed_cores[design] if design in _fixed_cores else self._core_plans(design)
            if all(map(is_fixed, design.sequence.steps)):
                _fixed_cores[design] = self._cores[design]
        return tables.WorkStruct(WorkCode.CORES, self._places(views), self._cores[design])

    def _on_host(self, step: HostStep) -> tables.WorkStruct:
        (to,) = step.outputs
        is_take = step.function is base.take
        axes = [_CopyAxis(*each) for each in zip(to.shape, to.strides, step.inputs[0].strides, strict=True)]
        if is_take:
            axes.pop()  # The indices run along the last axis.
        axes = [axis for axis in axes if not same(axis.size, 1)]
        run: Int = to.itemsize
        while not is_take and axes and same(axes[-1].to_stride, run) and same(axes[-1].source_stride, run):
            run = run * axes.pop().size
        return tables.WorkStruct(
            WorkCode.TAKE if is_take else WorkCode.COPY,
            self._places((to, *step.inputs)),
            axes=span(tables.AxisStruct, [(self.slots.add(size), *strides) for size, *strides in axes]),
            nbytes=self.slots.add(run),
        )

    def _places(self, views: Sequence[View]) -> Any:
        value = self.slots.add
        places = [(self._numbers[view.store], value(view.offset), value(view.span)) for view in views]
        return span(tables.PlaceStruct, places)

    def _core_plans(self, design: Design) -> Any:
        """Cores run in any order, each from start to end, so none may read what another writes."""
        written = written_arguments(design)
        by_fifo: dict[str, list[Any]] = defaultdict(list)
        for transfer in transfers(design.sequence):
            if not transfer.is_output and transfer.argument in written:
                raise DesignError(
                    f"cpu cannot both read and write host buffer {transfer.argument} in one step"
                )
            by_fifo[transfer.fifo.name].append(self._transfer(transfer))
        queues = {name: span(tables.TransferStruct, queue) for name, queue in by_fifo.items()}
        idle = span(tables.TransferStruct, [])
        plans = []
        for program, port_routes in _core_programs(design.image):
            if not any(route.shim.name in queues for route in port_routes):
                continue
            ports = []
            for fifo, route in zip(program.ports, port_routes, strict=True):
                period = route.shim.nbytes // route.batch
                is_shared = fifo != route.shim
                ports.append((queues.get(route.shim.name, idle), route.offset, period, is_shared))
            ports_span = span(tables.PortPlanStruct, ports)
            plans.append(tables.CorePlanStruct(program.table, ports_span, program.tile.column))
        return span(tables.CorePlanStruct, plans)

    def _transfer(self, transfer: Transfer) -> tuple[Any, ...]:
        value = self.slots.add
        dims = [(count, stride) for count, stride in transfer.dims if not same(count, 1)]
        dims += [(1, 0)] * (2 - len(dims))
        dims.append((transfer.repeat, transfer.stride))
        counts = tuple(value(count) for count, _ in dims)
        strides = tuple(stride for _, stride in dims)
        return transfer.argument, value(transfer.offset), value(transfer.length), counts, strides
