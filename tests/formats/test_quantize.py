import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.testing import assert_array_equal
from support import golden

from iron.errors import IronTypeError, IronValueError, IronWarning
from iron.formats import SCHEMES, QuantizedWeight

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
quantize = QuantizedWeight.quantize
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def steps_off(weight, dense):
    step = np.repeat(weight.scales.astype(np.float64), weight.group_size, axis=1)[:, : weight.shape[1]]
    return (np.abs(weight.dequantize() - dense.astype(np.float64)) / step).max()


@given(
    st.sampled_from(["int4", "int8"]),
    st.integers(1, 5),
    st.integers(1, 600),
    st.sampled_from([-1, 1, 5, 32, 128, 1024]),
    st.sampled_from([1e-42, 1e-30, 1e-7, 1e-4, 1.0, 1e5, 1e37]),
    st.sampled_from([0, -3, 10]),
    st.sampled_from([bfloat16, np.float32, np.float64]),
)
def test_integers_are_within_half_a_step(scheme, n, k, group_size, magnitude, offset, dtype):
    dense = ((normal(n, k).astype(np.float64) + offset) * magnitude).astype(dtype)
    assert steps_off(quantize(dense, scheme, group_size if scheme == "int4" else -1), dense) <= 0.5001


@pytest.mark.parametrize(("group_size", "ratio"), [(32, 0.97), (128, 1.0)])
def test_int4_beats_plain_min_max(group_size, ratio):
    dense = normal(300, 1024)
    groups = dense.reshape(-1, group_size).astype(np.float64)
    step = np.ptp(groups, axis=1, keepdims=True) / 15
    plain = np.rint(groups / step) * step - groups
    weight = quantize(dense, "int4", group_size)
    assert (weight.dequantize() - dense).std() < ratio * plain.std()
    assert weight.scales.dtype == np.float16


@pytest.mark.parametrize("magnitude", [1e-7, 1e7])
def test_int4_scales_widen_when_one_group_needs_it(magnitude):
    dense = normal(300, 1024)
    dense[-1, :32] *= magnitude
    weight = quantize(dense, "int4")
    assert weight.scales.dtype == np.float32 and steps_off(weight, dense) <= 0.5001


def test_int4_keeps_constant_groups_exactly():
    dense = np.repeat(np.float16([[0, 1, -0.3, 1000]]), 32, axis=1)[:, :-5]
    assert_array_equal(quantize(dense, "int4").dequantize(), dense)


def test_int8_and_fp8_scale_each_row_to_the_largest_code():
    dense = normal(5, 77)
    amax = np.abs(dense).max(axis=1, keepdims=True)
    int8, fp8 = quantize(dense, "int8"), quantize(dense, "fp8")
    assert_array_equal(int8.scales, amax / np.float32(127))
    assert_array_equal(fp8.scales, amax / np.float32(448))
    assert_array_equal(fp8.codes, (dense / fp8.scales).astype(float8_e4m3fn))


@pytest.mark.parametrize(("scheme", "element"), [("mxfp8", "e4m3"), ("mxfp4", "e2m1")])
def test_mx_matches_gfloat(scheme, element):
    vectors = golden.vectors(f"mx_{element}")
    assert_array_equal(
        quantize(vectors["random.f32.x"], scheme).dequantize(), vectors["random.f32.gfloat.dequant"]
    )


@every_scheme
def test_strides_change_nothing(scheme):
    view = normal(90, 14).astype(np.float16).T[::2, ::-2]
    assert_array_equal(quantize(view, scheme).dequantize(), quantize(view.copy(), scheme).dequantize())


@every_scheme
@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (2, 33)])
def test_empty_and_zero_matrices(scheme, shape):
    assert_array_equal(
        quantize(np.zeros(shape, np.float32), scheme).dequantize(), np.zeros(shape), strict=True
    )


@every_scheme
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e300])
def test_values_that_have_no_code_are_refused(scheme, value):
    dense = np.ones((3, 40))
    dense[2, 7] = value
    with pytest.raises(IronValueError, match=r"finite.*dense\[2, 7\]"):
        quantize(dense, scheme)


@every_scheme
def test_extra_memory_is_small(scheme):
    dense = np.broadcast_to(normal(1, 2048).astype(bfloat16), (2048, 2048))
    tracemalloc.start()
    weight = quantize(dense, scheme)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes + 6e6


def test_bad_arguments():
    with pytest.raises(IronValueError, match=r"mxfp4, but got 'nf4'"):
        quantize(normal(2, 2), "nf4")
    with pytest.raises(IronValueError, match="two axes"):
        quantize(normal(4), "int4")
    with pytest.raises(IronTypeError, match="but got int32"):
        quantize(np.ones((2, 2), np.int32), "int4")
    with pytest.raises(IronValueError, match="must be 32 for mxfp4"):
        quantize(normal(2, 64), "mxfp4", 64)
    with pytest.raises(IronValueError, match="the most we take"):
        quantize(np.broadcast_to(np.float32(1), (1 << 20, 1 << 20)), "int8")


@pytest.mark.parametrize("scheme", ["int8", "fp8"])
def test_a_group_size_that_has_no_effect_warns(scheme):
    with pytest.warns(IronWarning, match="group_size=64 is ignored"):
        assert quantize(normal(4, 128), scheme, 64).scales.shape == (4, 1)
