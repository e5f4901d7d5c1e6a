"""QuantizeI8 in groups of 32."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.arrays import layouts
from support.numerics import (
    BF16,
    F32,
    WIDE,
    assert_ulps,
    cast,
    every_value,
    leading_axes,
    normal,
    seeds,
    wide,
)

from iron.errors import IronValueError
from iron.limits import MAX_K
from iron.operators import QuantizeI8

each_dtype = pytest.mark.parametrize("dtype", WIDE.values(), ids=WIDE)


def assert_grouped(op, x):
    (codes, scales), width = op(x), x.shape[-1]
    sizes = np.pad(np.abs(wide(x)), [(0, 0)] * (x.ndim - 1) + [(0, -width % 32)])
    ideal = np.maximum(sizes.reshape(*x.shape[:-1], sizes.shape[-1] // 32, 32).max(axis=-1) / 127, 2.0**-126)
    assert (codes.dtype, codes.shape, scales.dtype, scales.shape) == (np.int8, x.shape, F32, ideal.shape)
    assert_ulps(scales, cast(cast(scales, BF16), F32))
    assert (np.abs(scales / ideal - 1) <= (2.0**-8 if x.dtype == BF16 else 2.0**-6)).all()
    steps = wide(scales).repeat(32, axis=-1)[..., :width]
    assert (np.abs(codes * steps - wide(x)) <= 0.51 * steps + 2.0**-126).all() and codes.min(
        initial=0
    ) >= -127
    assert_ulps(scales, op.reference(x)[1])


@each_dtype
def test_every_value(dtype, on):
    """Each is the largest of a group, and then one among its neighbours, and among strangers."""
    values, op = every_value(dtype), QuantizeI8(32, **on)
    values = values[np.isfinite(wide(values))]
    shares = np.r_[1, np.random.default_rng(0).uniform(-1, 1, 31)]
    for x in (
        cast(wide(values[:: 1 if dtype == BF16 else 7, None]) * shares, dtype),
        values,
        values.reshape(256, -1).T,
    ):
        assert_grouped(op, x)


@given(leading_axes, st.integers(0, 1500), st.sampled_from(list(WIDE.values())), layouts, seeds)
def test_any_shape(place, rows, width, dtype, layout, seed):
    assert_grouped(QuantizeI8(32, **place), layout(normal((*rows, width), dtype, seed)))


def test_the_longest_rows_as_a_slice(place):
    assert_grouped(QuantizeI8(32, **place), normal((2, MAX_K + 64), BF16)[:, :MAX_K])


@each_dtype
def test_zero_and_non_finite_groups_leave_their_neighbours_alone(dtype, on):
    x = normal((70, 32), dtype)
    op, clean = QuantizeI8(32, **on), x.copy()
    x[1], x[2, 31], x[40, 0] = 0, np.nan, -np.inf
    (codes, scales), others = op(x), np.r_[0, 3:40, 41:70]
    assert not codes[[1, 2, 40]].any()
    assert scales[1, 0] == 2.0**-126 and np.isnan(scales[2, 0]) and scales[40, 0] == np.inf
    for part, expected in zip((codes, scales), op(clean), strict=True):
        assert_ulps(part[others], expected[others])


def test_only_groups_of_32():
    with pytest.raises(IronValueError, match=r"group_size must be 32.*64"):
        QuantizeI8(64)


def test_an_operator_pickled_before_there_were_groups_still_works():
    op, x = QuantizeI8(), normal((3, 64))
    del op.group_size
    assert pickle.loads(pickle.dumps(op))(x)[1].shape == (3, 1)
