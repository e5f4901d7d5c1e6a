"""Counts what each core does in a design, without running it.

A core repeats its body for ever, and one pass is a round. `Flow` reduces an image to the objects that a round
takes from each fifo. `timelines` then works out which rounds a runtime sequence makes each core run. The
sequence must leave every core between two rounds, with its fifos empty.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from iron.dataflow.device import WORD, Tile
from iron.dataflow.image_checks import check_image
from iron.dataflow.model import (
    Acquire,
    Buffer,
    Call,
    Design,
    Image,
    Loop,
    ObjectFifo,
    Release,
    Rtp,
    RuntimeSequence,
    Statement,
    Transfer,
)
from iron.dataflow.query import ends, known, routes, rtps, shim_of, statements
from iron.errors import DesignError


class _Lock(NamedTuple):
    port: int
    acquire: bool


class _Repeat(NamedTuple):
    times: int  # with `is_rtp`, the number of the parameter that holds it
    is_rtp: bool
    body: "_Skeleton"


# A body without its names, so that cores that run the same one share the work of counting.
_Skeleton = tuple[_Lock | _Repeat, ...]


class CorePort(NamedTuple):
    """A core's end of a fifo."""

    fifo: ObjectFifo
    shim: ObjectFifo
    is_output: bool
    part: int  # of the shim's object
    parts: int
    batch: int
    slack: int  # objects that fit between the core and the shim


@dataclass(frozen=True, eq=False)
class CoreFlow:
    tile: Tile
    ports: tuple[CorePort, ...]
    rtps: tuple[Rtp, ...]
    skeleton: _Skeleton
    command: Buffer | None
    first_port: int  # the one that brings the commands

    def per_round(self, values: tuple[int, ...]) -> tuple[int, ...]:
        """Count the objects that a round takes at each port, given the values of the core's RTPs."""
        return _totals(self.skeleton, values, len(self.ports))

    def acquired(self, values: tuple[int, ...], port: int, releases: int) -> tuple[int, ...]:
        """Count the objects acquired at each port by the time that `port` has made so many releases."""
        return _until((_Repeat(releases, False, self.skeleton),), values, len(self.ports), port, releases)


class Flow:
    def __init__(self, image: Image) -> None:
        self.shim_fifos = {f.name: f for f in image.fifos if any(t.kind == "shim" for t in ends(f))}
        ports = _ports(image)
        self.cores: list[CoreFlow] = []
        self.users: dict[str, list[tuple[CoreFlow, int]]] = defaultdict(list)  # of each shim fifo
        for worker in image.workers:
            own, parameters = tuple(ports[worker.tile]), rtps(worker.body)
            numbers = {port.fifo.name: number for number, port in enumerate(own)}
            first = next(numbers[s.fifo.name] for s in statements(worker.body) if isinstance(s, Acquire))
            skeleton = _skeleton(worker.body, numbers, parameters)
            self.cores.append(CoreFlow(worker.tile, own, parameters, skeleton, worker.command, first))
            for number, port in enumerate(own):
                self.users[port.shim.name].append((self.cores[-1], number))


_flows: WeakKeyDictionary[Image, Flow] = WeakKeyDictionary()


def flow_of(image: Image) -> Flow:
    """Check the image, and reduce it to counts once."""
    if image not in _flows:
        check_image(image)
        _flows[image] = Flow(image)
    return _flows[image]


def fifo_error(fifo: ObjectFifo, message: str) -> DesignError:
    return DesignError(f"{shim_of(fifo)}, fifo {fifo.name}: {message}")


def _ports(image: Image) -> dict[Tile, list[CorePort]]:
    ports, ways = defaultdict(list), routes(image)
    for fifo in image.fifos:
        shim, _, part, parts, batch = ways[fifo.name]
        for tile in ends(fifo):
            if tile.kind == "core":
                # aiecc may give a core only two buffers of a deeper fifo.
                slack = min(fifo.depth_at(tile), 2) + (0 if fifo is shim else shim.depth * batch)
                ports[tile].append(CorePort(fifo, shim, tile == fifo.producer, part, parts, batch, slack))
    return ports


