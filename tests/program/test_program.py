"""What a program computes, on every back end."""

import collections
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.folds import Fold, SumAndDifference
from support.host_designs import WORDS, words
from support.numerics import BF16, as_tuple, assert_identical, normal
from support.registry import each_operator, example

from iron import Array, Program
from iron.errors import DesignError, IronIndexError, IronTypeError, IronValueError
from iron.operators import ConvertFP8, DequantMX, QuantizeMX


def history(place, rows=9):
    """Appends x + bias + 1 at a position, and folds all rows up to it."""
    add, fold, bias = SumAndDifference(**place), Fold(**place), words(1, WORDS, seed=9)
    cache, calls = Array(words(rows, WORDS, seed=8)), []

    @Program
    def step(x, position):
        calls.append(position)
        add(x, bias, out=(cache[position : position + 1], Array.zeros(x.shape, x.dtype)[:]))
        return fold(cache[: position + 1])

    return step, cache, bias, calls


@each_operator
def test_every_operator_gives_in_a_program_what_it_gives_alone(operator, backend):
    op, inputs = example(operator, (5, 200), backend=backend)
    places = [i for i, each in enumerate(inputs) if isinstance(each, np.ndarray)]

    def function(arrays):
        return op(*(dict(enumerate(inputs)) | dict(zip(places, arrays, strict=True))).values())

    for program, arguments in [(function, [[inputs[i] for i in places]]), (lambda: op(*inputs), [])]:
        for result, expected in zip(
            as_tuple(Program(program)(*arguments)), as_tuple(op(*inputs)), strict=True
        ):
            assert_identical(result, expected)


def test_three_kinds_of_step_share_one_dispatch(anywhere):
    quantize, dequantize, widen = QuantizeMX(**anywhere), DequantMX(**anywhere), ConvertFP8("f32", **anywhere)

    def round_trip(x):
        return widen(dequantize(*quantize(x)), 0.5)

    program = Program(round_trip)
    for shape in [(3, 64), (41, 2080)]:
        x = normal(shape, BF16)
        assert_identical(program(x), round_trip(x))
        cost = program.cost(x)
        assert (cost.dispatches, cost.image_switches, cost.host_steps, len(program.mlir(x))) == (1, 0, 0, 1)


def test_an_int_argument_changes_without_recording_or_building(anywhere, monkeypatch):
    step, cache, bias, calls = history(anywhere)
    expected = cache.numpy()
    for position in (2, 0, 8, np.int64(3)):
        x = words(1, WORDS, seed=int(position))
        expected[position] = x + bias + 1
        assert_identical(step(x, position), Fold().reference(expected[: position + 1]))
        assert_identical(cache.numpy(), expected)
        monkeypatch.setattr("subprocess.Popen", lambda command, **_: pytest.fail(f"ran {command}"))
    assert len(calls) == 1


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("position", [9, -1, 1 << 40])
def test_an_index_out_of_range_changes_no_array(anywhere, position, first):
    step, cache, *_ = history(anywhere)
    x = words(1, WORDS)
    if not first:
        step(x, 0)
    before = cache.numpy()
    for use in (step, step.cost):
        with pytest.raises(
            IronValueError, match=rf"slice {position}:{position + 1} .* size 9|must fit an int32"
        ):
            use(x, position)
    assert_identical(cache.numpy(), before)
    assert step(x, 8).shape == (1, WORDS)


@pytest.mark.parametrize("width", [1, 3, 4, 64, 100])
def test_a_row_of_any_width_is_written_exactly(anywhere, width):
    op, cache = ConvertFP8("e4m3", **anywhere), Array(normal((5, width), BF16).astype("float8_e4m3fn"))
    append = Program(lambda x, row: op(x, out=cache[row]) is None)
    expected = cache.numpy()
    for row in (3, 0, 4):
        x = normal(width, BF16, seed=row + 1)
        append(x, row)
        expected[row] = op.reference(x)
        assert_identical(cache.numpy(), expected)
    assert append.cost(x, 0).host_steps == (width % 4 > 0)


