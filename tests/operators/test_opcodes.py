"""Each function that an Array has keeps its stated error, on every bf16 and on the f32 between them."""

import numpy as np
import pytest
from support.numerics import BF16

from iron import Program

TINY = 2.0**-100
EVERY_BF16 = np.arange(1 << 16).astype(np.uint16).view(BF16).astype(np.float32)
SPECIALS = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 3.4e38, -3.4e38, 2e-38], np.float32)

# These are the errors of docs/formulas.md, as shares of the result.
UNARY = {
    "negative": (np.negative, lambda x: 0),
    "abs": (np.abs, lambda x: 0),
    "reciprocal": (np.reciprocal, lambda x: 2**-14),
    "sqrt": (np.sqrt, lambda x: 2**-13),
    "rsqrt": (lambda x: x**-0.5, lambda x: 2**-14),
    "exp2": (np.exp2, lambda x: 2**-12),
    "exp": (np.exp, lambda x: 2**-12 + 2**-14 * np.abs(x)),
    "log2": (np.log2, lambda x: 2**-10),
    "log": (np.log, lambda x: 2**-10),
    "tanh": (np.tanh, lambda x: 2**-10),
}
BINARY = {
    "add": (np.add, lambda a, b, exact: 2**-22 * (np.abs(a) + np.abs(b))),
    "subtract": (np.subtract, lambda a, b, exact: 2**-22 * (np.abs(a) + np.abs(b))),
    "multiply": (np.multiply, lambda a, b, exact: 2**-14 * np.abs(exact)),
    "divide": (np.divide, lambda a, b, exact: 2**-13 * np.abs(exact)),
}
EXACT = [
    *(np.maximum, np.minimum, np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal),
    lambda a, b: np.where(a, a, b),
]


def every_value():
    """Every bf16, and a random f32 just beyond each finite one. Subnormals may count as zero, so they are."""
    low = np.random.default_rng(0).integers(0, 1 << 16, 1 << 16, np.uint32) * np.isfinite(EVERY_BF16)
    values = np.concatenate(
        [EVERY_BF16, (EVERY_BF16.view(np.uint32) | low.astype(np.uint32)).view(np.float32)]
    )
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(values) < 2.0**-126, np.float32(0), values)


def every_pair():
    """Every value against a random one, against itself, and each special value against each."""
    a = every_value()
    b = np.random.default_rng(1).permutation(a)
    b[::16] = a[::16]
    first, second = np.meshgrid(SPECIALS, SPECIALS)
    return np.append(a, first), np.append(b, second)


def assert_within(result, exact, allowed):
    """What is beyond f32 may be infinite, and what is within it may not be NaN."""
    result, top = result.astype(np.float64), float(np.finfo(np.float32).max)
    assert np.array_equal(np.isnan(result), np.isnan(exact))
    assert np.array_equal(result[np.isinf(exact)], exact[np.isinf(exact)])
    finite = np.isfinite(exact)
    error = np.abs(np.clip(result, -top, top) - np.clip(exact, -top, top))[finite]
    worst = np.argmax(error / (allowed + TINY)[finite])
    assert error[worst] <= (allowed + TINY)[finite][worst], (result[finite][worst], exact[finite][worst])


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_value(place, name):
    function, share = UNARY[name]
    x = every_value()
    if name == "rsqrt":
        x = x[x != -np.inf]  # NumPy's power gives 0 there, and its square root NaN.
    exact = function(x.astype(np.float64))
    assert_within(Program(function, **place)(x), exact, np.nan_to_num(share(x) * np.abs(exact)))


@pytest.mark.parametrize("name", BINARY)
def test_arithmetic_on_two_values(place, name):
    function, allowed = BINARY[name]
    a, b = every_pair()
    if name in ("multiply", "divide"):  # The bound is for values from 2^-100 to 2^100.
        usable = [~np.isfinite(x) | (x == 0) | (np.abs(np.log2(np.abs(x))) <= 100) for x in (a, b)]
        kept = usable[0] & usable[1] & ~((b == 0) & np.signbit(b))
        a, b = a[kept], b[kept]
    wide = a.astype(np.float64), b.astype(np.float64)
    exact = function(*wide)
    assert_within(Program(function, **place)(a, b), exact, allowed(*wide, exact))


def test_a_product_of_two_bf16_is_exact(place):
    a, b = (x.astype(BF16) for x in every_pair())
    exact = a.astype(np.float64) * b.astype(np.float64)
    assert_within(Program(lambda a, b: a.astype(np.float32) * b, **place)(a, b), exact, 0 * exact)


def test_order_and_choice_are_exact(place):
    a, b = every_pair()
    results = Program(lambda a, b: [function(a, b) for function in EXACT], **place)(a, b)
    for result, function in zip(results, EXACT, strict=True):
        assert result.dtype == function(a, b).dtype
        assert np.array_equal(result, function(a, b), equal_nan=True), function


@pytest.mark.parametrize("dtype", [BF16, np.dtype(np.float16), np.dtype(bool)])
def test_conversions_round_as_numpys_do(place, dtype):
    x = every_value()
    narrow, back = Program(lambda x: (x.astype(dtype), x.astype(dtype).astype(np.float32)), **place)(x)
    widened = Program(lambda x: x.astype(np.float32), **place)(x.astype(dtype))
    for result in (narrow.astype(np.float32), back, widened):
        assert np.array_equal(result, x.astype(dtype).astype(np.float32), equal_nan=True)


@pytest.mark.parametrize("width", [2, 31, 64, 1000, 4099])
def test_reductions(place, width):
    x = np.random.default_rng(2).permutation(every_value())
    x[np.abs(x) > 2.0**100] = 1  # A sum must not overflow.
    x[np.isnan(x)] = -1
    x = x[: len(x) // width * width].reshape(-1, width)
    x[1, -1], x[2, 0], x[3, 1], x[4], x[5, :2] = np.inf, -np.inf, np.nan, -np.inf, (np.inf, -np.inf)
    total, mean, most, least = Program(lambda x: (x.sum(-1), x.mean(-1), x.max(-1), x.min(-1)), **place)(x)
    wide = x.astype(np.float64)
    allowed = 2**-17 * np.abs(wide).sum(-1)
    assert_within(total, wide.sum(-1), allowed)
    assert_within(mean, wide.mean(-1), allowed / width)
    assert np.array_equal(most, x.max(-1), equal_nan=True)
    assert np.array_equal(least, x.min(-1), equal_nan=True)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, -2, 0.5, -0.5, 1.5, -0.3])
def test_powers(exponent):
    x = np.append(np.linspace(-40, 40, 999, dtype=np.float32), SPECIALS[[0, 4, 6]])
    exact = x.astype(np.float64) ** exponent
    share = (abs(exponent) + 1) * (2**-14 if exponent % 1 == 0 else 2**-10)
    assert_within(Program(lambda x: x**exponent)(x), exact, share * np.abs(exact))
