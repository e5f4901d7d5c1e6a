"""An image reduced to counts: how many objects of each shim fifo a core needs to get to a given point.

They are counted as the core sees them. An object of the shim fifo holds one, or a batch.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from iron.dataflow.device import Tile
from iron.dataflow.model import Acquire, Buffer, Image, Loop, ObjectFifo, Release, Rtp, Statement
from iron.dataflow.query import ends, routes, rtps, statements


class _Lock(NamedTuple):
    port: int
    acquire: bool


class _Repeat(NamedTuple):
    times: int  # with `is_rtp`, the number of the parameter that holds it
    is_rtp: bool
    body: "_Program"


# A body without its names, so that cores that run the same one share the work of counting.
_Program = tuple[_Lock | _Repeat, ...]


class Port(NamedTuple):
    """A core's end of a fifo."""

    fifo: ObjectFifo
    shim: ObjectFifo
    is_output: bool
    part: int  # of the shim's object
    parts: int
    batch: int
    slack: int  # objects that fit between the core and the shim


@dataclass(frozen=True, eq=False)
class Core:
    tile: Tile
    ports: tuple[Port, ...]
    rtps: tuple[Rtp, ...]
    program: _Program
    command: Buffer | None
    first_port: int  # the one that brings the commands

    def per_round(self, values: tuple[int, ...]) -> tuple[int, ...]:
        """The objects that a round takes at each port, given the values of the core's RTPs."""
        return _totals(self.program, values, len(self.ports))

    def acquired(self, values: tuple[int, ...], port: int, releases: int) -> tuple[int, ...]:
        """The objects acquired at each port by the time `port` makes its release number `releases`."""
        return _until((_Repeat(releases, False, self.program),), values, len(self.ports), port, releases)


class Flow:
    def __init__(self, image: Image) -> None:
        self.shim_fifos = {f.name: f for f in image.fifos if any(t.kind == "shim" for t in ends(f))}
        ports = _ports(image)
        self.cores: list[Core] = []
        self.users: dict[str, list[tuple[Core, int]]] = defaultdict(list)  # of each shim fifo
        for worker in image.workers:
            own, parameters = tuple(ports[worker.tile]), rtps(worker.body)
            numbers = {port.fifo.name: number for number, port in enumerate(own)}
            first = next(numbers[s.fifo.name] for s in statements(worker.body) if isinstance(s, Acquire))
            program = _program(worker.body, numbers, parameters)
            self.cores.append(Core(worker.tile, own, parameters, program, worker.command, first))
            for number, port in enumerate(own):
                self.users[port.shim.name].append((self.cores[-1], number))


def _ports(image: Image) -> dict[Tile, list[Port]]:
    ports, ways = defaultdict(list), routes(image)
    for fifo in image.fifos:
        shim, _, part, parts, batch = ways[fifo.name]
        for tile in ends(fifo):
            if tile.kind == "core":
                # aiecc may give a core only two buffers of a deeper fifo.
                slack = min(fifo.depth_at(tile), 2) + (0 if fifo is shim else shim.depth * batch)
                ports[tile].append(Port(fifo, shim, tile == fifo.producer, part, parts, batch, slack))
    return ports


def _program(body: tuple[Statement, ...], ports: dict[str, int], parameters: tuple[Rtp, ...]) -> _Program:
    program: list[_Lock | _Repeat] = []
    for statement in body:
        if isinstance(statement, Acquire | Release):
            program.append(_Lock(ports[statement.fifo.name], isinstance(statement, Acquire)))
        elif isinstance(statement, Loop):
            count, inner = statement.count, _program(statement.body, ports, parameters)
            if isinstance(count, Rtp):
                program.append(_Repeat(parameters.index(count), True, inner))
            else:
                program.append(_Repeat(count, False, inner))
    return tuple(program)


def _add(counts: list[int], times: int, more: tuple[int, ...]) -> list[int]:
    return [count + times * extra for count, extra in zip(counts, more, strict=True)]


@lru_cache(maxsize=1024)
def _totals(program: _Program, values: tuple[int, ...], ports: int) -> tuple[int, ...]:
    counts = [0] * ports
    for step in program:
        if isinstance(step, _Lock):
            counts[step.port] += step.acquire
        else:
            times = values[step.times] if step.is_rtp else step.times
            counts = _add(counts, times, _totals(step.body, values, ports))
    return tuple(counts)


@lru_cache(maxsize=1024)
def _until(program: _Program, values: tuple[int, ...], ports: int, port: int, left: int) -> tuple[int, ...]:
    """Like `_totals`, but stops once `port` has made `left` releases. Loops are skipped by division."""
    counts = [0] * ports
    for step in program:
        if left <= 0:
            break
        if isinstance(step, _Lock):
            counts[step.port] += step.acquire
            left -= step.port == port and not step.acquire
            continue
        times, each = values[step.times] if step.is_rtp else step.times, _totals(step.body, values, ports)
        whole = times if times * each[port] < left else (left - 1) // each[port]
        counts, left = _add(counts, whole, each), left - whole * each[port]
        if whole < times:
            return tuple(_add(counts, 1, _until(step.body, values, ports, port, left)))
    return tuple(counts)