def test_a_step_may_write_just_behind_what_it_reads(anywhere):
    op, data = SumAndDifference(**anywhere), words(4, 5)
    array = Array(data)
    Program(lambda: op(array[0], array[0], out=(array[1], array[3])))()
    data[1], data[3] = op.reference(data[0], data[0])
    assert_identical(array.numpy(), data)


def test_slices_reshapes_and_assignments(anywhere):
    op, x = SumAndDifference(**anywhere), words(4, 3, 10)

    def function(x, n):
        total, difference = op(x[:, 1:, :6].reshape(4, 12), x.reshape(4, 30)[:, 7:19])
        total[1] = difference[n]
        return {"rows": total[n:], "both": [difference[:, 2], x[n]], "n": 2 * n, "nothing": None}

    program = Program(function)
    for n in (0, 3):
        result, expected = program(x, n), function(x, n)
        assert (result["n"], result["nothing"]) == (2 * n, None)
        for a, b in zip(
            [result["rows"], *result["both"]], [expected["rows"], *expected["both"]], strict=True
        ):
            assert_identical(a, b)
        assert not np.shares_memory(result["both"][1], x)
    assert program.cost(x, 0).host_steps == 3


def test_results_are_of_the_kind_of_the_inputs(anywhere):
    op, x = ConvertFP8("f32", **anywhere), normal((2, 64), BF16)
    program, expected = Program(lambda x: op(op(x, 2.0)[1:], 2.0)), 4 * x[1:].astype(np.float32)
    assert torch.equal(program(torch.tensor(x.astype(np.float32)).bfloat16()), torch.tensor(expected))
    first, second = program(Array(x)), program(Array(-x))
    assert_identical(first.numpy(), expected)
    assert_identical(second.numpy(), -expected)


def test_arrays_as_arguments_may_differ_from_call_to_call(anywhere):
    op, data, calls = SumAndDifference(**anywhere), words(7, 2, WORDS), []
    arrays = [*map(Array, data)]

    @Program
    def mix(pair, into):
        calls.append(1)
        op(*pair, out=(into[0], into[1]))

    for a, b, c in [(0, 1, 2), (3, 2, 4), (4, 5, 6), (6, 0, 1), (1, 4, 3)]:
        mix((arrays[a][a % 2], arrays[b][1]), into=arrays[c])
        data[c] = op.reference(data[a][a % 2], data[b][1])
    assert_identical(np.stack(arrays), data)
    assert len(calls) == 1


def test_closed_over_arrays_are_constants_and_other_arguments_are_keys():
    op, bias = SumAndDifference(), words(WORDS)
    program = Program(lambda x, which: op(x, bias)[which == "difference"])
    x, before = words(WORDS, seed=1), bias.copy()
    assert_identical(program(x, "sum"), x + before + 1)
    bias[:] = 0
    assert_identical(program(x, "sum"), x + before + 1)
    program.clear()
    assert_identical(program(x, "difference"), x)


def test_programs_nest_and_may_be_methods():
    pair = collections.namedtuple("Pair", "total difference")

    class Layer:
        def __init__(self, seed):
            self.op, self.bias = SumAndDifference(), words(WORDS, seed=seed)

        @Program
        def forward(self, x):
            return pair(*self.op(x, self.bias))

    a, b, x = Layer(1), Layer(2), words(WORDS)
    both = Program(lambda x: b.forward(a.forward(x).total))
    assert_identical(both(x).difference, x + a.bias + 1 - b.bias)
    assert (both.cost(x).dispatches, a.forward.cost(x).dispatches) == (1, 1)


