import copy
import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal
from support import golden
from support.checkpoints import awq_layer, fp8_layer, gptq_layer

from iron.errors import IronTypeError, IronValueError, IronWarning
from iron.formats import QuantizedWeight

pytestmark = pytest.mark.filterwarnings("error::iron.errors.IronWarning", "error::RuntimeWarning")
sizes = st.integers(1, 70)
group_sizes = st.sampled_from([-1, 1, 7, 16, 32, 128])


@given(sizes, sizes, st.sampled_from([2, 3, 4, 8]), group_sizes, st.booleans(), st.booleans(), st.booleans())
def test_gptq_of_any_size(n, k, bits, group_size, sym, v2, act_order):
    tensors, dense = gptq_layer(n, k, bits=bits, group_size=group_size, sym=sym, v2=v2, act_order=act_order)
    weight = QuantizedWeight.from_gptq(**tensors, bits=bits, group_size=group_size, v2=v2)
    assert_array_equal(weight.dequantize(), dense)
    assert weight.scheme == ("int8" if bits == 8 else "int4") and weight.codes.flags.c_contiguous
    assert act_order or weight.g_idx is None
    assert not (sym and bits == 8) or weight.zeros is None


@given(sizes, sizes, group_sizes)
def test_awq_of_any_size(n, k, group_size):
    tensors, dense = awq_layer(n, k, group_size=group_size)
    assert_array_equal(QuantizedWeight.from_awq(**tensors, group_size=group_size).dequantize(), dense)


def test_layers_larger_than_a_chunk():
    tensors, dense = awq_layer(1032, 2051)
    assert_array_equal(QuantizedWeight.from_awq(**tensors, group_size=32).dequantize(), dense)
    tensors, dense = gptq_layer(1030, 544, bits=3)
    assert_array_equal(QuantizedWeight.from_gptq(**tensors, bits=3, group_size=32).dequantize(), dense)


def test_zero_points_of_zero():
    v = golden.vectors("gptq_zero_wrap")

    def load(qzeros, **options):
        return QuantizedWeight.from_gptq(v["qweight"], v["scales"], v[qzeros], group_size=32, **options)

    for weight in (load("gptqmodel.qzeros_v1"), load("gptqmodel.qzeros_v2", v2=True)):
        assert_array_equal(weight.zeros, v["true_zeros"].T)
        assert_array_equal(weight.dequantize(np.float32), v["true_weight"])
    with pytest.warns(IronWarning, match="AutoGPTQ"):
        load("autogptq.qzeros")


def test_gpt_oss_experts():
    v = golden.vectors("gpt_oss_mxfp4")
    for blocks, scales, dense in zip(v["blocks"], v["scales"], v["dequant"], strict=True):
        assert_array_equal(QuantizedWeight.from_mx(blocks, scales, "e2m1").dequantize(bfloat16), dense.T)


def test_mxfp8_decodes_every_code():
    v = golden.vectors("mx_e4m3")
    weight = QuantizedWeight.from_mx(v["decode.codes"], v["decode.scales"])
    assert_array_equal(weight.dequantize(np.float32), v["decode.dequant"])


@pytest.mark.parametrize(
    ("scales", "options", "full"),
    [
        (0.5, {}, [[0.5] * 4] * 2),
        ([1.0, 2.0], {}, [[1] * 4, [2] * 4]),
        (np.float16([[1], [2]]), {}, [[1] * 4, [2] * 4]),
        (np.float32([[1, 2], [3, 4]]), {}, [[1, 1, 2, 2], [3, 3, 4, 4]]),
        (np.float32([[1, 2], [3, 4]]), {"group_size": 3}, [[1, 1, 1, 2], [3, 3, 3, 4]]),
    ],
)
def test_int8_scale_shapes(scales, options, full):
    codes = np.int8([[-128, -1, 0, 127], [1, 2, 3, 4]])
    assert_array_equal(
        QuantizedWeight.from_int8(codes, scales, **options).dequantize(), codes * np.array(full)
    )


