"""How a program's steps are placed, ordered and joined."""

import numpy as np
import pytest
from support.folds import Fold, SumAndDifference
from support.host_designs import WORDS, words
from support.numerics import BF16, assert_identical, normal

from iron import Array, Program
from iron.backends.host import cpu, profile
from iron.dataflow import Transfer, Wait
from iron.operators import ConvertFP8, QuantizeMX, UnpackInt
from iron.program import dispatch


def chain(op, count):
    def function(x):
        for _ in range(count):
            x, _ = op(x, x)
        return x

    return Program(function)


def test_cpu_makes_one_native_call_even_with_host_steps(monkeypatch):
    calls, run = [], cpu._executor()
    monkeypatch.setattr(cpu, "_executor", lambda: lambda *arguments: calls.append(1) or run(*arguments))
    op, x = SumAndDifference(backend="cpu"), words(8, 9)
    program = Program(lambda x: op(op(x, x)[0][:, 1:], x[:, :8])[1])
    assert_identical(program(x), (2 * x + 1)[:, 1:] - x[:, :8])
    assert (len(calls), program.cost(x).host_steps, program.cost(x).dispatches) == (1, 2, 2)


def test_scratch_does_not_grow_with_the_steps():
    op, x = SumAndDifference(), words(1 << 14)
    short, long = (sum(chain(op, count).designs(x)[0].sequence.arguments) for count in (3, 40))
    assert short == long <= 5 * x.nbytes


def test_what_nobody_reads_is_not_computed():
    op, x = SumAndDifference(), words(1 << 12)
    assert Program(lambda x: [op(x, x), op(x, x)][0]).cost(x).dram_bytes == 4 * x.nbytes
    assert Program(lambda x: [op(x, x), x][1]).cost(x).dispatches == 0


def test_host_steps_do_not_split_a_dispatch_when_they_can_go_before_or_after():
    op, x, state = SumAndDifference(), words(4, 32), Array(words(4, 32))

    @Program
    def program(x):
        state[:, :16] = total = op(x[:2].reshape(4, 16), x[2:].reshape(4, 16))[0]
        return op(total, x[:, 16:])

    assert [step.dispatch for step in program.cost(x).steps] == [None, 1, 1, None]


def test_units_that_do_not_fit_together_take_turns():
    place = {"backend": "sim", "target": "npu1"}
    quantize, narrow = QuantizeMX(**place), ConvertFP8("e4m3", **place)
    unpack = UnpackInt(num_aie_columns=4, num_channels=2, **place)
    add = SumAndDifference(num_aie_columns=4, **place)

    def function(x):
        for _ in range(2):
            x = narrow(quantize(unpack(add(x, x)[0]).view(BF16))[0])
            x = x.view(np.uint32)
        return x

    x, program = words(4, 64), Program(function)
    with profile() as runs:
        result = program(x)
    assert_identical(result, function(x))
    cost = program.cost(x)
    assert (cost.dispatches, cost.image_switches, len(program.mlir(x))) == (4, 4, 2)
    assert cost.dram_bytes == sum(run.dram_read + run.dram_written for run in runs)


def test_the_image_does_not_depend_on_the_shapes():
    op, fold = SumAndDifference(), Fold()
    program = Program(lambda x, y: (op(x, x), fold(y)))
    shapes = [(1, 5000), (5000, 1)]
    assert len({program.designs(words(a, WORDS), words(b, WORDS))[0].image for a, b in shapes}) == 1


def test_constants_are_queued_before_the_last_step_of_their_unit_is_awaited(anywhere):
    fold, op, weights = Fold(**anywhere), SumAndDifference(**anywhere), words(3, 50, WORDS)

    def function(x):
        for each in weights:
            x, _ = op(x, fold(each))
        return x

    x, program = words(1, WORDS, seed=1), Program(function)
    assert_identical(program(x), function(x))
    steps = program.designs(x)[0].sequence.steps
    order = "".join(
        "w" if isinstance(step, Wait) else "x"
        for step in steps
        if step.fifo.name.endswith("_y_0" if isinstance(step, Wait) else "_x_0")
        and isinstance(step, Transfer | Wait)
    )
    assert order == "xxwxww"


def test_a_long_program_is_cut_before_the_watchdog_would_end_it(anywhere, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_INSTRUCTIONS", 20)
    program, x = chain(SumAndDifference(**anywhere), 7), words(WORDS)
    assert_identical(program(x), 128 * x + 127)
    assert (program.cost(x).dispatches, program.cost(x).image_switches) == (3, 0)
    monkeypatch.undo()
    large = np.broadcast_to(np.uint32(0), (1 << 26,))
    cost = chain(SumAndDifference(target="npu1"), 40).cost(large)
    assert cost.dram_bytes / 15.4e9 > 2 and cost.dram_bytes / 15.4e9 / cost.dispatches < 1


def test_the_cost_is_a_table_of_the_steps():
    quantize, narrow, x = QuantizeMX(), ConvertFP8("e5m2"), normal((512, 2048), BF16)
    cost = Program(lambda x: (quantize(x), narrow(x), narrow(x, 2.0))).cost(x)
    header, first, second, dispatches, switches, total, counts, note = str(cost).splitlines()
    assert "Modelled" in header and "Modelled for npu2" in note
    assert first.split()[:2] == ["QuantizeMX", "quantize_mx,"] and " 2  " in second
    assert f"{cost.dram_bytes:,}" in total and counts == "Dispatches: 1. Image switches: 0. Host steps: 0."
    assert dispatches.split() == ["Dispatches", "1", "110.0"]
    assert switches.split() == ["Image", "switches", "0", "0.0"]
    assert 9 * x.size <= cost.dram_bytes < 9.1 * x.size
    assert cost.seconds > 110e-6 + cost.dram_bytes / 55e9


@pytest.mark.parametrize(("cores", "limit"), [(1, "compute"), (8, "DRAM")])
def test_an_operators_cost_charges_twice_the_cycles_that_sim_counts(cores, limit):
    op, x = (
        QuantizeMX(backend="sim", num_aie_columns=cores, num_channels=1 + (cores > 1)),
        normal((64, 4096), BF16),
    )
    with profile() as runs:
        op(x)
    (step,), cycles = op.cost(x).steps, max(core.cycles for core in runs[0].cores.values())
    assert step.limit == limit
    assert step.seconds == pytest.approx(max(2 * cycles / 1.8e9, step.dram_bytes / 55e9), rel=0.02)