def _skeleton(body: tuple[Statement, ...], ports: dict[str, int], parameters: tuple[Rtp, ...]) -> _Skeleton:
    skeleton: list[_Lock | _Repeat] = []
    for statement in body:
        if isinstance(statement, Acquire | Release):
            skeleton.append(_Lock(ports[statement.fifo.name], isinstance(statement, Acquire)))
        elif isinstance(statement, Loop):
            count, inner = statement.count, _skeleton(statement.body, ports, parameters)
            if isinstance(count, Rtp):
                skeleton.append(_Repeat(parameters.index(count), True, inner))
            else:
                skeleton.append(_Repeat(count, False, inner))
    return tuple(skeleton)


def _add(counts: list[int], times: int, more: tuple[int, ...]) -> list[int]:
    return [count + times * extra for count, extra in zip(counts, more, strict=True)]


@lru_cache(maxsize=1024)
def _totals(skeleton: _Skeleton, values: tuple[int, ...], ports: int) -> tuple[int, ...]:
    counts = [0] * ports
    for step in skeleton:
        if isinstance(step, _Lock):
            if step.acquire:
                counts[step.port] += 1
        else:
            times = values[step.times] if step.is_rtp else step.times
            counts = _add(counts, times, _totals(step.body, values, ports))
    return tuple(counts)


@lru_cache(maxsize=1024)
def _until(skeleton: _Skeleton, values: tuple[int, ...], ports: int, port: int, left: int) -> tuple[int, ...]:
    """Count as `_totals` does, until `port` has made `left` releases. Loops are skipped by division."""
    counts = [0] * ports
    for step in skeleton:
        if left <= 0:
            break
        if isinstance(step, _Lock):
            if step.acquire:
                counts[step.port] += 1
            elif step.port == port:
                left -= 1
            continue
        times = values[step.times] if step.is_rtp else step.times
        each = _totals(step.body, values, ports)
        whole = times if times * each[port] < left else (left - 1) // each[port]
        counts, left = _add(counts, whole, each), left - whole * each[port]
        if whole < times:
            return tuple(_add(counts, 1, _until(step.body, values, ports, port, left)))
    return tuple(counts)


class Stretch(NamedTuple):
    """Rounds with the same values of the core's RTPs, and the objects at each port before them."""

    values: tuple[int, ...]
    rounds: int
    before: tuple[int, ...]


