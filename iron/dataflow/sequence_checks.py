"""Checks that a runtime sequence fits its fields, finishes, and leaves the array as it found it.

aiecc accepts nearly all that is refused here. The hardware then hangs, or gives wrong data.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakSet

from iron.dataflow.device import (
    INT32,
    LIMITS,
    MAX_COUNT,
    MAX_HOST_BUFFERS,
    MAX_OFFSET,
    MAX_REPEAT,
    MAX_STRIDE,
    QUEUE_DEPTH,
    WORD,
    Tile,
)
from iron.dataflow.expression import Int
from iron.dataflow.model import Design, ObjectFifo, RuntimeSequence, Transfer, Wait
from iron.dataflow.query import is_linear, known, pattern, shim_of
from iron.dataflow.rounds import CoreFlow, Flow, Timeline, fifo_error, flow_of, timelines
from iron.errors import DesignError

_passed: WeakSet[Design] = WeakSet()


def check_step(design: Design) -> None:
    """Check one step of a plan as `check` does, but let it have any number of arguments."""
    if design not in _passed:
        check_sequence(design.sequence, flow_of(design.image))
        _passed.add(design)


def check(design: Design) -> None:
    """Raise DesignError unless the design fits the NPU and its runtime sequence can finish."""
    check_arguments(design.sequence.arguments)
    check_step(design)


_SHIM = LIMITS["shim"]


def check_arguments(sizes: Sequence[Int]) -> None:
    if (count := len(sizes)) > MAX_HOST_BUFFERS:
        raise DesignError(
            f"the runtime sequence has {count} host buffers, but the limit is {MAX_HOST_BUFFERS}; "
            "pack two into one"
        )
    for number, nbytes in enumerate(map(known, sizes)):
        if nbytes <= 0:
            raise DesignError(f"host buffer {number} has {nbytes} bytes, which XRT refuses; remove it")


def check_shape(transfer: Transfer) -> None:
    if fault := _shape_fault(transfer):
        raise fifo_error(transfer.fifo, fault)


def _shape_fault(transfer: Transfer) -> str | None:
    length, repeat = known(transfer.length), known(transfer.repeat)
    if not 1 <= repeat <= MAX_REPEAT:
        return f"repeat must be from 1 to {MAX_REPEAT}, not {repeat}; use several transfers"
    if length <= 0 or length % WORD:
        return f"a length must be a positive multiple of {WORD}, not {length:,}; pad it"
    if len(transfer.dims) > 2:
        return f"a transfer has {len(transfer.dims)} dims, but the limit is 2; use repeat and stride too"
    dims = [(known(count), stride) for count, stride in transfer.dims]
    for count, stride in (*dims, (repeat if transfer.stride else 1, transfer.stride)):
        if count < 1:
            return f"a count must be positive, not {count:,}; leave the transfer out"
        least = WORD if count > 1 else 0
        if stride % WORD or not least <= stride <= MAX_STRIDE:
            return f"a stride must be a multiple of {WORD} from {WORD} to {MAX_STRIDE:,}, not {stride:,}"
    if (nbytes := known(transfer.nbytes) // repeat) > _SHIM.descriptor_bytes:
        return f"a transfer has {nbytes:,} bytes, but the limit is {_SHIM.descriptor_bytes:,}; split the work"
    sizes, strides = pattern(transfer)
    if not is_linear(sizes, strides) and max(sizes[2:]) > MAX_COUNT:
        return (
            f"a strided transfer has {sizes[2]:,} runs of {sizes[3]:,} words, but the limit is "
            f"{MAX_COUNT:,} of each; use several transfers"
        )
    if any(known(word) not in INT32 for words in transfer.command for word in words):
        return f"a command's words must be int32, but are {transfer.command}"
    return None


def _place_fault(transfer: Transfer, arguments: tuple[int, ...]) -> str | None:
    offset, end = known(transfer.offset), known(transfer.end)
    if not 0 <= transfer.argument < len(arguments):
        return f"there is no host buffer {transfer.argument}; the sequence has {len(arguments)}"
    if not 0 <= transfer.bd < _SHIM.descriptors:
        return f"bd must be from 0 to {_SHIM.descriptors - 1}, not {transfer.bd}"
    if not 0 <= offset <= MAX_OFFSET or offset % WORD:
        return f"an offset must be a multiple of {WORD} from 0 to {MAX_OFFSET:,}, not {offset:,}"
    if end > arguments[transfer.argument]:
        return (
            f"a transfer ends at byte {end:,}, past the end of host buffer {transfer.argument}, "
            f"which has {arguments[transfer.argument]:,}; enlarge the buffer"
        )
    if transfer.is_output and not transfer.token:
        return "an output cannot be awaited without a token; set token=True and add a Wait"
    return None


class _Queued(NamedTuple):
    bd: int
    end: int  # bytes of the fifo, up to and including this transfer


class _ShimQueue:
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
    shapes = set()  # Most transfers differ from another only in their place.
    for step in sequence.steps:
        if (own := flow.shim_fifos.get(step.fifo.name)) is not step.fifo and own != step.fifo:
            raise DesignError(
                f"the image has no such fifo as {step.fifo.name} on a shim tile; use one it has"
            )
        if isinstance(step, Transfer):
            if (shape := (step.length, step.repeat, step.dims, step.stride, step.command)) not in shapes:
                check_shape(step)
                shapes.add(shape)
            if fault := _place_fault(step, arguments):
                raise fifo_error(step.fifo, fault)
    lines = timelines(sequence, flow)
    descriptors: dict[Tile, dict[int, str]] = defaultdict(dict)
    channels = {name: _ShimQueue(fifo, descriptors[shim_of(fifo)]) for name, fifo in flow.shim_fifos.items()}
    for step in sequence.steps:
        if isinstance(step, Wait):
            _wait(channels[step.fifo.name], channels, flow, lines)
        else:
            channels[step.fifo.name].queue(step)
    _check_finished(list(channels.values()))


def _wait(
    channel: _ShimQueue, channels: dict[str, _ShimQueue], flow: Flow, lines: dict[CoreFlow, Timeline]
) -> None:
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
                left_the_shim = -(-acquired // port.batch)
                if port.part < port.parts - 1:  # The later parts of the last object may not have.
                    left_the_shim -= 1
                other.moved(left_the_shim * other.fifo.nbytes)


def _check_finished(channels: list[_ShimQueue]) -> None:
    for channel in channels:
        if channel.tokens:
            raise channel.error("a transfer's token is never awaited, so the run would end early; add a Wait")
    for channel in channels:
        if channel.in_flight:
            raise channel.error(
                "an input may still be in flight when the run ends, as no awaited output depends on it; "
                "set token=True on it and add a Wait"
            )
