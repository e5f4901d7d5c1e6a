"""The common calls of the host aie_api mean what NumPy's do."""

import numpy as np
import pytest
from support.host_designs import run_kernel
from support.numerics import BF16, F32

# Whole numbers, so that every type holds them and their sums.
PAIRS = np.random.default_rng(0).integers(-7, 8, (20, 2, 32))


def expected(a, b):
    below = (a < b).sum()
    return [
        *(np.minimum(a, b), np.maximum(a, 3), np.clip(a, -2, 5), np.abs(a), -a, a + b, a - 1),
        *(np.where(a > b, 0, a), np.where(a <= b, b, 0), np.where(a != b, 9, a)),
        np.where(np.isin(np.arange(32), [0, 2, 31]), b, a),
        *(np.r_[a[3:], b[:3]], np.roll(a, -8), np.r_[a[::2], b[1::2]], np.r_[a[:16], b[:16]]),
        *(np.full(32, value) for value in (a.sum(), a.min(), a.max(), a[7], below, below)),
        np.maximum(b, below),
    ]


@pytest.mark.parametrize("dtype", [np.dtype(np.int16), np.dtype(np.int32), BF16, F32], ids=str)
def test_calls(on, dtype):
    want = np.array([np.concatenate(expected(a, b)) for a, b in PAIRS])
    (got,) = run_kernel(on, "calls.cc", f"calls_{dtype}", [PAIRS.astype(dtype)], [(want.shape[1], dtype)])
    np.testing.assert_array_equal(got.astype(np.float64), want)


def test_products(on):
    x, (a, b) = PAIRS.astype(BF16), PAIRS.swapaxes(0, 1)
    (got,) = run_kernel(on, "calls.cc", "products", [x], [(96, F32)])
    np.testing.assert_array_equal(got[:, :64], np.hstack([-a * a - b * b, np.roll(2 * a + 2 * b, 16, 1)]))
    np.testing.assert_array_equal(got[:, 64:].view(np.int32), ~x.reshape(-1, 64).view(np.int32) ^ 0xFF)


def test_accumulate(on):
    (got,) = run_kernel(on, "calls.cc", "weighted", [PAIRS.astype(BF16)], [(96, F32)])
    for row, (a, b) in zip(got, PAIRS, strict=True):
        wide = (a[2] + a[5]) * np.r_[a, b] + (a[3] + a[4]) * np.r_[b, a]
        np.testing.assert_array_equal(row, np.r_[a + b[3] * a + b[4] * b, wide])