class Timeline:
    def __init__(self, core: CoreFlow) -> None:
        self.core = core
        self.stretches: list[Stretch] = []
        self._total = (0,) * len(core.ports)

    def acquired(self, port: int, releases: int) -> tuple[int, ...]:
        """Count the objects acquired at each port by the time that `port` has made so many releases."""
        index = bisect_left(self.stretches, releases, key=lambda stretch: stretch.before[port]) - 1
        if index < 0:
            return (0,) * len(self._total)
        values, _, before = self.stretches[index]
        more = self.core.acquired(values, port, releases - before[port])
        return tuple(a + b for a, b in zip(before, more, strict=True))

    def command(self, transfer: Transfer, sent: int, room: int) -> None:
        """Add the round that a command starts. `sent` bytes of its fifo have gone before it.

        Of the cores that see it, the one that keeps the most keeps `room` bytes.
        """
        core = self.core
        port = core.ports[core.first_port]
        if len(transfer.command) not in (1, port.parts):
            raise fifo_error(port.shim, f"a command has {len(transfer.command)} parts, not 1 or {port.parts}")
        words = transfer.command[port.part % len(transfer.command)]
        if WORD * len(words) > room or known(transfer.nbytes) != port.shim.nbytes or port.batch > 1:
            raise fifo_error(port.shim, f"a command must be one object, with at most {room} bytes set")
        if sent != (expected := self._total[core.first_port] * port.shim.nbytes):
            raise DesignError(
                f"{core.tile}: a command follows {sent:,} bytes of fifo {port.shim.name}, but the core takes "
                f"{expected:,} before it looks for one; change the transfers or the last command's counts"
            )
        values = tuple(known(words[rtp.index]) if rtp.index < len(words) else 0 for rtp in core.rtps)
        if min(values, default=0) < 0:
            raise fifo_error(port.shim, f"a command has a negative count: {list(words)}")
        self._add(values, 1)

    def catch_up(self, sent: Counter[str]) -> None:
        """Account for all that has been sent so far."""
        core, moved = self.core, []
        for port, before in zip(core.ports, self._total, strict=True):
            if (nbytes := sent[port.shim.name]) % port.shim.nbytes:
                size = f"{port.shim.nbytes:,}-byte objects"
                raise fifo_error(port.shim, f"{nbytes:,} bytes is not a whole number of {size}; pad it")
            moved.append(nbytes // port.shim.nbytes * port.batch - before)
        if not any(moved):
            return
        if core.command:
            number = next(i for i, objects in enumerate(moved) if objects)
            raise self._miscount(number, self._total[number] + moved[number], self._total[number], "commands")
        each = core.per_round(())
        first = min(range(len(each)), key=lambda i: (not each[i], not core.ports[i].is_output))
        rounds, rest = divmod(moved[first], each[first])
        name = core.ports[first].shim.name
        if rest:
            raise DesignError(
                f"{core.tile}: the sequence moves {moved[first]:,} objects of fifo {name}, but a round has "
                f"{each[first]:,}, so the core would stop mid-round; move whole rounds"
            )
        for number, (objects, count) in enumerate(zip(moved, each, strict=True)):
            if objects != rounds * count:
                raise self._miscount(number, objects, rounds * count, f"{rounds:,} rounds of fifo {name}")
        self._add((), rounds)

    def _add(self, values: tuple[int, ...], rounds: int) -> None:
        self.stretches.append(Stretch(values, rounds, self._total))
        each = self.core.per_round(values)
        self._total = tuple(total + rounds * count for total, count in zip(self._total, each, strict=True))

    def _miscount(self, number: int, moved: int, needed: int, why: str) -> DesignError:
        port = self.core.ports[number]
        return DesignError(
            f"{self.core.tile}: too {'little' if moved < needed else 'much'} "
            f"{'output' if port.is_output else 'input'} on fifo {port.shim.name}: the sequence moves "
            f"{moved:,} objects, but the {why} need {needed:,}; change the transfers or the loop counts"
        )


def timelines(sequence: RuntimeSequence, flow: Flow) -> dict[CoreFlow, Timeline]:
    lines = {core: Timeline(core) for core in flow.cores}
    sent: Counter[str] = Counter()
    for step in sequence.steps:
        if isinstance(step, Transfer):
            users = flow.users[step.fifo.name] if step.command else []
            room = max((core.command.nbytes for core, _ in users if core.command), default=0)
            for core, number in users:
                if not core.command or number != core.first_port:
                    raise fifo_error(step.fifo, f"{core.tile} takes no commands from it; send it data")
                lines[core].command(step, sent[step.fifo.name], room)
            sent[step.fifo.name] += known(step.nbytes)
    for line in lines.values():
        line.catch_up(sent)
    return lines


EventCounts = Counter[str | ObjectFifo]


def activity(design: Design) -> dict[Tile, EventCounts]:
    """Count how often each core calls each kernel, by name, and acquires each fifo."""
    bodies = {worker.tile: worker.body for worker in design.image.workers}
    found: dict[Tile, EventCounts] = {}
    for core, line in timelines(design.sequence, flow_of(design.image)).items():
        found[core.tile] = EventCounts()
        for values, rounds, _ in line.stretches:
            _count(bodies[core.tile], dict(zip(core.rtps, values, strict=True)), rounds, found[core.tile])
    return found


def _count(body: Sequence[Statement], rtps: Mapping[Rtp, int], times: int, events: EventCounts) -> None:
    for statement in body if times else ():
        if isinstance(statement, Call):
            events[statement.kernel.name] += times
        elif isinstance(statement, Acquire):
            events[statement.fifo] += times
        elif isinstance(statement, Loop):
            trips = rtps[statement.count] if isinstance(statement.count, Rtp) else statement.count
            _count(statement.body, rtps, times * trips, events)
