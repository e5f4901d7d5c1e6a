"""Will the runtime sequence finish, and leave the array as it found it?

aiecc accepts nearly all that is refused here. The hardware then hangs, or gives wrong data.
"""

from collections import deque
from typing import NamedTuple

from iron.dataflow.checks.flow import Core, Flow
from iron.dataflow.checks.hardware import QUEUE_DEPTH
from iron.dataflow.checks.rounds import Timeline, timelines
from iron.dataflow.checks.transfers import check_transfer, fifo_error
from iron.dataflow.model import ObjectFifo, RuntimeSequence, Transfer, Wait
from iron.dataflow.sequences import known
from iron.errors import DesignError


class _Queued(NamedTuple):
    bd: int
    end: int  # bytes of the fifo, up to and including this transfer


class _Channel:
    """What the sequence knows of one shim DMA channel, counted in bytes."""

    def __init__(self, fifo: ObjectFifo, descriptors: dict[int, str]) -> None:
        self.fifo = fifo
        self.is_output = fifo.producer.kind != "shim"
        self.queued = 0
        self.in_flight: deque[_Queued] = deque()
        self.tokens: deque[int] = deque()
        self._descriptors = descriptors  # those of its shim that are in use, and by which fifo

    def queue(self, transfer: Transfer) -> None:
        if len(self.in_flight) == QUEUE_DEPTH:
            raise self.error(
                f"{QUEUE_DEPTH + 1} transfers may be outstanding, but the queue holds {QUEUE_DEPTH} and "
                "drops the rest; first wait for an output that depends on the oldest"
            )
        if other := self._descriptors.get(transfer.bd):
            raise self.error(
                f"bd {transfer.bd} is reused while a transfer of fifo {other} may be in flight on it; "
                "use another bd, or first wait for an output that depends on that transfer"
            )
        self.queued += known(transfer.nbytes)
        self.in_flight.append(_Queued(transfer.bd, self.queued))
        self._descriptors[transfer.bd] = self.fifo.name
        if transfer.token:
            self.tokens.append(self.queued)

    def moved(self, nbytes: int) -> None:
        while self.in_flight and self.in_flight[0].end <= nbytes:
            del self._descriptors[self.in_flight.popleft().bd]

    def error(self, message: str) -> DesignError:
        return fifo_error(self.fifo, message)


def check_sequence(sequence: RuntimeSequence, flow: Flow) -> None:
    arguments = tuple(map(known, sequence.arguments))
    for step in sequence.steps:
        if (own := flow.shim_fifos.get(step.fifo.name)) is not step.fifo and own != step.fifo:
            raise DesignError(
                f"the image has no such fifo as {step.fifo.name} on a shim tile; use one it has"
            )
        if isinstance(step, Transfer):
            check_transfer(step, arguments)
    lines, shims, channels = timelines(sequence, flow), dict[object, dict[int, str]](), {}
    for name, fifo in flow.shim_fifos.items():
        shim = fifo.producer if fifo.producer.kind == "shim" else fifo.consumers[0]
        channels[name] = _Channel(fifo, shims.setdefault(shim, {}))
    for step in sequence.steps:
        if isinstance(step, Wait):
            _wait(channels[step.fifo.name], channels, flow, lines)
        else:
            channels[step.fifo.name].queue(step)
    _check_finished(list(channels.values()))


def _wait(channel: _Channel, channels: dict[str, _Channel], flow: Flow, lines: dict[Core, Timeline]) -> None:
    if not channel.tokens:
        raise channel.error("a wait has no token to wait for, so it would hang; set token=True on a transfer")
    nbytes = channel.tokens.popleft()
    channel.moved(nbytes)
    objects = -(-nbytes // channel.fifo.nbytes)
    for core, number in flow.users[channel.fifo.name]:
        # An input has left the shim once all but the objects that fit on the way have been used.
        own = core.ports[number]
        releases = objects if channel.is_output else max(0, objects * own.batch - own.slack)
        # The first parts of a joined object may leave before the later ones are made.
        is_sure = nbytes % channel.fifo.nbytes == 0 or own.part == 0
        for port, acquired in zip(core.ports, lines[core].acquired(number, releases), strict=True):
            other = channels[port.shim.name]
            needed = acquired - port.slack if port.is_output else acquired
            if needed > (queued := other.queued // other.fifo.nbytes * port.batch):
                raise channel.error(
                    f"a wait would hang: {core.tile} first needs {needed:,} objects of fifo "
                    f"{other.fifo.name} moved, and {queued:,} are queued; queue them before the wait"
                )
            if channel.is_output and is_sure and not port.is_output:
                other.moved((-(-acquired // port.batch) - (port.part < port.parts - 1)) * other.fifo.nbytes)


def _check_finished(channels: list[_Channel]) -> None:
    for channel in channels:
        if channel.tokens:
            raise channel.error("a transfer's token is never awaited, so the run would end early; add a Wait")
    for channel in channels:
        if channel.in_flight:
            raise channel.error(
                "an input may still be in flight when the run ends, as no awaited output depends on it; "
                "set token=True on it and add a Wait"
            )
