"""The `sim` back end: the design's fifos, queues and kernels, with every check on."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int64
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from iron import dataflow
from iron.backends.base import Backend, Dispatch, Dispatches, Run, all_stores
from iron.backends.buffers import HostBuffer, Store, on_host
from iron.backends.host import tables
from iron.backends.host.build import load_executor
from iron.backends.host.counts import CoreCounts, KernelCounts, RunCounts, open_profiles
from iron.backends.host.program import load_programs
from iron.backends.host.tables import SHIM, Status, StepCode, span
from iron.backends.layout import flatten
from iron.dataflow import Design, Image, Link, ObjectFifo, Tile, Transfer, Wait
from iron.dataflow.query import written_arguments
from iron.errors import IronValueError, SimulationError
from iron.tensors import as_bytes

_MESSAGE_BYTES = 1 << 14


@cache
def _executor() -> Any:
    run = load_executor("sim").iron_sim_run
    run.argtypes = (
        ctypes.POINTER(tables.SimSequenceStruct),
        ctypes.py_object,
        ctypes.POINTER(tables.ReportStruct),
    )
    return run


class Network:
    """An image as `sim` sees it: rings of objects in the tiles, and the DMAs between them."""

    def __init__(self, image: Image) -> None:
        self.programs = load_programs(image, "sim")
        self.core_ends: list[list[int]] = []  # For each core, this has the end at each of its ports.
        self.ends: list[tuple[int, int, int]] = []
        self.tally_count = 0
        self._rings: list[tables.RingStruct] = []
        self._dma_ends: dict[tuple[str, Tile], int] = {}
        self._fifo_numbers = {fifo.name: i for i, fifo in enumerate(image.fifos)}
        cores = []
        for program in self.programs:
            self.core_ends.append([self._add_port(fifo, program.tile) for fifo in program.ports])
            cores.append(
                tables.SimCoreStruct(program.table, span(c_int64, self.core_ends[-1]), self.tally_count)
            )
            self.tally_count += len(program.kernels)
        for link in image.links:
            self._add_link(link)
        self._table = tables.NetworkStruct(
            span(tables.RingStruct, self._rings),
            span(tables.EndStruct, self.ends),
            span(tables.FifoStruct, [self._fifo(fifo) for fifo in image.fifos]),
            span(tables.SimCoreStruct, cores),
        )

    def sequence(self, design: Design) -> tables.SimSequenceStruct:
        steps = span(tables.StepStruct, [self._step(step) for step in design.sequence.steps])
        written = written_arguments(design)
        arguments = span(
            tables.ArgumentStruct, [(i in written,) for i in range(len(design.sequence.arguments))]
        )
        return tables.SimSequenceStruct(ctypes.pointer(self._table), arguments, steps)

    def _add_end(self, offset: int = 0, batch: int = 1) -> int:
        """Add an end of the ring that is added next."""
        self.ends.append((len(self._rings), offset, batch))
        return len(self.ends) - 1

    def _add_ring(self, fifo: ObjectFifo, tile: Tile, writers: list[int], readers: list[int]) -> None:
        name = f"fifo {fifo.name} at {tile}".encode()
        ends = span(c_int64, writers), span(c_int64, readers)
        self._rings.append(tables.RingStruct(name, fifo.nbytes, fifo.depth_at(tile), *ends))

    def _add_port(self, fifo: ObjectFifo, tile: Tile) -> int:
        core, dma = self._add_end(), self._add_end()
        self._dma_ends[fifo.name, tile] = dma
        writer, reader = (core, dma) if fifo.producer == tile else (dma, core)
        self._add_ring(fifo, tile, [writer], [reader])
        return core

    def _add_link(self, link: Link) -> None:
        """The fifos of a link share the objects of the one that is split, or joined into."""
        tile = link.outputs[0].producer
        whole = link.inputs[0] if len(link.inputs) == 1 else link.outputs[0]
        sides: list[list[int]] = []
        for fifos in (link.inputs, link.outputs):
            sides.append([])
            batch = whole.nbytes // sum(part.nbytes for part in fifos)
            for i, fifo in enumerate(fifos):
                offset = sum(part.nbytes for part in fifos[:i])
                end = self._dma_ends[fifo.name, tile] = self._add_end(offset, batch)
                sides[-1].append(end)
        self._add_ring(whole, tile, *sides)

    def _fifo(self, fifo: ObjectFifo) -> tables.FifoStruct:
        tiles = (fifo.producer, *fifo.consumers)
        source, *sinks = (SHIM if tile.kind == "shim" else self._dma_ends[fifo.name, tile] for tile in tiles)
        column = next((tile.column for tile in tiles if tile.kind == "shim"), -1)
        return tables.FifoStruct(fifo.name.encode(), fifo.nbytes, column, source, span(c_int64, sinks))

    def _step(self, step: Transfer | Wait) -> tables.StepStruct:
        match step:
            case Transfer(fifo, argument, offset, length, bd, repeat, token, dims, stride):
                unused = [(1, 0)] * (2 - len(dims))
                shape = zip(*dims, *unused, (repeat, stride), strict=True)
                number = self._fifo_numbers[fifo.name]
                return tables.StepStruct(
                    StepCode.TRANSFER, number, argument, offset, length, bd, token, *shape
                )
            case Wait(fifo):
                return tables.StepStruct(StepCode.WAIT, self._fifo_numbers[fifo.name])


def _counts(design: Design, network: Network, report: tables.ReportStruct) -> RunCounts:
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
        self._prepared: WeakKeyDictionary[Design, tuple[Network, tables.SimSequenceStruct]] = (
            WeakKeyDictionary()
        )

    def compile(self, design: Design) -> None:
        dataflow.check_step(design)
        self._network(design.image)

    def simulate(self, design: Design, buffers: Sequence[HostBuffer]) -> None:
        """Run one design without the static checks, of which this is a second opinion."""
        network, sequence = self._prepared.get(design) or self._prepare(design)
        arrays = [*map(on_host, buffers)]
        message = ctypes.create_string_buffer(_MESSAGE_BYTES)
        tallies, objects = (
            (tables.TallyStruct * network.tally_count)(),
            (ctypes.c_int64 * len(network.ends))(),
        )
        report = tables.ReportStruct(tallies, objects, message, _MESSAGE_BYTES)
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

    def prepare(self, arguments: Sequence[Store], dispatches: Dispatches) -> Run:
        return partial(self._run, arguments, dispatches)

    def _network(self, image: Image) -> Network:
        _executor()
        return self._networks.get(image) or self._networks.setdefault(image, Network(image))

    def _prepare(self, design: Design) -> tuple[Network, tables.SimSequenceStruct]:
        network = self._network(design.image)
        return self._prepared.setdefault(design, (network, network.sequence(design)))

    def _run(
        self,
        arguments: Sequence[Store],
        dispatches: Dispatches,
        buffers: Sequence[HostBuffer],
        values: Sequence[int],
    ) -> None:
        given = dict(zip(arguments, buffers, strict=True))
        memory = {}
        for store in all_stores(arguments, dispatches):
            buffer = given.get(store, store.buffer)
            memory[store] = _junk(store.nbytes) if buffer is None else on_host(buffer)
        for step in dispatches:
            if isinstance(step, Dispatch):
                self._dispatch(step, memory, values)
            else:
                step.function(*(view.over(memory[view.store], values) for view in step.views))

    def _dispatch(self, dispatch: Dispatch, memory: dict[Store, np.ndarray], values: Sequence[int]) -> None:
        """Run the sequence that the NPU would get, on buffers laid out as there. A fault changes no store."""
        design, packing = flatten(dispatch, values)
        buffers = [_junk(nbytes) for nbytes in packing.sizes]
        parts = {}
        for store, (number, offset) in packing.places.items():
            parts[store] = buffers[number][offset : offset + memory[store].nbytes]
            parts[store][:] = as_bytes(memory[store])
        before = {view.store: parts[view.store].copy() for view in dispatch.outputs}
        dataflow.check(design)
        self.simulate(design, buffers)
        # Only what changed is copied back, since another thread may write the rest.
        for store, old in before.items():
            np.copyto(as_bytes(memory[store]), parts[store], where=parts[store] != old)


def _junk(nbytes: int) -> np.ndarray:
    """Return bytes that are a NaN as fp16, bf16 and f32, and a huge number as an integer."""
    return np.full(nbytes // 2 + 1, 0x7FFF, np.uint16).view(np.uint8)[:nbytes]
