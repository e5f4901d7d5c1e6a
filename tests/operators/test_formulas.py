"""NumPy's arithmetic on Arrays. Each function, on NumPy's own float64, is its own reference."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.fake_machine import machine as machine
from support.manual import snippets
from support.numerics import BF16, assert_identical, normal
from support.places import anywhere as anywhere

from iron import Array, Program, QuantizedWeight
from iron.errors import DeviceError, IronError, IronTypeError, IronValueError
from iron.operators import (
    GELU,
    Add,
    DynamicInt8Matmul,
    LayerNorm,
    QuantizeI8,
    RMSNorm,
    Softmax,
    WeightOnlyMatmul,
)
from iron.operators.formula import trials
from iron.operators.rows.interpreter import Opcode
from iron.program import Profile, deferred

F16, F32 = np.dtype(np.float16), np.dtype(np.float32)


def wide(value):
    return value.astype(np.float64) if isinstance(value, np.ndarray) and value.dtype != bool else value


def assert_close(result, exact, share=2**-10):
    assert result.shape == exact.shape
    share += {BF16: 2**-8, F16: 2**-11}.get(result.dtype, 0)
    assert np.linalg.norm(result.astype(np.float64) - exact) <= share * np.linalg.norm(
        exact.astype(np.float64)
    )


def check(function, *inputs, steps=None, host_steps=0, share=2**-10, **place):
    program = Program(function, **place)
    results, expected = program(*inputs), function(*map(wide, inputs))
    pairs = zip(results, expected, strict=True) if isinstance(results, tuple) else [(results, expected)]
    for result, exact in pairs:
        assert_close(result, np.asarray(exact), share)
    plan = program.plan(*inputs)
    assert len(plan.steps) - len(plan.core_steps) == host_steps
    assert steps in (None, len(plan.core_steps)), str(plan)
    return results


def layer_norm(x, gamma, beta):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gamma + beta


def values(*shape, dtype=F32, seed=0):
    return normal(shape, dtype, seed=seed + sum(shape))


@pytest.mark.parametrize(
    "shape", [(1,), (1, 1), (5, 3), (3, 7, 33), (1, 2048), (300, 100), (2100, 6), (9, 3001)]
)
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_chain_with_reductions_is_one_step(place, shape, dtype):
    x, gamma, beta = (
        values(*shape, dtype=dtype),
        values(shape[-1], dtype=dtype),
        values(shape[-1], dtype=dtype, seed=1),
    )
    assert check(layer_norm, x, gamma, beta, steps=1, **place).dtype == dtype


@pytest.mark.parametrize("width", [37, 576, 3001])
def test_a_rows_bits_do_not_depend_on_the_rows_beside_it(place, width):
    program, x = Program(lambda x: layer_norm(x, 1, 0), **place), values(45, width)
    together = program(x)
    for rows in (slice(7, 8), slice(30, 38)):
        assert_identical(program(x[rows]), together[rows])


@pytest.mark.parametrize("width", [8192, 20001])
def test_columns_too_wide_to_hold_are_streamed(place, width):
    check(layer_norm, values(3, width, dtype=BF16), values(width, dtype=BF16), values(width, seed=1), **place)


@pytest.mark.parametrize(
    "other", [(), (1,), (10,), (6, 10), (6, 1), (5, 6, 1), (5, 1, 1), (1, 1, 1), (5, 6, 10), (2, 1, 1, 1)]
)
def test_broadcasting_follows_numpy(place, other):
    x, y = values(5, 6, 10, dtype=F16), values(*other, dtype=BF16)
    check(lambda x, y: (x - y) * y + x.max(-1, keepdims=True), x, np.asarray(y), **place)
    check(lambda x: np.maximum(wide(y), x), x, **place)


def test_the_host_repeats_along_an_axis_in_the_middle(place):
    check(lambda x, y: x * (y + 1), values(5, 6, 10), values(5, 1, 10), host_steps=1, **place)


def test_slices_are_read_as_they_lie(place):
    x = values(70, 4, 96, dtype=BF16)
    check(lambda x: x[..., :32] * np.tanh(x[..., 32:64]), x, steps=1, **place)
    check(lambda x: (x[:, 1:3] - x[:, 1:3].mean(-1, keepdims=True)) * x[0, 0], x, steps=1, **place)
    check(lambda x: x[..., :32] * x[..., 32:64] + x[..., 64:], x, **place)
    check(lambda x: (2 * x)[1:, 1] + 1, x, steps=2, **place)
    check(lambda x: x.swapaxes(1, 2) + 1, x, host_steps=1, **place)


def test_more_inputs_than_channels(place):
    small = [values(3, 500, seed=seed) for seed in range(12)]
    check(lambda a, b, c: np.where(a > 0, b, c), *small[:3], steps=1, **place)
    check(lambda *terms: sum(terms), *small, **place)
    large = [values(260, 1024, dtype=BF16, seed=seed) for seed in range(3)]
    check(lambda a, b, c: np.tanh(a * b) + c, *large, steps=2, **place)


def test_masks(place):
    def masked_softmax(x, mask):
        weights = np.exp(np.where(mask, x, -np.inf) - x.max(-1, keepdims=True))
        return (
            weights / weights.sum(-1, keepdims=True),
            (mask & ~(x > 1)).sum(-1),
            mask | (x == x.min(-1)[:, None]),
        )

    for shape in [(37, 51), (2, 30001)]:
        results = check(masked_softmax, values(*shape), values(*shape, seed=1) > 0, **place)
        assert [each.dtype for each in results] == [F32, F32, bool]


def test_rows_of_two_lengths_in_one_formula(place):
    def function(x):
        heads = x.reshape(6, 4, 8)
        heads = heads / np.abs(heads).max(-1, keepdims=True)
        return (heads.reshape(6, 32) - x.mean(-1, keepdims=True)).sum(-1).max(-1) + x

    check(function, values(6, 32), **place)


def test_a_formula_too_long_for_one_step_becomes_several(place):
    def long(x):
        for i in range(60):
            x = 0.9 * x + np.tanh(x + i / 100) / 10
        return x

    check(long, values(2, 70), share=2**-8, **place)
    cost = Program(long).cost(values(2, 70))
    assert (cost.dispatches, cost.image_switches, cost.host_steps) == (1, 0, 0)
    assert 3 < len(Program(long).plan(values(2, 70)).steps) < 15


def random_formula(seed):
    """Make a function of well-conditioned steps, which share their results at random."""
    chance = random.Random(seed)
    steps = [
        lambda a, b: a + b,
        lambda a, b: a - 0.5 * b,
        lambda a, b: a * np.tanh(b),
        lambda a, b: a / (1 + abs(b)),
        lambda a, b: np.sqrt(a * a + 1) + b,
        lambda a, b: np.log(1 + np.exp(np.clip(a, -9, 9))) - b,
        lambda a, b: np.maximum(a, -b),
        lambda a, b: np.where(a < 0, 0.1 * a, a) + b,
        lambda a, b: a - b.mean(-1, keepdims=True),
        lambda a, b: a + b.min(-1)[..., None],
        lambda a, b: a * (1 + (b**2).sum(-1, keepdims=True)) ** -0.25,
        lambda a, b: a.max(-1, keepdims=True) + 2 ** np.minimum(b, 1),
    ]
    recipe = [(chance.choice(steps), chance.random(), chance.random()) for _ in range(chance.randint(1, 20))]

    def function(*inputs):
        known = [each if each.dtype == np.float64 else each.astype(F32) for each in inputs]
        for step, a, b in recipe:
            known.append(step(known[int(a**0.3 * len(known))], known[int(b * len(known))]))
        return known[-1] + known[0], known[-2]

    rows, width = chance.choice([1, 3, 40, 300]), chance.choice([1, 7, 64, 130, 1500])
    shapes = [(rows, width), *chance.choices([(rows, width), (width,), (rows, 1), (1,)], k=3)]
    dtypes = chance.choices([BF16, F16, F32], k=4)
    return function, [
        values(*s, dtype=d, seed=i) for i, (s, d) in enumerate(zip(shapes, dtypes, strict=True))
    ]


@pytest.mark.first(8)
@pytest.mark.parametrize("seed", range(40))
def test_random_formulas(place, seed):
    function, inputs = random_formula(seed)
    check(function, *inputs, share=2**-8, **place)


def test_the_result_has_the_widest_dtype_of_its_arrays_and_is_rounded_once():
    x, y = values(4, 64, dtype=BF16), values(4, 64, dtype=F16)
    program = Program(
        lambda x, y: (x * np.float64(2) + 1, y / 3, x + y, x + np.ones(64), x > y, (x + 1000) - 1000)
    )
    results = program(x, y)
    assert [each.dtype for each in results] == [BF16, F16, F32, F32, bool, BF16]
    assert np.abs(wide(results[-1]) - wide(x)).max() < 2**-12
    assert isinstance(Program(lambda x: x * torch.ones(64))(torch.ones(64)), torch.Tensor)
    assert Program(lambda x: (x + 1, x.sum(-1)))(np.ones((3, 0), F32))[1].tolist() == [0, 0, 0]


def test_numbers_change_without_a_new_trace(place):
    x, traces = values(3, 40), []

    def function(x, cap, n):
        traces.append(1)
        return cap * np.tanh(x / cap) + n

    program = Program(function, **place)
    for cap, n in [(30.0, 1), (0.5, -4), (2.0, 0)]:
        assert_close(program(x, cap, n), cap * np.tanh(wide(x) / cap) + n)
    assert program.cost(x, 3.0, 2).seconds > 0
    assert len(traces) == 1


def test_writes_keep_their_order(place):
    add, x = Add("f32", **place), values(4, 64)

    def function(x, a, b, n):
        old_a, old_b = a * 2, b + 1
        a[...] = old_b
        b[n] = old_a[0] - b[0]
        a += x
        h = add(x, x)
        before = h - 1
        h *= a
        h -= 1
        kept = x * 3
        kept[1:] = before[:3]
        return old_a + 0, h + before, kept, h

    arrays = [values(4, 64, seed=seed) for seed in (1, 2)]
    on_device = [*map(Array, arrays)]
    program = Program(function)
    for n in (2, 0):
        results, expected = program(x, *on_device, n), function(x, *arrays, n)
        for result, exact in zip([*results, *on_device], [*expected, *arrays], strict=True):
            assert_close(result.numpy(), exact)


def test_a_formula_writes_state_with_no_host_step(place):
    state, x = Array.zeros((5, 64), F32), values(64)

    def function(x, n):
        state[n] += 2 * x

    program = Program(function, **place)
    for n in (1, 3, 1):
        program(x, n)
    assert_close(state.numpy(), np.outer([0, 4, 0, 2, 0], x))
    assert len(program.plan(x, 0).core_steps) == 2


def test_formulas_share_the_rows_units_inputs(anywhere):
    place = anywhere
    norm, gelu, quantize = RMSNorm(**place), GELU(**place), QuantizeI8(group_size=32, **place)
    x, gamma = values(70, 1024, dtype=BF16), values(1024, dtype=BF16)

    def function(x):
        y = gelu(norm(x * 2 + gamma, gamma))
        return quantize(y - y.mean(-1, keepdims=True))

    y = gelu(norm(Program(lambda x: x * 2 + gamma, **place)(x), gamma))
    expected = quantize(Program(lambda y: y - y.mean(-1, keepdims=True), **place)(y))
    for result, alone in zip(Program(function)(x), expected, strict=True):
        assert_identical(result, alone)
    cost = Program(function).cost(x)
    assert (cost.dispatches, cost.image_switches, cost.host_steps) == (1, 0, 0)


@pytest.mark.parametrize("operator", [WeightOnlyMatmul, DynamicInt8Matmul])
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.first(1)
def test_a_formula_a_matmul_and_a_lora_are_one_dispatch(place, operator, dtype):
    weight = QuantizedWeight.quantize(values(256, 512) / 20, "int4", group_size=32)
    matmul = operator(**place) if operator is WeightOnlyMatmul else operator(32, **place)
    packed, dense = matmul.repack(weight), weight.dequantize().astype(np.float64)
    a, b, gamma = values(512, 16) / 20, values(16, 256) / 4, values(256)

    def block(x, product):
        h = product(x) + 0.5 * ((x @ a) @ b)
        h = 30 * np.tanh(h / 30)
        return h / np.sqrt((h * h).mean(-1, keepdims=True) + 1e-6) * gamma

    program = Program(lambda x: block(x, lambda x: matmul(x, packed)))
    for rows in (1, 5, 70):
        x = values(rows, 512, dtype=dtype)
        assert_close(program(x), block(wide(x), lambda x: x @ dense.T), share=0.01)
        cost = program.cost(x)
        assert (cost.dispatches, cost.image_switches, cost.host_steps) == (1, 0, 0)


def test_a_product_of_any_width_alone_and_outside_a_program(place):
    for x, w in [(values(3, 4, 64), values(64, 37)), (values(64, dtype=BF16), values(64, 128))]:
        result = check(lambda x, w=w: (x + 1) @ w, x, share=2**-7, **place)
        assert result.dtype == x.dtype
    assert_close((Array(x) @ w).numpy(), wide(x) @ w, 2**-7)


def test_a_new_formula_needs_no_new_image_and_no_compiler(monkeypatch):
    x = values(3, 64)
    first = Program(lambda x: x + 1, backend="cpu")
    first(x)
    monkeypatch.setattr("subprocess.Popen", lambda command, **_: pytest.fail(f"ran {command}"))
    second = Program(lambda x: np.log(np.exp(x).sum(-1)).astype("bf16"), backend="cpu")
    second(x.astype(F16))
    images = {design.image for op in (first, second, Softmax()) for design in op.designs(x)}
    assert len(images) == 1


def test_outside_a_program_a_chain_is_still_one_step():
    x, gamma, beta = values(5, 96), values(96), values(96, seed=1)
    layer_norm(Array(x), gamma, beta).numpy()
    with Profile() as profile:
        result = layer_norm(Array(x), gamma, beta).numpy()
    assert_close(result, layer_norm(*map(wide, (x, gamma, beta))))
    assert [step.count for step in profile.steps] == [1]


def test_outside_a_program_a_result_has_the_values_of_its_time():
    x, constant = values(4, 32), np.ones(32, F32)
    array = Array(x)
    doubled, shifted = array * 2, array + constant
    constant[:] = 7
    array[0] = 0.0
    tripled = array[1:] * 3
    Add("f32")(doubled, doubled, out=array)
    array -= 1
    for result, exact in [
        (doubled, 2 * x),
        (shifted[1:] + 1, x[1:] + 2),
        (tripled, 3 * x[1:]),
        (array, 4 * x - 1),
    ]:
        assert_close(result.numpy(), exact)
    assert array.max(-1).max() > 0
    assert float(array[0, 0] * 0 + 2) == 2


def test_a_loop_outside_a_program_holds_no_long_history():
    array = Array(values(8))
    for _ in range(1000):
        array = array + 1
    assert len(deferred.waiting) <= 100
    assert_close(array.numpy(), values(8) + 1000)
    del array
    gc.collect()
    assert not deferred.waiting


def test_threads_may_do_arithmetic():
    def work(seed):
        array = Array(values(64, seed=seed))
        result = array * seed + 1
        array[...] = 0.0
        return np.allclose(result.numpy(), values(64, seed=seed) * seed + 1, atol=0.1)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(24)))


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (np.sin, IronTypeError, r"np.sin cannot be used on an iron.Array, which has \+ - \* /.*tanh"),
        (np.sort, IronTypeError, "np.sort cannot be used"),
        (np.linalg.norm, IronTypeError, "np.norm cannot be used"),
        (np.add.accumulate, IronTypeError, "np.add.accumulate cannot be used"),
        (lambda x: np.exp(x, dtype=F16), IronTypeError, "np.exp with dtype="),
        (lambda x: x // 2, IronTypeError, "cannot be used"),
        (lambda x: x.std(-1), IronTypeError, "no 'std'.*sum, mean, max and min"),
        (lambda x: x.sum(0), IronValueError, "along its last axis"),
        (lambda x: x.mean(), IronValueError, "pass axis=-1"),
        (lambda x: x + np.ones(5), IronValueError, r"cannot broadcast shapes \(4, 8\) and \(5,\)"),
        (lambda x: x**x, IronTypeError, "an Array and a finite number"),
        (lambda x: x & x, IronTypeError, "results of comparisons"),
        (lambda x: x * 1j, IronTypeError, "real numbers"),
        (lambda x: x + "1", IronTypeError, "must be an array of numbers"),
        (lambda x: x.astype(np.int32), IronTypeError, "astype gives bf16"),
        (lambda x: x.view(np.int32) + 1, IronTypeError, "takes Arrays of bf16, f16, f32 or bool"),
        (lambda x: x @ x.swapaxes(0, 1), IronTypeError, "w is packed once"),
        (lambda x: x @ np.ones((7, 2)), IronValueError, r"x \[..., K\] and w \[K, N\]"),
    ],
)
def test_what_there_is_not_is_named(misuse, error, message):
    for use in (lambda x: misuse(Array(x)), Program(lambda x: misuse(x))):
        with pytest.raises(error, match=message):
            use(values(4, 8))


def test_the_manuals_examples_run():
    names = {}
    exec("".join(snippets("docs/formulas.md", "python")), names)
    assert names["y"].shape == (8, 256)


def test_a_slice_of_unknown_length_is_refused():
    with pytest.raises(IronError, match="depends on an int argument"):
        Program(lambda x, n: x[:n] + 1)(values(4, 8), 2)


def test_the_trial_passes_and_finds_a_fault_in_any_formula(place):
    results = Program(lambda: trials._declare_formulas(**place))()
    trials._judge(results)
    for number, result in enumerate(results):
        wrong = result.copy()
        at = np.flatnonzero(np.isfinite(result) & (result != 0))[-1]
        wrong.flat[at] = False if wrong.dtype == bool else 1.01 * wrong.flat[at]
        with pytest.raises(DeviceError, match="interpreter of formulas"):
            trials._judge([*results[:number], wrong, *results[number + 1 :]])


def test_the_trial_uses_every_opcode():
    steps = Program(lambda: trials._declare_formulas("cpu", "npu2")).plan().core_steps
    trips = [trip for step in steps for trip in step.task.work.trips]
    assert {each.opcode for trip in trips for each in (*trip.first, *trip.each_tile)} == set(Opcode)


def test_softmax_takes_a_whole_vocabulary_and_a_mask(place):
    op, x = Softmax(**place), 8 * values(2, 151_936)
    x[0, ::3], x[1, 1:] = -np.inf, -np.inf
    y = op(x)
    assert op.check(y, x).ok
    assert not y[0, ::3].any()
    assert y[1, 0] == 1
    assert torch.allclose(torch.tensor(y), torch.softmax(torch.tensor(x), -1), rtol=0.01, atol=1e-20)


def test_layer_norm_agrees_with_torch_far_from_zero_and_shows_an_overflow(place):
    op, x, gamma, beta = LayerNorm(**place), values(4, 384), values(384, seed=1), values(384, seed=2)
    x[1] += 1000
    x[2] = 5
    expected = torch.nn.functional.layer_norm(
        *map(torch.tensor, [wide(x)]), (384,), *map(torch.tensor, map(wide, (gamma, beta)))
    )
    y = op(x, gamma, beta)
    assert op.check(y, x, gamma, beta).ok
    assert np.allclose(wide(y), expected.numpy(), rtol=2**-7, atol=2e-3)
    assert np.isnan(wide(op(x[:1] * F32.type(1e30), gamma, beta))).all()


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_keeps_its_bound_on_every_bf16_and_agrees_with_torch(place, approximate):
    op, x = GELU(approximate, **place), np.arange(1 << 16).astype(np.uint16).view(BF16)
    assert op.check(op(x), x).ok
    x = np.linspace(-9, 9, 1001).astype(BF16)
    expected = torch.nn.functional.gelu(torch.tensor(wide(x)), approximate="tanh" if approximate else "none")
    assert np.allclose(wide(op.reference(x)), expected.numpy(), rtol=2**-8, atol=1e-12)
