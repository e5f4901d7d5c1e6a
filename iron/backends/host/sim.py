"""The `sim` back end: the design's fifos, queues and kernels, with every check on."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from iron import dataflow
from iron.backends.base import Backend, HostBuffer, Resident
from iron.backends.host import tables
from iron.backends.host.arguments import refusal
from iron.backends.host.build import load_executor
from iron.backends.host.counts import CoreCounts, KernelCounts, RunCounts, open_profiles
from iron.backends.host.network import Network
from iron.backends.host.tables import Status
from iron.dataflow import Design, Image
from iron.errors import SimulationError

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
        self._networks: WeakKeyDictionary[Image, Network] = WeakKeyDictionary()
        self._prepared: WeakKeyDictionary[Design, tuple[Network, tables.SimSequence]] = WeakKeyDictionary()

    def compile(self, design: Design) -> None:
        if design in self._prepared:
            return
        dataflow.check(design)
        _executor()
        if design.image not in self._networks:
            self._networks[design.image] = Network(design.image)
        network = self._networks[design.image]
        self._prepared[design] = network, network.sequence(design)

    def run(self, design: Design, buffers: Sequence[HostBuffer]) -> None:
        self.compile(design)
        network, sequence = self._prepared[design]
        arrays = [buffer.data if isinstance(buffer, Resident) else buffer for buffer in buffers]
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        tallies, objects = (tables.Tally * network.tally_count)(), (ctypes.c_int64 * len(network.ends))()
        report = tables.Report(tallies, objects, message, _MESSAGE_BYTES)
        status = _executor()(sequence, arrays, report)
        if status == Status.BAD_BUFFERS:
            raise refusal(design, arrays)
        if status == Status.OUT_OF_MEMORY:
            raise MemoryError(f"no memory for the tiles of {design.image.name}")
        if status != Status.DONE:
            raise SimulationError(f"{design.image.name}: {message.value.decode(errors='replace')}")
        if profiles := open_profiles.get():
            counts = _counts(design, network, report)
            for runs in profiles:
                runs.append(counts)
