"""The `sim` back end: the design's fifos, queues and kernels, with every check on."""

import ctypes
from collections.abc import Sequence
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from iron import dataflow
from iron.backends.base import Backend, Executable
from iron.backends.buffers import HostBuffer, check_buffers, on_host
from iron.backends.host import tables
from iron.backends.host.build import load_executor
from iron.backends.host.counts import CoreCounts, KernelCounts, RunCounts, open_profiles
from iron.backends.host.network import Network
from iron.backends.host.tables import Status
from iron.backends.layout import flatten
from iron.backends.schedule import Cores, Schedule, Store
from iron.dataflow import Design, Image
from iron.errors import IronValueError, SimulationError
from iron.tensors import as_bytes

_MESSAGE_BYTES = 1 << 14


@cache
def _executor() -> Any:
    run = load_executor("sim").iron_sim_run
    run.argtypes = (ctypes.POINTER(tables.SimSequence), ctypes.py_object, ctypes.POINTER(tables.Report))
    return run


def _counts(design: Design, network: Network, report: tables.Report) -> RunCounts:
    tallies = iter(report.tallies[: network.tally_count])
    cores = {}
    for program, ends in zip(network.programs, network.core_ends, strict=True):
        kernels = {
            name: KernelCounts(tally.calls, dict(zip(tables.SLOTS, tally.slots, strict=True)), tally.cycles)
            for name, tally in zip(program.kernels, tallies, strict=False)
        }
        bytes_in: dict[str, int] = {}
        bytes_out: dict[str, int] = {}
        for fifo, end in zip(program.ports, ends, strict=True):
            moved = bytes_out if fifo.producer == program.tile else bytes_in
            moved[fifo.name] = report.objects[end] * fifo.nbytes
        cores[program.tile] = CoreCounts(kernels, bytes_in, bytes_out)
    return RunCounts(design, report.dram_read, report.dram_written, cores)


class SimBackend(Backend):
    name = "sim"

    def __init__(self) -> None:
        super().__init__()
        self._networks: WeakKeyDictionary[Image, Network] = WeakKeyDictionary()
        self._prepared: WeakKeyDictionary[Design, tuple[Network, tables.SimSequence]] = WeakKeyDictionary()

    def compile(self, design: Design) -> None:
        dataflow.check_step(design)
        self._network(design.image)

    def run(self, design: Design, buffers: Sequence[HostBuffer]) -> None:
        dataflow.check(design)
        check_buffers(design, buffers)
        self.simulate(design, buffers)

    def simulate(self, design: Design, buffers: Sequence[HostBuffer]) -> None:
        """Without the static checks, of which this is a second opinion."""
        network, sequence = self._prepared.get(design) or self._prepare(design)
        arrays = [*map(on_host, buffers)]
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        tallies, objects = (tables.Tally * network.tally_count)(), (ctypes.c_int64 * len(network.ends))()
        report = tables.Report(tallies, objects, message, _MESSAGE_BYTES)
        status = _executor()(sequence, arrays, report)
        if status == Status.BAD_BUFFERS:
            raise IronValueError(f"{design.image.name}: expected arrays that expose their memory")
        if status == Status.OUT_OF_MEMORY:
            raise MemoryError(f"no memory for the tiles of {design.image.name}")
        if status != Status.DONE:
            raise SimulationError(f"{design.image.name}: {message.value.decode(errors='replace')}")
        if profiles := open_profiles.get():
            counts = _counts(design, network, report)
            for runs in profiles:
                runs.append(counts)

    def prepare(self, schedule: Schedule) -> Executable:
        return partial(self._run_schedule, schedule)

    def _network(self, image: Image) -> Network:
        _executor()
        return self._networks.get(image) or self._networks.setdefault(image, Network(image))

    def _prepare(self, design: Design) -> tuple[Network, tables.SimSequence]:
        network = self._network(design.image)
        return self._prepared.setdefault(design, (network, network.sequence(design)))

    def _run_schedule(self, schedule: Schedule, buffers: Sequence[HostBuffer], values: Sequence[int]) -> None:
        given = dict(zip(schedule.arguments, buffers, strict=True))
        memory = {
            store: _junk(store.nbytes)
            if (buffer := given.get(store, store.buffer)) is None
            else on_host(buffer)
            for store in schedule.stores()
        }
        for step in schedule.steps:
            if isinstance(step, Cores):
                self._dispatch(step, memory, values)
            else:
                step.function(*(view.over(memory[view.store], values) for view in step.views))

    def _dispatch(self, step: Cores, memory: dict[Store, np.ndarray], values: Sequence[int]) -> None:
        """The sequence that the NPU would get, on buffers laid out as there. A fault changes no store."""
        design, packing = flatten(step, values)
        buffers = [_junk(nbytes) for nbytes in packing.sizes]
        parts = {s: buffers[i][at : at + memory[s].nbytes] for s, (i, at) in packing.places.items()}
        for store, part in parts.items():
            part[:] = as_bytes(memory[store])
        before = {view.store: parts[view.store].copy() for view in step.outputs}
        self.run(design, buffers)
        for store, old in before.items():  # only what changed, since another thread may write the rest
            np.copyto(as_bytes(memory[store]), parts[store], where=parts[store] != old)


def _junk(nbytes: int) -> np.ndarray:
    """A NaN as fp16, bf16 and f32, and a huge number as an integer."""
    return np.full(nbytes // 2 + 1, 0x7FFF, np.uint16).view(np.uint8)[:nbytes]
