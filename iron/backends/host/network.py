"""An image as `sim` sees it: rings of objects in the tiles, and the DMAs that move objects between them."""

import ctypes
from ctypes import c_int64

from iron.backends.host import tables
from iron.backends.host.program import load_programs
from iron.backends.host.tables import SHIM, StepCode, span
from iron.dataflow import Design, Image, Instruction, Link, ObjectFifo, Tile, Transfer, Wait
from iron.dataflow.query import written_arguments


class Network:
    def __init__(self, image: Image) -> None:
        self.programs = load_programs(image, "sim")
        self.core_ends: list[list[int]] = []  # for each core, the end that it has at each of its ports
        self.ends: list[tuple[int, int, int]] = []
        self.tally_count = 0
        self._rings: list[tables.Ring] = []
        self._dma_ends: dict[tuple[str, Tile], int] = {}
        self._fifo_numbers = {fifo.name: i for i, fifo in enumerate(image.fifos)}
        cores = []
        for program in self.programs:
            self.core_ends.append([self._add_port(fifo, program.tile) for fifo in program.ports])
            cores.append(tables.SimCore(program.table, span(c_int64, self.core_ends[-1]), self.tally_count))
            self.tally_count += len(program.kernels)
        for link in image.links:
            self._add_link(link)
        self._table = tables.Network(
            span(tables.Ring, self._rings),
            span(tables.End, self.ends),
            span(tables.Fifo, [self._fifo(fifo) for fifo in image.fifos]),
            span(tables.SimCore, cores),
        )

    def sequence(self, design: Design) -> tables.SimSequence:
        steps = span(tables.Step, [self._step(step) for step in design.sequence.steps])
        written = written_arguments(design.sequence)
        arguments = span(tables.Argument, [(i in written,) for i in range(len(design.sequence.arguments))])
        return tables.SimSequence(ctypes.pointer(self._table), arguments, steps)

    def _add_end(self, offset: int = 0, batch: int = 1) -> int:
        """An end of the ring that is added next."""
        self.ends.append((len(self._rings), offset, batch))
        return len(self.ends) - 1

    def _add_ring(self, fifo: ObjectFifo, tile: Tile, writers: list[int], readers: list[int]) -> None:
        name = f"fifo {fifo.name} at {tile}".encode()
        ends = span(c_int64, writers), span(c_int64, readers)
        self._rings.append(tables.Ring(name, fifo.nbytes, fifo.depth_at(tile), *ends))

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

    def _fifo(self, fifo: ObjectFifo) -> tables.Fifo:
        tiles = (fifo.producer, *fifo.consumers)
        source, *sinks = (SHIM if tile.kind == "shim" else self._dma_ends[fifo.name, tile] for tile in tiles)
        column = next((tile.column for tile in tiles if tile.kind == "shim"), -1)
        return tables.Fifo(fifo.name.encode(), fifo.nbytes, column, source, span(c_int64, sinks))

    def _step(self, step: Instruction) -> tables.Step:
        match step:
            case Transfer(fifo, argument, offset, length, bd, repeat, token, dims, stride):
                shape = zip(*(*dims, (1, 0), (1, 0))[:2], (repeat, stride), strict=True)
                number = self._fifo_numbers[fifo.name]
                return tables.Step(StepCode.TRANSFER, number, argument, offset, length, bd, token, *shape)
            case Wait(fifo):
                return tables.Step(StepCode.WAIT, self._fifo_numbers[fifo.name])
