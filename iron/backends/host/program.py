"""Turns the workers of an image into programs for the executor, with their kernels built and loaded."""

import ctypes
from collections.abc import Callable, Iterator
from functools import cache

from iron.backends.host import tables
from iron.backends.host.build import load_kernels
from iron.backends.host.tables import OpCode, OpStruct, VariableKind, span
from iron.dataflow import (
    Acquire,
    Buffer,
    Call,
    Image,
    Kernel,
    KernelSource,
    Loop,
    ObjectFifo,
    Release,
    Rtp,
    Statement,
    Worker,
)
from iron.errors import BuildError


def _address(library: ctypes.CDLL, name: str) -> int | None:
    try:
        return ctypes.cast(library[name], ctypes.c_void_p).value
    except AttributeError:
        return None


class CoreProgram:
    """A core's fifo ends (`ports`), buffers, constants and loop counters are its numbered variables."""

    def __init__(
        self, image: Image, worker: Worker, mode: str, link: Callable[[Kernel], tuple[int, int | None]]
    ) -> None:
        self.tile = tile = worker.tile
        self.ports = [fifo for fifo in image.fifos if tile == fifo.producer or tile in fifo.consumers]
        self.kernels: list[str] = []
        self._mode = mode
        self._link = link
        self._variables: list[tables.VariableStruct] = []
        self._numbers: dict[str, int] = {}
        for fifo in self.ports:
            self._declare(VariableKind.OUTPUT if fifo.producer == tile else VariableKind.INPUT, fifo)
        for buffer in image.buffers:
            if buffer.tile == tile:
                self._declare(VariableKind.BUFFER, buffer)
        ops = [OpStruct(OpCode.ROUND_START), *self._encode(worker.body), OpStruct(OpCode.ROUND_END)]
        variables = span(tables.VariableStruct, self._variables)
        self.table = ctypes.pointer(
            tables.ProgramStruct(str(tile).encode(), span(OpStruct, ops), variables, len(self.ports))
        )

    def variable(self, memory: ObjectFifo | Buffer) -> int:
        return self._numbers[memory.name]

    def _declare(self, kind: VariableKind, memory: ObjectFifo | Buffer) -> None:
        self._numbers[memory.name] = len(self._variables)
        bursts = isinstance(memory, ObjectFifo) and memory.bursts
        self._variables.append(tables.VariableStruct(kind, memory.nbytes, memory.name.encode(), bursts))

    def _integer(self, value: int) -> int:
        self._variables.append(tables.VariableStruct(VariableKind.INTEGER, value))
        return len(self._variables) - 1

    def _encode(self, body: tuple[Statement, ...]) -> Iterator[OpStruct]:
        for statement in body:
            match statement:
                case Acquire(fifo):
                    yield OpStruct(OpCode.ACQUIRE, self.variable(fifo))
                case Release(fifo):
                    if self._mode == "sim" or fifo.producer == self.tile:  # On cpu an input is only a view.
                        yield OpStruct(OpCode.RELEASE, self.variable(fifo))
                case Call():
                    yield self._call(statement)
                case Loop(count, inner):
                    counter = self._integer(0)
                    ops = list(self._encode(inner))
                    jump = len(ops) + 1
                    if isinstance(count, Rtp):
                        yield OpStruct(
                            OpCode.RTP_LOOP, counter, jump, count.index, 1, (self.variable(count.buffer),)
                        )
                    else:
                        yield OpStruct(OpCode.LOOP, counter, jump, count)
                    yield from ops
                    yield OpStruct(OpCode.NEXT, counter, -jump)

    def _call(self, call: Call) -> OpStruct:
        name, count = call.kernel.name, len(call.arguments)
        if name not in self.kernels:
            self.kernels.append(name)
        arguments = tuple(
            self.variable(a) if isinstance(a, ObjectFifo | Buffer) else self._integer(a)
            for a in call.arguments
        )
        number = self.kernels.index(name)
        return OpStruct(OpCode.CALL, 0, 0, number, count, arguments, *self._link(call.kernel), name.encode())


def load_programs(image: Image, mode: str) -> list[CoreProgram]:
    """Make a program for each worker. They do not keep the image alive."""
    target = image.device.target

    @cache
    def library(source: KernelSource) -> ctypes.CDLL:
        return load_kernels(source, mode, target)

    @cache
    def link(kernel: Kernel) -> tuple[int, int | None]:
        address = _address(library(kernel.source), kernel.name)
        if address is None:
            raise BuildError(
                f'expected an extern "C" function {kernel.name} in {kernel.source.path}, found none'
            )
        return address, _address(library(kernel.source), "iron_bind_core")

    return [CoreProgram(image, worker, mode, link) for worker in image.workers]
