import cProfile
import pstats
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.designs import COPY, RTP, X, Y, drain, fill, linked, one_core, with_command, with_steps
from support.patterns import SOURCE, gemm, gemv

from iron.dataflow import Acquire, Kernel, Loop, Release, Transfer, Wait, check
from iron.dataflow.patterns.wiring import Grid, apply
from iron.dataflow.rounds import Flow
from iron.errors import DesignError

READ, WRITE = apply(Kernel("read", SOURCE), X), apply(Kernel("write", SOURCE), Y)
Z = replace(Y, name="z")
WAIT = Wait(Y)
HUGE = (1 << 40, 1 << 40)


def reducing(count, inputs):
    """The command asks for `count` inputs and gives one output, and the sequence sends `inputs`."""
    steps = [drain(), fill(bd=2, command=((count,),)), *([fill(inputs)] if inputs else []), WAIT]
    return with_command((Loop(RTP, READ), *WRITE), steps)


def fills(count):
    return [fill(bd=1 + i) for i in range(count)]


REFUSED = {
    "6 host buffers, but the limit is 5": one_core(arguments=(64,) * 6),
    "host buffer 2 has 0 bytes": one_core(arguments=(64, 64, 0)),
    "there is no host buffer 2": one_core([drain(), fill(argument=2), WAIT]),
    "no such fifo as z": one_core([drain(fifo=Z)]),
    r"shim tile \(0, 0\), fifo x: bd must be from 0 to 15, not 16": one_core([drain(), fill(bd=16), WAIT]),
    "repeat must be from 1 to 64, not 65": one_core([drain(65), fill(repeat=65), WAIT]),
    "96 bytes is not a whole number of 64-byte objects": one_core([drain(), fill(length=96), WAIT]),
    "length must be a positive multiple of 4, not 0": one_core([drain(0), fill(0), WAIT]),
    "length must be a positive multiple of 4, not 2": one_core([drain(), fill(length=2, repeat=32), WAIT]),
    "3 dims, but the limit is 2": one_core([drain(), fill(length=8, dims=((2, 16),) * 3), WAIT]),
    "count must be positive, not 0": one_core([drain(), fill(dims=((0, 64),)), WAIT]),
    "stride must be .* not 0$": one_core([drain(2), fill(dims=((2, 0),)), WAIT]),
    "stride must be .* not 66": one_core([drain(2), fill(dims=((2, 66),)), WAIT]),
    "stride must be .* not -64": one_core([drain(2), fill(offset=64, repeat=2, stride=-64), WAIT]),
    "stride must be .* not 4,194,308": one_core(
        [drain(2), fill(repeat=2, stride=(4 << 20) + 4), WAIT], arguments=HUGE
    ),
    "1,024 runs of 16 words": one_core([drain(1024), fill(dims=((1024, 128),)), WAIT]),
    "2 runs of 1,024 words": one_core([drain(128), fill(64, dims=((2, 8192),)), WAIT]),
    "ends at byte 192, past the end": one_core(
        [drain(2), fill(dims=((2, 128),)), WAIT], arguments=(128, 128)
    ),
    "limit is 17,179,869,180": one_core([drain(1 << 28), fill(1 << 28), WAIT], arguments=HUGE),
    "offset must be a multiple of 4 .* not 2$": one_core([drain(), fill(offset=2), WAIT]),
    "offset must be .* not -64": one_core([drain(), fill(offset=-64), WAIT]),
    "offset must be .* not 4,294,967,296": one_core([drain(), fill(offset=1 << 32), WAIT], arguments=HUGE),
    "ends at byte 68, past the end of host buffer 0": one_core(
        [drain(), fill(offset=4), WAIT], arguments=(64, 64)
    ),
    "output cannot be awaited without a token": one_core([drain(token=False), fill()]),
    "fifo y: a transfer's token is never awaited": one_core([drain(), fill()]),
    "fifo x: a transfer's token is never awaited": one_core([drain(), fill(token=True), WAIT]),
    "fifo x: a wait has no token": one_core([drain(), fill(), Wait(X), WAIT]),
    "fifo y: a wait has no token": one_core([drain(), fill(), WAIT, WAIT]),
    r"core tile \(0, 2\): too little input on fifo x: .* moves 2 .* need 3": one_core(
        [drain(3), fill(2), WAIT]
    ),
    "too much input on fifo x: .* moves 4 .* need 3": one_core([drain(3), fill(2, repeat=2), WAIT]),
    "too little input .* moves 4 .* need 5": reducing(4, 3),
    "too little output on fifo z": one_core([drain(), fill(), WAIT], fifos=(X, Y, Z)),
    "stop mid-round": one_core([drain(3), fill(1), WAIT], (*READ, Loop(2, WRITE))),
    "a wait would hang: .* needs 1 objects of fifo x": one_core([drain(), WAIT, fill()]),
    "a wait would hang: .* needs 7 objects of fifo z": one_core(
        [drain(9), fill(9), WAIT, drain(9, fifo=Z), Wait(Z)], fifos=(X, Y, Z)
    ),
    "a wait would hang: .* needs 5 objects of fifo y": one_core(
        [fill(9, token=True), Wait(X), drain(9), WAIT]
    ),
    "5 transfers may be outstanding, but the queue holds 4": one_core([drain(5), *fills(5), WAIT]),
    "bd 0 is reused while a transfer of fifo y": one_core([drain(), fill(bd=0), WAIT]),
    "bd 1 is reused while a transfer of fifo x": one_core([drain(), fill(2), WAIT, drain(2), fill(), WAIT]),
    "an input may still be in flight": one_core([drain(), fill(2), WAIT], (*READ, *WRITE, *READ)),
}

