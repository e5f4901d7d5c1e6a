"""The row operators together: one unit, slices taken as they lie, and the forms that the matmuls read."""

import numpy as np
import pytest
from support.numerics import (
    BF16,
    E4M3,
    F16,
    F32,
    WIDE,
    assert_identical,
    assert_ulps,
    cast,
    every_value,
    is_subnormal,
    normal,
)

import iron
from iron.operators import GLU, Add, Cast, ConvertFP8, QuantizeI8, RMSNorm, RoPE
from iron.operators.forms.records import Quantized, as_bf16, quantized


class Taker(QuantizeI8):
    """Stands for a matmul: it returns the form that one would read."""

    def _plan(self, plan, x):
        return quantized(plan, self, x, Quantized(self.group_size))


class Narrower(QuantizeI8):
    def _plan(self, plan, x):
        return as_bf16(plan, self, x)


def assert_records(q, x, group_size, on):
    codes, scales = QuantizeI8(group_size, **on)(x)
    assert (q.dtype, q.shape) == (np.uint8, (-(-x.shape[1] // 256), len(x), 288))
    rows = q.swapaxes(0, 1)
    assert_identical(rows[..., :256].reshape(len(x), -1).view(np.int8)[:, : x.shape[1]], codes)
    assert_identical(rows[..., 256:].copy().reshape(len(x), -1).view(F32)[:, : scales.shape[1]], scales)
    assert Quantized(group_size).check(q, x)


def units(program, *inputs):
    """How many steps there are, once it is seen that they all take one dispatch."""
    cost = program.cost(*inputs)
    assert (cost.dispatches, cost.image_switches, cost.host_steps) == (1, 0, 0)
    return len(cost.steps)


SHAPES = [
    (1, 576),
    (2, 576),
    (37, 576),
    (300, 960),
    (5, 2048),
    (70, 256),
    (3, 32),
    (1, 20000 - 32),
    (3, 16384 + 32),
]


@pytest.mark.parametrize("group_size", [32, None])
@pytest.mark.parametrize("shape", [*SHAPES, (7, 100), (2, 1 << 18)], ids=str)
def test_a_slice_is_quantized_once_for_all_who_ask(shape, group_size, place):
    take, x = Taker(group_size, **place), normal((shape[0], shape[1] + 64), BF16)
    program = iron.Program(lambda x: [take(x[:, 64:]) for _ in range(2)])
    assert_records(program(x)[1], x[:, 64:], group_size, place)
    assert units(program, x) == 1


@pytest.mark.parametrize("group_size", [32, None])
@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_wide_activations_are_quantized_as_they_are(dtype, group_size, on):
    x = normal((9, 832), dtype)
    assert_records(Taker(group_size, **on)(x), x, group_size, on)


@pytest.mark.parametrize("group_size", [32, None])
@pytest.mark.parametrize("shape", [(1, 144), (1, 2056), (1, 37), (40, 144), (70, 24), (3, 1030)], ids=str)
def test_rows_that_are_not_whole_groups_take_no_host_step(shape, group_size, on):
    glu, take = GLU(**on), Taker(group_size, **on)
    x, wide = normal(shape, BF16), normal(shape, F32, 1)
    function = iron.Program(lambda x, wide: [(each, take(each)) for each in (x, glu(x, wide), wide)])
    for made, records in function(x, wide):
        assert_records(records, made, group_size, on)
    assert function.cost(x, wide).host_steps == 0


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("keeps_y", [False, True])
def test_the_step_that_makes_activations_quantizes_them(shape, keeps_y, place):
    norm, glu, take, width = RMSNorm(**place), GLU(**place), Taker(32, **place), shape[1]
    both, residual, weight = normal((shape[0], 2 * width), BF16), normal(shape, F32, 1), normal(width, F32, 2)

    def function(both, residual):
        y, total = norm(both[:, :width], weight, residual=residual)
        gated = glu(both[:, :width], both[:, width:])
        return y if keeps_y else None, gated if keeps_y else None, total, take(y), take(gated)

    program = iron.Program(function)
    *kept, total, from_norm, from_glu = program(both, residual)
    y, expected = norm(both[:, :width], weight, residual=residual)
    gated = glu(both[:, :width], both[:, width:])
    assert_identical((total, *kept[: 2 * keeps_y]), (expected, y, gated)[: 1 + 2 * keeps_y])
    assert_records(from_norm, y, 32, place)
    assert_records(from_glu, gated, 32, place)
    assert units(program, both, residual) == 2


def test_a_sum_whose_norm_nobody_reads(place):
    norm, x, residual = RMSNorm(**place), normal((70, 576), BF16), normal((70, 576), F32, 1)
    total = iron.Program(lambda x, r: norm(x, np.ones(576, F32), r)[1])(x, residual)
    assert_identical(total, Add("f32", **place)(x, residual))


@pytest.mark.parametrize("group_size", [32, None])
def test_a_form_refuses_what_is_not_its_own(group_size):
    x = normal((3, 300), BF16)
    q = Taker(group_size)(x)
    assert Quantized(group_size).check(q, x)
    for place in [(0, 1, 7), (0, 2, 259), (1, 0, 50)]:  # a code, a scale, and the padding
        wrong = q.copy()
        wrong[place] ^= 4
        assert not Quantized(group_size).check(wrong, x)


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_every_value_is_rounded_to_bf16(dtype, on):
    x = every_value(dtype).reshape(256, -1)
    assert_ulps(Narrower(**on)(x), cast(x, BF16), where=~is_subnormal(x))


@pytest.mark.parametrize("head", [64, 80, 96, 128, 256])
@pytest.mark.parametrize("tokens", [1, 3, 70])
@pytest.mark.parametrize("kind", [BF16, E4M3], ids=str)
def test_from_a_fused_qkv_to_the_cache(kind, tokens, head, place):
    norm, rope, store = RMSNorm(**place), RoPE(**place), Cast(kind, **place)
    qkv, weight, scale = (
        normal((tokens, 11 * head), BF16),
        normal(head, F32, 1),
        1.0 if kind == BF16 else 0.05,
    )
    cos, sin = normal((2, 100, head // 2))
    before = normal((2, 100, 3, head), kind)
    keys, values, cosines, sines = map(iron.Array, (*before, cos, sin))

    @iron.Program
    def attend(qkv, position):
        here = slice(position, position + tokens)
        q, k, v = (
            qkv[:, a * head : b * head].reshape(tokens, -1, head) for a, b in [(0, 5), (5, 8), (8, 11)]
        )
        store(rope(norm(k, weight), cosines[here], sines[here]), scale, out=keys[here])
        store(v, scale, out=values[here])
        return rope(q, cosines[here], sines[here])

    turned, here = attend(qkv, 17), slice(17, 17 + tokens)
    q, k, v = np.split(qkv.reshape(tokens, 11, head), [5, 8], axis=1)
    assert_identical(np.asarray(turned), rope(q, cos[here], sin[here]))
    convert = ConvertFP8(kind, **place)
    before[:, here] = convert(rope(norm(k, weight), cos[here], sin[here]), scale), convert(v, scale)
    assert_identical((keys.numpy(), values.numpy()), tuple(before))
    assert units(attend, qkv, 17) == 5


@pytest.mark.parametrize("group_size", [32, None])
@pytest.mark.parametrize("hidden", [576, 8192])
def test_all_of_a_block_joins_in_one_unit(hidden, group_size, target):
    """As in Gemma 3, which has the most: norms on the heads and on both sides of each matmul."""
    on = {"target": target}
    norm, glu, rope, store, take = (
        RMSNorm(**on),
        GLU("gelu", **on),
        RoPE(**on),
        Cast("e4m3", **on),
        Taker(group_size, **on),
    )
    weight, angles = np.ones(hidden, F32), np.ones((1, 32), F32)

    @iron.Program
    def block(x, residual):
        y, total = norm(norm(x, weight), weight, residual)
        k = store(rope(norm(x.reshape(1, -1, 64), weight[:64]), angles, angles), 0.1)
        return total, k, *(take(each) for each in (x, y, glu(x, y)))

    inputs = np.ones((1, hidden), BF16), np.ones((1, hidden), F32)
    units(block, *inputs)
    (text,) = block.mlir(*inputs)
    assert text.count("aie.core(") == iron.dataflow.COLUMNS[target]
    assert "u0_" not in text  # as the units of a merged image are named


def test_a_unit_holds_only_what_is_used_and_never_more_than_fits():
    x = normal((4, 64), BF16)
    assert "rows_glu" in GLU().mlir(x, x) and "rows_groups" not in GLU().mlir(x, x)
    ops = [GLU(activation) for activation in ("silu", "gelu")]
    program = iron.Program(lambda *xs: [op(a, b) for op in ops for a in xs for b in xs])
    assert "u1_" in "".join(program.mlir(*(cast(x, dtype) for dtype in WIDE.values())))


def test_a_cast_can_turn_infinity_into_nan(place):
    x = np.array([[np.inf, -np.inf, 1e30, -1.5]], BF16)
    assert Cast(E4M3, **place)(x).astype(F32).tolist() == [[448, -448, 448, -1.5]]
    cast = Cast(E4M3, infinity_to_nan=True, **place)
    for y in (cast(x), cast.reference(x)):
        np.testing.assert_array_equal(y.astype(F32), [[np.nan, np.nan, 448, -1.5]])
