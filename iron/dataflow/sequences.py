"""Questions about a runtime sequence, and filling in its run-time parameters."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from iron.dataflow.expression import Expression, Int, evaluate
from iron.dataflow.model import Design, RuntimeSequence, Step, Transfer
from iron.dataflow.query import routes

WORD = 4
Sizes = tuple[int, int, int, int]


def transfers(sequence: RuntimeSequence) -> Iterator[Transfer]:
    return (step for step in sequence.steps if isinstance(step, Transfer))


def written_arguments(sequence: RuntimeSequence) -> set[int]:
    return {transfer.argument for transfer in transfers(sequence) if transfer.is_output}


def known(value: Int) -> int:
    """For sequences that have been through `bind`. An Expression raises."""
    return value if type(value) is int else value.__index__()


def pattern(transfer: Transfer) -> tuple[Sizes, Sizes]:
    """The sizes and the strides as a shim takes them: outermost first, and in words."""
    (n1, s1), (n2, s2) = (*transfer.dims, (1, 0), (1, 0))[:2]
    sizes = known(transfer.repeat), known(n2), known(n1), known(transfer.length) // WORD
    return sizes, (transfer.stride // WORD, s2 // WORD, s1 // WORD, 1)


def is_linear(sizes: Sizes, strides: Sizes) -> bool:
    (_, n2, n1, n0), (_, s2, s1, s0) = sizes, strides
    return s0 == 1 and (n1 == 1 or s1 == n0) and (n2 == 1 or s2 == n0 * n1)


def is_fixed(step: Step) -> bool:
    """Is it the same for all values of the parameters?"""
    if isinstance(step, Transfer):
        counts = (step.offset, step.length, step.repeat, *(count for count, _ in step.dims))
        return not any(isinstance(value, Expression) for part in (counts, *step.command) for value in part)
    return True


def bind_step(step: Step, values: Sequence[int]) -> Step:
    if is_fixed(step):
        return step
    assert isinstance(step, Transfer)
    return replace(
        step,
        offset=evaluate(step.offset, values),
        length=evaluate(step.length, values),
        repeat=evaluate(step.repeat, values),
        dims=tuple((evaluate(count, values), stride) for count, stride in step.dims),
        command=tuple(tuple(evaluate(word, values) for word in words) for words in step.command),
    )


def command_words(design: Design) -> dict[int, Int]:
    """What the host must put in the argument that holds the commands, by offset. The rest is zeros."""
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
    """The design for these values of the parameters; itself, if it has none."""
    arguments, steps = design.sequence.arguments, design.sequence.steps
    if not values or (all(map(is_fixed, steps)) and not any(isinstance(a, Expression) for a in arguments)):
        return design
    sizes = tuple(evaluate(nbytes, values) for nbytes in arguments)
    return Design(design.image, RuntimeSequence(sizes, tuple(bind_step(step, values) for step in steps)))
