"""RMSNorm and Add, against float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.arrays import layouts
from support.numerics import (
    BF16,
    F16,
    F32,
    WIDE,
    assert_identical,
    assert_ulps,
    bf16_ulps,
    cast,
    every_value,
    leading_axes,
    normal,
    seeds,
    wide,
)

from iron.errors import IronTypeError, IronValueError
from iron.limits import MAX_K
from iron.operators import Add, RMSNorm

each_dtype = pytest.mark.parametrize("dtype", WIDE.values(), ids=WIDE)
dtypes = st.sampled_from(list(WIDE.values()))


def assert_normalized(y, x, weight, eps=1e-6):
    exact = wide(x) / np.sqrt(np.mean(wide(x) ** 2, axis=-1, keepdims=True) + eps) * wide(weight)
    assert bf16_ulps(y, exact).max(initial=0) <= 2


def assert_summed(total, a, b):
    assert total.dtype == F32
    assert (
        np.abs(total - (wide(a) + wide(b))) <= 2.0**-22 * np.maximum(np.abs(wide(a)), np.abs(wide(b)))
    ).all()


@given(leading_axes, st.integers(1, 1500) | st.sampled_from([48, 80, 96, 576]), dtypes, layouts, seeds)
def test_any_shape(place, rows, width, dtype, layout, seed):
    x, weight = normal((*rows, width), dtype, seed), normal(width, BF16, seed)
    assert_normalized(RMSNorm(**place)(layout(x), weight), x, weight)


@pytest.mark.parametrize(
    "shape", [(1, 576), (70, 576), (5, 2880), (3, 8192), (3, 16384), (1, 40000), (9, 20001)]
)
@pytest.mark.parametrize("weights", [BF16, F32], ids=str)
def test_a_residual_is_added_in_f32(shape, weights, on):
    """The wider weights do not fit a core at once."""
    x, weight, residual = normal(shape, BF16), normal(shape[1], weights, 1), 30 * normal(shape, F32, 2)
    y, total = RMSNorm(1e-5, **on)(x, weight, residual=residual)
    assert_summed(total, x, residual)
    assert_normalized(y, total, weight, 1e-5)


@pytest.mark.parametrize("eps", [0, 1e-30, 1e-6, 4.0])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("shape", [(1, 2080), (2, 80)], ids=str)
def test_rows_of_every_size(shape, dtype, eps, on):
    """Their squares overflow or flush in f32."""
    signs = np.sign(normal((246, *shape)))
    sizes = signs * np.random.default_rng(0).uniform(0.25, 0.99, signs.shape)
    x, weight = (
        cast(sizes * 2.0 ** np.arange(-117, 129)[:, None, None], dtype),
        cast(np.full(shape[1], 1.37), F32),
    )
    assert_normalized(RMSNorm(eps, **on)(x, weight), x, weight, eps)


def test_the_parts_of_a_row_may_differ_in_size(on):
    exponents = np.random.default_rng(0).integers(-50, 50, (40, 6, 1)) + np.arange(-60, 60, 3)[:, None, None]
    x, weight = cast(normal((40, 6, 512)) * 2.0**exponents, BF16).reshape(40, -1), normal(3072, BF16)
    assert_normalized(RMSNorm(0, **on)(x, weight), x, weight, 0)


@each_dtype
def test_a_row_of_one_value_gives_its_sign(dtype, on):
    """No average hides a rounding here."""
    values = every_value(dtype)[::7]
    x = values[np.isfinite(wide(values)) & (np.abs(wide(values)) >= 2.0**-126), None]
    assert_ulps(RMSNorm(0, **on)(x, np.ones(1, BF16)), cast(np.sign(wide(x)), BF16), 1)


@each_dtype
def test_zero_and_non_finite_rows_leave_their_neighbours_alone(dtype, place):
    x, weight = normal((9, 1600), dtype), normal(1600, dtype, 1)
    x[1], x[3, 1599], x[5, 0] = 0, np.nan, -np.inf
    y = RMSNorm(**place)(x, weight)
    assert not wide(y[1]).any() and np.isnan(wide(y[[3, 5]])).all()
    assert_normalized(y[::2], x[::2], weight)
    assert np.isnan(wide(RMSNorm(0, **place)(x, weight)[1])).all()


def test_the_longest_row(place):
    x, weight = normal((1, MAX_K), BF16), normal(MAX_K, BF16, 1)
    assert_normalized(RMSNorm(**place)(x, weight), x, weight)


def test_against_torch(place):
    torch = pytest.importorskip("torch")
    x, weight = torch.randn(2, 5, 896).bfloat16(), torch.randn(896)
    expected = torch.nn.functional.rms_norm(x.float(), (896,), weight, 1e-5)
    torch.testing.assert_close(RMSNorm(1e-5, **place)(x, weight).float(), expected, rtol=2**-6, atol=0)


@given(leading_axes, st.integers(0, 1500), dtypes, layouts, seeds)
def test_adding_any_shape(place, rows, width, dtype, layout, seed):
    a, b = normal((*rows, width), dtype, seed), normal((*rows, width), F32, seed + 1)
    total = Add("f32", **place)(layout(a), b)
    assert_summed(total, a, b)
    assert_identical(Add(**place)(a, layout(b)), cast(total, BF16))


def test_adding_every_f16(on):
    a = every_value(F16)
    assert_ulps(Add("f32", **on)(a, np.zeros(a.shape, BF16)), cast(a, F32))


X = normal((3, 64), BF16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: RMSNorm(-1.0), IronValueError, "eps.*-1.0"),
        (lambda: RMSNorm(float("nan")), IronValueError, "eps.*nan"),
        (lambda: RMSNorm("1e-5"), IronValueError, "eps.*'1e-5'"),
        (lambda: RMSNorm()(X, X[0, :32]), IronValueError, r"weight.*\(64,\).*\(32,\)"),
        (lambda: RMSNorm()(X, X[0], residual=X[:1]), IronValueError, r"residual.*\(3, 64\).*\(1, 64\)"),
        (lambda: RMSNorm()(X, np.ones(64)), IronTypeError, "weight.*float64"),
        (lambda: Add("f16"), IronValueError, "bf16.*f32.*f16"),
        (lambda: Add()(X, X[0]), IronValueError, r"b must.*\(3, 64\).*\(64,\)"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_rows_bits_do_not_depend_on_where_a_tile_cuts_it():
    """Summing in other parts would change about one row in a thousand."""
    x, weight = normal((8000, 576), F32), normal(576, F32, 1)
    op = RMSNorm(backend="cpu")
    np.testing.assert_array_equal(op(x, weight)[1:].view(np.uint16), op(x[1:], weight).view(np.uint16))


@pytest.mark.parametrize(("width", "reads"), [(2048, 1), (128, 1), (576, 2), (16384, 2)])
def test_rows_that_fit_a_core_are_read_once(width, reads):
    x, weight = np.ones((256, width), F32), np.ones(width, BF16)
    moved = RMSNorm(target="npu1", num_aie_columns=1).cost(x, weight).dram_bytes
    assert moved / x.size == pytest.approx(4 * reads + 2, rel=0.1)