def test_fp8_blocks_that_divide_neither_side():
    tensors, dense = fp8_layer(20, 28, block=(16, 16))
    assert_array_equal(QuantizedWeight.from_fp8(*tensors.values(), block=(16, 16)).dequantize(), dense)


def test_dequantize_rounds_once():
    # Each product lies just above a tie in bfloat16, and exactly on it once rounded to float32.
    tie, codes = 1 + 2.0**-8, np.arange(1, 128, dtype=np.int8)
    scales = (tie / codes.astype(np.float64)).astype(np.float32)
    tricky = (codes * scales.astype(np.float64) > tie) & (codes * scales == tie)
    weight = QuantizedWeight.from_int8(codes[tricky, None], scales[tricky])
    assert set(weight.dequantize("bf16").astype(np.float64).flat) == {1 + 2.0**-7}


def test_a_weight_cannot_change():
    codes, scales = np.ones((2, 4), np.int8), np.ones(2, np.float32)
    weight = QuantizedWeight.from_int8(codes, scales)
    codes[:], scales[:] = 0, 0
    assert (weight.dequantize() == 1).all() and weight.nbytes == 16
    assert not weight.codes.flags.writeable and not copy.deepcopy(weight).scales.flags.writeable
    with pytest.raises(dataclasses.FrozenInstanceError):
        weight.group_size = 2
    assert repr(weight) == "QuantizedWeight(int8, shape=(2, 4), group_size=4, scales=float32, nbytes=16)"


def test_constructors_take_torch_tensors_and_leave_them_alone():
    torch = pytest.importorskip("torch")
    tensors, dense = gptq_layer(bits=8)
    given = {name: torch.from_numpy(array) for name, array in tensors.items()}
    for _ in range(2):
        assert_array_equal(QuantizedWeight.from_gptq(**given, bits=8, group_size=32).dequantize(), dense)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bits": 5}, IronValueError, "2, 3, 4 or 8, but got 5"),
        ({"bits": 8}, IronValueError, r"qweight must have shape \[16, 32\].*\[8, 32\]"),
        ({"group_size": 16}, IronValueError, r"scales must have shape \[4, 32\].*\[2, 32\]"),
        ({"group_size": 0}, IronValueError, "group_size must be positive"),
        ({"group_size": 32.0}, IronTypeError, "group_size must be an integer"),
        ({"qweight": np.zeros((8, 32), np.int64)}, IronTypeError, "int32 or uint32, but got int64"),
        ({"qzeros": np.zeros(4, np.int32)}, IronValueError, "qzeros must have two axes"),
        ({"g_idx": np.full(64, 2)}, IronValueError, r"0\.\.1.*g_idx\[0\] is 2"),
        ({"g_idx": np.zeros(64)}, IronTypeError, "g_idx must hold integers"),
    ],
)
def test_bad_gptq_arguments(change, error, message):
    with pytest.raises(error, match=message):
        QuantizedWeight.from_gptq(**gptq_layer()[0] | {"group_size": 32} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scheme": "int5"}, "scheme must be int4, int8"),
        ({"shape": (2, 7)}, r"codes must have shape \[2, 4\]"),
        ({"shape": (2, 1 << 40)}, "the most we take"),
        ({"zeros": np.full((2, 1), 16, np.uint8)}, r"0\.\.15"),
        ({"scheme": "mxfp4"}, "group_size must be 32"),
    ],
)
def test_construction_validates(change, message):
    weight = QuantizedWeight((2, 4), "int4", np.zeros((2, 2), np.uint8), np.ones((2, 1), np.float16))
    assert (weight.dequantize() == -8).all()
    with pytest.raises(IronValueError, match=message):
        dataclasses.replace(weight, **change)


def test_a_group_size_is_never_guessed():
    with pytest.raises(IronValueError, match="need their size stated"):
        QuantizedWeight.from_int8(np.zeros((2, 10), np.int8), np.ones((2, 3), np.float32))
