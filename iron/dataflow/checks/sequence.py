"""Will the runtime sequence finish, and leave the array as it found it?

aiecc accepts nearly all that is refused here. The hardware then hangs, or gives wrong data.
"""

from collections import deque
from typing import NamedTuple

from iron.dataflow.checks.flow import Core, Flow
from iron.dataflow.checks.hardware import (
    INT32,
    LIMITS,
    MAX_HOST_BUFFERS,
    MAX_OFFSET,
    MAX_REPEAT,
    QUEUE_DEPTH,
    WORD,
)
from iron.dataflow.model import ObjectFifo, Rtp, RuntimeSequence, Transfer, Wait, WriteRtp
from iron.errors import DesignError

_SHIM = LIMITS["shim"]
_Values = dict[Core, tuple[int, ...]]


class _Queued(NamedTuple):
    bd: int
    end: int  # objects of the fifo, up to and including this transfer


class _Channel:
    """What the sequence knows of one shim DMA channel, counted in objects."""

    def __init__(self, fifo: ObjectFifo) -> None:
        self.fifo = fifo
        self.is_output = fifo.producer.kind != "shim"
        self.tile = fifo.consumers[0] if self.is_output else fifo.producer
        self.queued = 0
        self.in_flight: deque[_Queued] = deque()
        self.tokens: deque[int] = deque()

    def moved(self, objects: int) -> None:
        while self.in_flight and self.in_flight[0].end <= objects:
            self.in_flight.popleft()

    def error(self, message: str) -> DesignError:
        return DesignError(f"{self.tile}, fifo {self.fifo.name}: {message}")


def check_sequence(sequence: RuntimeSequence, flow: Flow) -> None:
    _check_arguments(sequence.arguments)
    values = _rtp_values(sequence, flow)
    channels = {name: _Channel(fifo) for name, fifo in flow.shim_fifos.items()}
    steps = [step for step in sequence.steps if not isinstance(step, WriteRtp)]
    totals = dict.fromkeys(channels, 0)
    for step in steps:
        if flow.shim_fifos.get(step.fifo.name) != step.fifo:
            raise DesignError(
                f"the image has no such fifo as {step.fifo.name} on a shim tile; use one it has"
            )
        if isinstance(step, Transfer):
            _check_transfer(step, channels[step.fifo.name], sequence.arguments)
            totals[step.fifo.name] += _objects(step)
    for core in flow.cores:
        _check_rounds(core, values[core], totals)
    for step in steps:
        if isinstance(step, Wait):
            _wait(channels[step.fifo.name], channels, flow, values)
        else:
            _queue(step, channels)
    _check_finished(list(channels.values()))


def _objects(transfer: Transfer) -> int:
    return transfer.repeat * transfer.length // transfer.fifo.nbytes


def _check_arguments(arguments: tuple[int, ...]) -> None:
    if len(arguments) > MAX_HOST_BUFFERS:
        raise DesignError(
            f"the runtime sequence has {len(arguments)} host buffers, but the limit is {MAX_HOST_BUFFERS}; "
            "pack two into one"
        )
    for number, nbytes in enumerate(arguments):
        if nbytes <= 0:
            raise DesignError(f"host buffer {number} has {nbytes} bytes, which XRT refuses; remove it")


def _rtp_values(sequence: RuntimeSequence, flow: Flow) -> _Values:
    buffers = {rtp.buffer for core in flow.cores for rtp in core.rtps}
    written: dict[Rtp, int] = {}
    started = False
    for step in sequence.steps:
        if not isinstance(step, WriteRtp):
            started = True
        elif step.rtp.buffer not in buffers or not 0 <= step.rtp.index < step.rtp.buffer.nbytes // WORD:
            raise _rtp_error(step.rtp, "is in no buffer that a loop reads; remove the write")
        elif started:
            raise _rtp_error(
                step.rtp, "is written when the core may be running; write it before any transfer"
            )
        elif not 0 <= step.value < INT32.stop:
            raise _rtp_error(step.rtp, f"must be from 0 to {INT32[-1]:,}, not {step.value:,}")
        else:
            written[step.rtp] = step.value
    try:
        return {core: tuple(written[rtp] for rtp in core.rtps) for core in flow.cores}
    except KeyError as error:
        raise _rtp_error(error.args[0], "is read but never written; write it before any transfer") from None


def _rtp_error(rtp: Rtp, message: str) -> DesignError:
    return DesignError(f"{rtp.buffer.tile}: RTP {rtp.buffer.name}[{rtp.index}] {message}")


