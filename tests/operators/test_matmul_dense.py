"""WeightOnlyMatmul on dense weights, against NumPy in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.numerics import BF16, F16, F32, assert_identical, normal, relative_l2, seeds, wide

import iron
from iron.errors import IronTypeError, IronValueError
from iron.operators import Add, DynamicInt8Matmul, WeightOnlyMatmul
from iron.operators.common.sample_weights import sample_weight

SMALL = {"num_aie_columns": 2, "num_channels": 2}


@settings(max_examples=15)
@given(
    m=st.sampled_from([3, 1, 0, 8, 9, 33, 130]),
    n=st.integers(0, 200),
    k=st.integers(0, 200),
    has_bias=st.booleans(),
    seed=seeds,
)
def test_any_shape(place, m, n, k, has_bias, seed):
    op, x, weight = WeightOnlyMatmul(**SMALL, **place), normal((m, k), BF16, seed), normal((n, k), BF16, 1)
    bias = normal(n) if has_bias else np.zeros(n)
    y = op(x, op.repack(weight, bias if has_bias else None))
    exact, sizes = wide(x) @ wide(weight).T + bias, np.abs(wide(x)) @ np.abs(wide(weight)).T + np.abs(bias)
    assert y.shape == (m, n)
    assert (np.abs(wide(y) - exact) <= 2.0**-8 * np.abs(exact) + 2.0**-15 * sizes).all()


@pytest.mark.parametrize("dtype", [BF16, F16, F32, np.float64])
def test_any_float_matrix_is_held_as_bf16(dtype):
    op, weight = WeightOnlyMatmul(), normal((70, 45), F32).astype(dtype).T
    packed = op.repack(weight)
    assert packed.scheme == "bf16"
    assert np.array_equal(op.unpack(packed)[0], wide(weight.astype(BF16)))


def test_what_is_no_float_matrix_is_refused():
    with pytest.raises(IronTypeError, match="int8"):
        WeightOnlyMatmul().repack(np.ones((4, 4), np.int8))
    with pytest.raises(IronValueError, match="two axes"):
        WeightOnlyMatmul().repack(np.ones(4, F32))
    with pytest.raises(IronTypeError, match="QuantizedWeight"):
        DynamicInt8Matmul().repack(np.ones((4, 4), F32))


@pytest.mark.parametrize("rows", [2, 9])
@pytest.mark.parametrize("k", [2, 20, 66])
def test_what_lies_beside_x_does_not_count(rows, k, place):
    op, x = WeightOnlyMatmul(**SMALL, **place), normal((rows, 128), BF16)
    packed = op.repack(normal((64, k), BF16))
    x[:, k:] = np.nan
    program = iron.Program(lambda x: op(x[:, :k], packed))
    assert program.cost(x).host_steps == 0
    assert_identical(program(x), op(x[:, :k].copy(), packed))


@pytest.mark.parametrize("rows", [1, 5, 21])
@pytest.mark.parametrize("scheme", ["q4_k", pytest.param("q8_0", marks=pytest.mark.extensive)])
def test_a_lora_branch_runs_on_the_cores_of_the_quantized_matmul(rows, scheme, place):
    int8, dense, add = DynamicInt8Matmul(32, **place), WeightOnlyMatmul(**place), Add(**place)
    weight, a, b = sample_weight((128, 256), 0, scheme, 32), normal((16, 256), BF16), normal((128, 16), BF16)
    base, down, up = int8.repack(weight), dense.repack(a), dense.repack(b)
    program = iron.Program(lambda x: add(int8(x, base), dense(dense(x, down), up)))
    x = normal((rows, 256), BF16, 3)
    cost = program.cost(x)
    assert (cost.dispatches, cost.image_switches, cost.host_steps) == (1, 0, 0)
    assert program.designs(x)[0].image.name.count("gem") == 1
    assert relative_l2(program(x), wide(x) @ (weight.dequantize("float64") + wide(b) @ wide(a)).T) < 0.01
