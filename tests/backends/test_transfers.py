"""Strided transfers and commands give the same bytes on cpu and sim, and sim sees races in DRAM."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commanded import commands_of, folded, folds
from support.host_designs import OBJECT, WORDS, run_design, unary_design, words

from iron.backends.host import CpuBackend, SimBackend
from iron.dataflow import Design, RuntimeSequence, Transfer, Wait
from iron.dataflow.patterns.script import Script, numbered
from iron.dataflow.patterns.wiring import Grid
from iron.errors import SimulationError

HOSTS = {"cpu": CpuBackend(), "sim": SimBackend()}
each_host = pytest.mark.parametrize("host", HOSTS.values(), ids=HOSTS)


def copier(channels):
    design = unary_design("copy", grid=Grid("npu2", 1, channels))
    out, into, _ = design.sequence.steps
    return design.image, into.fifo, out.fifo


@each_host
@settings(max_examples=60, deadline=None)
@given(
    channels=st.integers(1, 3),
    length=st.integers(1, 40),
    counts=st.tuples(*[st.integers(1, 4)] * 3),
    gaps=st.tuples(*[st.integers(0, 9)] * 3),
    scatter=st.booleans(),
    cut=st.integers(0, 70),
)
def test_strides_are_numpys(host, channels, length, counts, gaps, scatter, cut):
    image, x, y = copier(channels)
    strides, reach = [], length
    for count, gap in zip(counts, gaps, strict=True):
        strides.append(reach + gap)
        reach += (count - 1) * strides[-1]
    places = 3 + np.lib.stride_tricks.as_strided(
        np.arange(reach), (*counts[::-1], length), (*(8 * s for s in strides[::-1]), 8)
    ).reshape(-1)
    total = -(-places.size // (channels * WORDS)) * channels * WORDS
    strided, plain = ((y, 1), (x, 0)) if scatter else ((x, 0), (y, 1))
    script, dims = Script(), [(count, 4 * stride) for count, stride in zip(counts, strides, strict=True)]
    script.send(*strided, 12, 4 * length, dims[:2], *dims[2])
    if rest := total - places.size:  # completes the last object
        script.send(*strided, 4 * (3 + reach), 4 * rest)
        places = np.concatenate([places, 3 + reach + np.arange(rest)])
    script.send(*plain, 0, 4 * total)
    design = Design(image, script.sequence(2))
    source, result = (words(nbytes // 4, seed=i) for i, nbytes in enumerate(design.sequence.arguments))
    expected, short = result.copy(), slice(max(places[-1] + 1 - cut, 0))
    if scatter:
        expected[places] = source
        expected[short.stop :] = result[short.stop :]
        run_design(host, design, [source, result[short]])
    else:
        expected[:] = np.where(places < short.stop, source[places], 0)
        run_design(host, design, [source[short], result])
    np.testing.assert_array_equal(result, expected)


@each_host
@pytest.mark.parametrize("jobs", [[(3, 2)], [(1, 9), (4, 1), (2, 2)]])
def test_each_core_follows_its_own_command(host, jobs):
    design = folds(Grid("npu1", 3, 2), jobs)
    x, y = (words(nbytes // 4) for nbytes in design.sequence.arguments[:2])
    run_design(host, design, [x, y, commands_of(design)])
    np.testing.assert_array_equal(y.reshape(-1, WORDS), folded(x, 2, jobs))


@each_host
def test_a_link_passes_on_a_batch_as_several_objects(host):
    jobs = [(9, 5), (1, 3)]  # the first goes round the memory tile's ring twice
    design = folds(Grid("npu1", 2, 2), jobs, batch=3)
    x, y = (words(nbytes // 4) for nbytes in design.sequence.arguments[:2])
    run_design(host, design, [x, y, commands_of(design)])
    np.testing.assert_array_equal(y.reshape(-1, WORDS), folded(x, 2, jobs))


def through_one_buffer(*moves):
    """Each move is (from, to) in objects, or None for a wait."""
    (image, x, y), steps = copier(1), []
    for move in moves:
        if move:
            steps += [Transfer(y, 0, move[1] * OBJECT, OBJECT, 0, token=True)]
        steps += [Transfer(x, 0, move[0] * OBJECT, OBJECT, 0)] if move else [Wait(y)]
    data = words(4, WORDS)
    before = data.copy()
    run_design(HOSTS["sim"], Design(image, RuntimeSequence((data.nbytes,), tuple(numbered(steps)))), [data])
    return before, data


def test_sim_lets_a_step_read_what_an_awaited_one_wrote():
    before, after = through_one_buffer((0, 1), None, (1, 2), None, (3, 0), None)
    np.testing.assert_array_equal(after, before[[3, 0, 0, 3]])


@pytest.mark.parametrize(
    ("moves", "message"),
    [
        (
            [(0, 1), (1, 2), None, None],
            "reads bytes whose writer was not awaited, at byte 64 of host buffer 0",
        ),
        ([(0, 1), (0, 2), None, (2, 3), None, None], "reads bytes whose writer was not awaited, at byte 128"),
        ([(0, 1), (2, 0), None, None], "overwrites bytes that are still being read, at byte 0"),
    ],
)
def test_sim_sees_races_in_dram(moves, message):
    with pytest.raises(SimulationError, match=message):
        through_one_buffer(*moves)