def _check_transfer(transfer: Transfer, channel: _Channel, arguments: tuple[int, ...]) -> None:
    offset, length, nbytes = transfer.offset, transfer.length, transfer.fifo.nbytes
    if not 0 <= transfer.argument < len(arguments):
        raise channel.error(f"there is no host buffer {transfer.argument}; the sequence has {len(arguments)}")
    if not 0 <= transfer.bd < _SHIM.descriptors:
        raise channel.error(f"bd must be from 0 to {_SHIM.descriptors - 1}, not {transfer.bd}")
    if not 1 <= transfer.repeat <= MAX_REPEAT:
        raise channel.error(
            f"repeat must be from 1 to {MAX_REPEAT}, not {transfer.repeat}; use several transfers"
        )
    if length <= 0 or length % nbytes:
        raise channel.error(
            f"a transfer of {length:,} bytes is not a whole number of {nbytes:,}-byte objects, "
            "so it would hang; pad it"
        )
    if length > _SHIM.descriptor_bytes:
        raise channel.error(
            f"a transfer has {length:,} bytes, but the limit is {_SHIM.descriptor_bytes:,}; split the work"
        )
    if not 0 <= offset <= MAX_OFFSET or offset % WORD:
        raise channel.error(
            f"an offset must be a multiple of {WORD} from 0 to {MAX_OFFSET:,}, not {offset:,}"
        )
    if offset + length > arguments[transfer.argument]:
        raise channel.error(
            f"a transfer ends at byte {offset + length:,}, past the end of host buffer {transfer.argument}, "
            f"which has {arguments[transfer.argument]:,}; enlarge the buffer"
        )
    if channel.is_output and not transfer.token:
        raise channel.error("an output cannot be awaited without a token; set token=True and add a Wait")


def _check_rounds(core: Core, values: tuple[int, ...], totals: dict[str, int]) -> None:
    """Every core must stop between rounds, with all its fifos empty, for the next run starts from there."""
    ports = list(zip(core.ports, core.per_round(values), strict=True))
    ports.sort(key=lambda item: (not item[1], not item[0].is_output))  # the outputs set the rounds
    first, each = ports[0]
    rounds, rest = divmod(totals[first.shim.name], each)
    if rest:
        raise DesignError(
            f"{core.tile}: the sequence moves {totals[first.shim.name]:,} objects of fifo {first.shim.name}, "
            f"but a round has {each:,}, so the core would stop mid-round; move whole rounds"
        )
    for port, each in ports:
        moved, needed = totals[port.shim.name], rounds * each
        if moved != needed:
            kind = "output" if port.is_output else "input"
            raise DesignError(
                f"{core.tile}: too {'little' if moved < needed else 'much'} {kind} on fifo {port.shim.name}: "
                f"the sequence moves {moved:,} objects, but the {rounds:,} rounds of fifo {first.shim.name} "
                f"need {needed:,}; change the transfers or the loop counts"
            )


def _queue(transfer: Transfer, channels: dict[str, _Channel]) -> None:
    channel = channels[transfer.fifo.name]
    if len(channel.in_flight) == QUEUE_DEPTH:
        raise channel.error(
            f"{QUEUE_DEPTH + 1} transfers may be outstanding, but the queue holds {QUEUE_DEPTH} and drops "
            "the rest; first wait for an output that depends on the oldest"
        )
    for other in channels.values():
        if other.tile == channel.tile and any(queued.bd == transfer.bd for queued in other.in_flight):
            raise channel.error(
                f"bd {transfer.bd} is reused while a transfer of fifo {other.fifo.name} may be in flight on "
                "it; use another bd, or first wait for an output that depends on that transfer"
            )
    channel.queued += _objects(transfer)
    channel.in_flight.append(_Queued(transfer.bd, channel.queued))
    if transfer.token:
        channel.tokens.append(channel.queued)


def _wait(channel: _Channel, channels: dict[str, _Channel], flow: Flow, values: _Values) -> None:
    if not channel.tokens:
        raise channel.error("a wait has no token to wait for, so it would hang; set token=True on a transfer")
    objects = channel.tokens.popleft()
    channel.moved(objects)
    for core, number in flow.users[channel.fifo.name]:
        # An input has left the shim once all but the objects that fit on the way have been used.
        releases = objects if channel.is_output else max(0, objects - core.ports[number].slack)
        for port, acquired in zip(core.ports, core.acquired(values[core], number, releases), strict=True):
            other = channels[port.shim.name]
            needed = acquired - port.slack if port.is_output else acquired
            if needed > other.queued:
                raise channel.error(
                    f"a wait would hang: {core.tile} first needs {needed:,} objects of fifo "
                    f"{other.fifo.name} moved, and {other.queued:,} are queued; queue them before the wait"
                )
            if channel.is_output and not port.is_output:
                other.moved(acquired if port.is_last else acquired - 1)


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