def test_threads_may_share_a_program(anywhere):
    op, fold = SumAndDifference(**anywhere), Fold(**anywhere)
    program = Program(lambda x, n: fold(op(*op(x, x))[0][:n]))

    def work(seed):
        x = words(40, WORDS, seed=seed)
        return np.array_equal(program(x, 1 + seed % 40), fold.reference((2 * x + 2)[: 1 + seed % 40]))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(600 if anywhere["backend"] == "cpu" else 24)))


ADD, STATE, KEPT = SumAndDifference(backend="cpu"), Array(words(4, WORDS)), []


def written_first(misuse):
    def function(x, n):
        ADD(x, x, out=(STATE[0], STATE[1]))
        return misuse(x, n)

    return function


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (
            lambda x, n: np.asarray(x),
            IronTypeError,
            "NumPy cannot be used on an Array while a program is traced",
        ),
        (lambda x, n: STATE.numpy(), IronTypeError, "NumPy cannot be used"),
        (lambda x, n: 2 * x, IronTypeError, "takes Arrays of bf16"),
        (lambda x, n: x if n == 0 else None, IronTypeError, "n is not known while a program is traced"),
        (lambda x, n: words(9, 2)[n:], IronTypeError, "It can bound a slice of an iron.Array"),
        (lambda x, n: ADD(STATE[:n], STATE[:n]), IronTypeError, "depends on a program's int argument"),
        (lambda x, n: Fold(backend="cpu")(STATE[: n - 2]), IronValueError, "must have a row, but has 0"),
        (lambda x, n: STATE[n + 2], IronIndexError, "index 4 is out of range"),
        (lambda x, n: SumAndDifference(backend="sim")(x, x), IronValueError, "is on sim for npu2.* on cpu"),
        (lambda x, n: SumAndDifference(backend="cpu", target="npu1")(x, x), IronValueError, "one back end"),
        (lambda x, n: ADD(STATE[2], STATE[2], out=(x, STATE[3])), IronValueError, "only to iron.Arrays"),
        (lambda x, n: ADD(x, x, out=tuple(words(2, WORDS))), IronTypeError, "`out` must be of iron.Arrays"),
        (lambda x, n: ADD(x, x, out=(STATE[2:], STATE[1])), IronValueError, "out must have shape"),
        (lambda x, n: {x}, IronTypeError, "returns Arrays.* got set"),
    ],
)
def test_misuse_gets_a_clear_error_and_changes_no_array(misuse, error, message):
    before = STATE.numpy()
    with pytest.raises(error, match=message):
        Program(written_first(misuse))(words(WORDS, seed=5), 2)
    assert_identical(STATE.numpy(), before)
    assert_identical(ADD(before, before)[1], 0 * before)


def test_an_array_cannot_leave_its_program_nor_enter_it_twice():
    x = words(WORDS)
    Program(lambda x: KEPT.append(ADD(x, x)[0]))(x)
    for use in (KEPT[0].numpy, lambda: ADD(KEPT[0], x), Program(lambda: ADD(KEPT[0], x))):
        with pytest.raises(IronValueError, match="kept beyond it"):
            use()
    with pytest.raises(IronValueError, match="also closes over it"):
        Program(lambda a: ADD(a[1], a[1], out=(STATE[1], STATE[2])))(STATE)
    with pytest.raises(IronTypeError, match="hashable"):
        Program(lambda x, options: x)(x, {1, 2})


@pytest.mark.parametrize("backend_name", ["sim", "npu"])
def test_a_program_too_large_for_the_npu_is_refused_at_once(chip, backend_name):
    op, state = SumAndDifference(backend=backend_name), Array(words(2, WORDS))
    huge = np.broadcast_to(np.uint32(0), (5 << 27,))

    @Program
    def program(small, large):
        op(small, small, out=(state[0], state[1]))
        return op(large, large)

    before = state.numpy()
    with pytest.raises(DesignError, match=r"too large for the NPU: 5,368,7.* its results and scratch"):
        program(words(WORDS), huge)
    assert_identical(state.numpy(), before)
    assert chip.counts["runs"] == 0
