"""exp2, reciprocal and rsqrt of aie_kernels/include, against float64."""

import numpy as np
import pytest
from support.host_designs import run_kernel
from support.numerics import BF16, F32, assert_ulps, cast, every_value, is_subnormal, wide

EXACT = {"exp2": np.exp2, "reciprocal": np.reciprocal, "rsqrt": lambda x: 1 / np.sqrt(x)}


def run(on, name, x):
    (y,) = run_kernel(on, "elementary.cc", name, [x.reshape(-1, 1024)], [(1024, x.dtype)])
    return y.ravel()


@pytest.mark.parametrize("name", EXACT)
def test_every_bf16(on, name):
    x = every_value(BF16)
    with np.errstate(all="ignore"):
        exact = EXACT[name](np.where(is_subnormal(x), 0 * wide(x), wide(x)))
    y = run(on, f"{name}_bf16", x)
    assert_ulps(y, cast(exact, BF16), 1)
    normal = np.isfinite(wide(y)) & (np.abs(exact) >= 2.0**-126)
    ulp = 2.0 ** (np.floor(np.log2(np.abs(exact[normal]))) - 7)
    assert (np.abs(wide(y)[normal] - exact[normal]) / ulp).max() < 0.75
    assert (np.signbit(wide(y)) == np.signbit(exact))[~np.isnan(exact)].all()


@pytest.mark.parametrize(("name", "bound"), [("exp2", 1e-3), ("reciprocal", 3e-4), ("rsqrt", 2e-4)])
def test_sums(on, name, bound):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-1, 1, 1 << 17), rng.uniform(-100, 100, 1 << 17)])
    x = cast(x * 1.25 if name == "exp2" else np.exp2(x), F32)
    if name == "reciprocal":
        x[::2] *= -1
    assert np.abs(run(on, f"{name}_f32", x) / EXACT[name](wide(x)) - 1).max() < bound


def test_exp2_is_exact_at_whole_numbers_and_far_away(on):
    x = np.resize(np.array([*range(-126, 128), -127, -2e7, -3e38, -np.inf, 128, 3e38, np.inf], F32), 1024)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            run(on, "exp2_f32", x), np.where(x < -126, 0, cast(np.exp2(wide(x)), F32))
        )
