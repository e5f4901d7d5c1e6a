"""Which rounds does a runtime sequence make each core run? It must stop between two, with its fifos empty."""

from bisect import bisect_left
from collections import Counter
from typing import NamedTuple

from iron.dataflow.checks.flow import Core, Flow
from iron.dataflow.checks.transfers import fifo_error
from iron.dataflow.model import RuntimeSequence, Transfer
from iron.dataflow.sequences import WORD, known
from iron.errors import DesignError


class Stretch(NamedTuple):
    """Rounds with the same values of the core's RTPs, and the objects at each port before them."""

    values: tuple[int, ...]
    rounds: int
    before: tuple[int, ...]


class Timeline:
    def __init__(self, core: Core) -> None:
        self.core = core
        self.stretches: list[Stretch] = []
        self._total = (0,) * len(core.ports)

    def acquired(self, port: int, releases: int) -> tuple[int, ...]:
        """The objects acquired at each port by the time `port` makes its release number `releases`."""
        index = bisect_left(self.stretches, releases, key=lambda stretch: stretch.before[port]) - 1
        if index < 0:
            return (0,) * len(self._total)
        values, _, before = self.stretches[index]
        more = self.core.acquired(values, port, releases - before[port])
        return tuple(a + b for a, b in zip(before, more, strict=True))

    def command(self, transfer: Transfer, sent: int) -> None:
        """`sent` bytes of its fifo have gone before it."""
        core, buffer = self.core, self.core.command
        port = core.ports[core.first_port]
        assert buffer is not None
        if len(transfer.command) not in (1, port.parts):
            raise fifo_error(port.shim, f"a command has {len(transfer.command)} parts, not 1 or {port.parts}")
        words = [known(word) for word in transfer.command[port.part % len(transfer.command)]]
        if WORD * len(words) > buffer.nbytes or known(transfer.nbytes) != port.shim.nbytes or port.batch > 1:
            raise fifo_error(
                port.shim, f"a command must be one object, with at most {buffer.nbytes} bytes set"
            )
        if sent != (expected := self._total[core.first_port] * port.shim.nbytes):
            raise DesignError(
                f"{core.tile}: a command follows {sent:,} bytes of fifo {port.shim.name}, but the core takes "
                f"{expected:,} before it looks for one; change the transfers or the last command's counts"
            )
        values = tuple(words[rtp.index] if rtp.index < len(words) else 0 for rtp in core.rtps)
        if min(values, default=0) < 0:
            raise fifo_error(port.shim, f"a command has a negative count: {words}")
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
        (rounds, rest), name = divmod(moved[first], each[first]), core.ports[first].shim.name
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


def timelines(sequence: RuntimeSequence, flow: Flow) -> dict[Core, Timeline]:
    lines = {core: Timeline(core) for core in flow.cores}
    sent: Counter[str] = Counter()
    for step in sequence.steps:
        if isinstance(step, Transfer):
            for core, number in flow.users[step.fifo.name] if step.command else ():
                if not core.command or number != core.first_port:
                    raise fifo_error(step.fifo, f"{core.tile} takes no commands from it; send it data")
                lines[core].command(step, sent[step.fifo.name])
            sent[step.fifo.name] += known(step.nbytes)
    for line in lines.values():
        line.catch_up(sent)
    return lines
