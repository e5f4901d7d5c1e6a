"""Questions about an image or a runtime sequence, which the printer, the checks and the back ends share."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

from iron.dataflow.device import WORD, Tile
from iron.dataflow.expression import Expression, Int, evaluate
from iron.dataflow.model import (
    Call,
    Design,
    Image,
    Instruction,
    Kernel,
    KernelSource,
    Loop,
    ObjectFifo,
    Rtp,
    RuntimeSequence,
    Statement,
    Transfer,
    Worker,
)


def statements(body: tuple[Statement, ...]) -> Iterator[Statement]:
    """Yield every statement in the order it is written, each loop before its body."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop):
            yield from statements(statement.body)


def calls(image: Image) -> Iterator[Call]:
    return (s for worker in image.workers for s in statements(worker.body) if isinstance(s, Call))


def core_kernels(worker: Worker) -> list[Kernel]:
    return list(dict.fromkeys(s.kernel for s in statements(worker.body) if isinstance(s, Call)))


def rtps(body: tuple[Statement, ...]) -> tuple[Rtp, ...]:
    """List the run-time parameters that a body reads, in order of first use."""
    counts = (s.count for s in statements(body) if isinstance(s, Loop))
    return tuple(dict.fromkeys(count for count in counts if isinstance(count, Rtp)))


def ends(fifo: ObjectFifo) -> tuple[Tile, ...]:
    return (fifo.producer, *fifo.consumers)


def shim_of(fifo: ObjectFifo) -> Tile:
    """Return the shim of a fifo that begins or ends at one."""
    return fifo.producer if fifo.producer.kind == "shim" else fifo.consumers[0]


class Channel(NamedTuple):
    """A DMA channel of a shim."""

    column: int
    from_host: bool
    number: int


def shim_channels(image: Image) -> dict[str, Channel]:
    """Assign each shim fifo a channel. The printer pins these, so that the encoder need not ask aiecc."""
    used: Counter[tuple[int, bool]] = Counter()
    channels = {}
    for fifo in image.fifos:
        for tile in (tile for tile in ends(fifo) if tile.kind == "shim"):
            way = tile.column, tile == fifo.producer
            channels[fifo.name] = Channel(*way, used[way])
            used[way] += 1
    return channels


class Route(NamedTuple):
    """A core's objects are the part from `offset` of the objects of the fifo `shim`: one of `parts`.

    Or else each of those holds a `batch` of them.
    """

    shim: ObjectFifo
    offset: int = 0
    part: int = 0
    parts: int = 1
    batch: int = 1


def routes(image: Image) -> dict[str, Route]:
    """Find each fifo's way to or from its shim, by the fifo's name."""
    found = {fifo.name: Route(fifo) for fifo in image.fifos}
    for link in image.links:
        inward = link.inputs[0].producer.kind == "shim"
        (whole,), parts = (link.inputs, link.outputs) if inward else (link.outputs, link.inputs)
        batch = whole.nbytes // sum(part.nbytes for part in parts)
        for i, part in enumerate(parts):
            found[part.name] = Route(whole, sum(other.nbytes for other in parts[:i]), i, len(parts), batch)
    return found


def kernel_sources(image: Image) -> tuple[KernelSource, ...]:
    """List the object files that an image links, in order of first use."""
    return tuple(dict.fromkeys(call.kernel.source for call in calls(image)))


def object_name(source: KernelSource) -> str:
    """Name a source's object file, in the same way wherever the package is installed."""
    defines = "\0".join(f"{name}={value}" for name, value in sorted(source.defines, key=lambda d: d[0]))
    stem = re.sub(r"\W", "_", source.path.stem, flags=re.ASCII)
    return f"{stem}_{hashlib.sha256(defines.encode()).hexdigest()[:12]}.o"


Sizes = tuple[int, int, int, int]


def transfers(sequence: RuntimeSequence) -> Iterator[Transfer]:
    return (step for step in sequence.steps if isinstance(step, Transfer))


_written: WeakKeyDictionary[Design, frozenset[int]] = WeakKeyDictionary()


def written_arguments(design: Design) -> frozenset[int]:
    if design not in _written:
        _written[design] = frozenset(each.argument for each in transfers(design.sequence) if each.is_output)
    return _written[design]


def known(value: Int) -> int:
    """Return the value as an int. An Expression raises, so `bind` a sequence first."""
    return value if type(value) is int else value.__index__()


def pattern(transfer: Transfer) -> tuple[Sizes, Sizes]:
    """Return the sizes and the strides as a shim takes them: outermost first, and in words."""
    (n1, s1), (n2, s2) = (*transfer.dims, (1, 0), (1, 0))[:2]
    sizes = known(transfer.repeat), known(n2), known(n1), known(transfer.length) // WORD
    return sizes, (transfer.stride // WORD, s2 // WORD, s1 // WORD, 1)


def is_linear(sizes: Sizes, strides: Sizes) -> bool:
    (_, n2, n1, n0), (_, s2, s1, s0) = sizes, strides
    return s0 == 1 and (n1 == 1 or s1 == n0) and (n2 == 1 or s2 == n0 * n1)


def is_fixed(step: Instruction) -> bool:
    """Say whether the instruction is the same for all values of the parameters."""
    if isinstance(step, Transfer):
        values = [step.offset, step.length, step.repeat, *chain(*step.dims, *step.command)]
        return Expression not in map(type, values)
    return True


def bind_step(step: Instruction, values: Sequence[int]) -> Instruction:
    if is_fixed(step):
        return step
    assert isinstance(step, Transfer)
    offset, length, repeat = (evaluate(each, values) for each in (step.offset, step.length, step.repeat))
    dims = tuple([(evaluate(count, values), stride) for count, stride in step.dims])
    command = tuple([tuple([evaluate(word, values) for word in words]) for words in step.command])
    return Transfer(
        step.fifo, step.argument, offset, length, step.bd, repeat, step.token, dims, step.stride, command
    )


def relocated(steps: Sequence[Instruction], places: Sequence[tuple[int, Int]]) -> list[Instruction]:
    """Move each argument's transfers to its place, which is another argument and an offset in that."""
    moved: list[Instruction] = []
    for step in steps:
        if isinstance(step, Transfer):
            argument, start = places[step.argument]
            step = step.placed(argument, start + step.offset, step.bd)
        moved.append(step)
    return moved


def command_words(design: Design) -> dict[int, Int]:
    """Return the words of the argument that holds the commands, by offset. The rest of it is zeros."""
    commands = [transfer for transfer in transfers(design.sequence) if transfer.command]
    ways = routes(design.image).values() if commands else ()
    return {
        known(transfer.offset) + way.offset + WORD * i: word
        for transfer in commands
        for way in ways
        if way.shim.name == transfer.fifo.name
        for i, word in enumerate(transfer.command[way.part % len(transfer.command)])
    }


def bind(design: Design, values: Sequence[int]) -> Design:
    """Fill in these values of the parameters. A design that has none is returned as it is."""
    arguments, steps = design.sequence.arguments, design.sequence.steps
    if not values or (all(map(is_fixed, steps)) and not any(isinstance(a, Expression) for a in arguments)):
        return design
    sizes = tuple(evaluate(nbytes, values) for nbytes in arguments)
    return Design(design.image, RuntimeSequence(sizes, tuple(bind_step(step, values) for step in steps)))