ACCEPTED = {
    "objects that straddle transfers": one_core([drain(3), fill(length=96, repeat=2), WAIT]),
    "dims of any size that are contiguous": one_core(
        [drain(4096), fill(dims=((2048, 64), (2, 1 << 17))), WAIT]
    ),
    "a full queue": one_core([drain(4), *fills(4), WAIT]),
    "the last bd and the most repeats": one_core([drain(64), fill(bd=15, repeat=64), WAIT]),
    "five host buffers": one_core(arguments=(64,) * 5),
    "a bd reused after its output": one_core([drain(), fill(), WAIT] * 6),
    "a bd reused after its own token": one_core([drain(2), fill(token=True), Wait(X), fill(), WAIT]),
    "a last input that is awaited": one_core(
        [drain(), fill(2, token=True), WAIT, Wait(X)], (*READ, *WRITE, *READ)
    ),
    "a loop of no turns": reducing(0, 0),
    "a second output that fits its fifo": one_core(
        [drain(2), fill(2), WAIT, drain(2, fifo=Z), Wait(Z)], fifos=(X, Y, Z)
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_sequence_that_would_go_wrong_is_refused(message):
    with pytest.raises(DesignError, match=message):
        check(REFUSED[message])


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_sound_sequence_passes(name):
    check(ACCEPTED[name])


def test_objects_are_counted_through_links():
    design = linked(4)
    out, into, wait = design.sequence.steps
    with pytest.raises(DesignError, match="too much input on fifo f0"):
        check(with_steps(design, (out, replace(into, repeat=2), wait)))
    with pytest.raises(DesignError, match="not a whole number of 256-byte objects"):
        check(with_steps(design, (out, replace(into, length=64), wait)))


@pytest.mark.parametrize("pattern", [gemv, gemm])
def test_no_step_of_a_pattern_can_be_dropped_or_miscounted(pattern):
    design = pattern(Grid("npu1", 2, 2), rounds=200)
    check(design)
    steps = design.sequence.steps
    for i, step in enumerate(steps):
        changes = [()]
        if isinstance(step, Transfer):
            changes.append((replace(step, length=step.length - step.fifo.nbytes),))
        for change in changes:
            with pytest.raises(DesignError):
                check(with_steps(design, (*steps[:i], *change, *steps[i + 1 :])))


def test_a_matmul_needs_its_waits_between_batches():
    design = gemv(Grid("npu2", 2, 4), rounds=260)
    with pytest.raises(DesignError, match="the queue holds 4"):
        check(with_steps(design, sorted(design.sequence.steps, key=lambda step: isinstance(step, Wait))))


@pytest.mark.parametrize("design", [lambda n: reducing(n, n), lambda n: one_core([drain(n), fill(n), WAIT])])
def test_the_work_does_not_grow_with_the_counts(design):
    def python_calls(count):
        with cProfile.Profile() as profile:
            check(design(count))
        return pstats.Stats(profile).total_calls

    assert python_calls(8191) < 2 * python_calls(3)


def blocks(inner):
    loop = st.builds(lambda count, body: (Loop(count, body),), st.sampled_from([1, 2, 3, RTP]), inner)
    return st.lists(inner | loop, min_size=1, max_size=3).map(lambda parts: sum(parts, ()))


def unrolled(body, value):
    for statement in body:
        if isinstance(statement, Loop):
            yield from list(unrolled(statement.body, value)) * (
                value if statement.count == RTP else statement.count
            )
        else:
            yield statement


@settings(max_examples=100)
@given(
    st.recursive(st.sampled_from([READ, WRITE, apply(COPY, X, Y)]), blocks, max_leaves=8),
    st.integers(0, 3),
    st.integers(1, 30),
)
def test_counting_by_division_agrees_with_running_the_body(middle, value, releases):
    body = (*READ, *middle, *WRITE)
    (core,) = Flow(one_core(body=body, buffers=[RTP.buffer]).image).cores
    run = list(unrolled(body, value)) * releases
    stop = [i for i, statement in enumerate(run) if statement == Release(Y)][releases - 1]
    expected = (run[:stop].count(Acquire(X)), run[:stop].count(Acquire(Y)))
    assert core.acquired((value,), 1, releases) == expected
