"""Matmuls as steps of a program."""

import numpy as np
import pytest
from support.numerics import BF16, F32, assert_identical, normal, random_bits

import iron
from iron.operators import DequantI32, DynamicInt8Matmul, GemmI8, RMSNorm, WeightOnlyMatmul
from iron.operators.common.sample_weights import sample_weight

MATMULS = {
    "bf16": WeightOnlyMatmul,
    "rows": DynamicInt8Matmul,
    "groups": lambda **k: DynamicInt8Matmul(32, **k),
}


def assert_one_dispatch(function, *inputs):
    program = iron.Program(function)
    cost = program.cost(*inputs)
    assert (cost.dispatches, cost.image_switches, cost.host_steps) == (1, 0, 0)
    assert_identical(program(*inputs), function(*inputs))


def chain(op, weights):
    packed = [op.repack(weight) for weight in weights]

    def function(x):
        for each in packed:
            x = op(x, each)
        return x

    return function


@pytest.mark.parametrize("matmul", MATMULS)
@pytest.mark.parametrize("rows", [1, 2, 21])
def test_two_matmuls(matmul, rows, place):
    weights = [sample_weight(shape, 0, "int4", 32) for shape in [(192, 576), (576, 192)]]
    assert_one_dispatch(chain(MATMULS[matmul](**place), weights), normal((rows, 576), BF16))


@pytest.mark.parametrize("rows", [1, 2, 9])
@pytest.mark.parametrize("k", [512, 768])
@pytest.mark.parametrize("schemes", [("q4_k", "q6_k"), ("q5_0", "q8_0", "q4_k", "q6_k")], ids="+".join)
def test_one_image_serves_a_mix_of_formats(schemes, k, rows, place):
    op, x = DynamicInt8Matmul(32, **place), normal((rows, k), BF16)
    assert_one_dispatch(chain(op, [sample_weight((k, k), 0, scheme, 32) for scheme in schemes]), x)


@pytest.mark.parametrize(("scheme", "bits"), [("q4_0", 4.5), ("q4_k", 4.5), ("q6_k", 6.75), ("q8_0", 9)])
def test_the_bits_that_a_weight_takes_from_dram_beside_another_format(scheme, bits):
    op, x = DynamicInt8Matmul(32), normal((1, 2048), BF16)
    other = sample_weight((2048, 2048), 0, "q6_k" if bits == 4.5 else "q4_k", 32)
    few, many = (
        iron.Program(chain(op, [other, sample_weight((n, 2048), 0, scheme, 32)])).cost(x).dram_bytes
        for n in (512, 4608)
    )
    assert bits <= 8 * (many - few) / (4096 * 2048) < 1.01 * bits  # x is sent again for each strip


@pytest.mark.parametrize("rows", [1, 21])
@pytest.mark.parametrize("given", ["packed", "constant", "input"])
def test_an_int8_gemm_feeds_a_norm(given, rows, place):
    gemm, dequantize, norm = GemmI8(**place), DequantI32(-1, **place), RMSNorm(**place)
    a, b = random_bits((rows, 576), np.int8), random_bits((192, 576), np.int8, 1)
    scales, gamma, columns = np.abs(normal((rows, 1), F32)), normal(192, BF16), normal(192, F32)
    weight = gemm.repack(b) if given == "packed" else b

    def function(a, scales, b=weight):
        return norm(dequantize(gemm(a, b), scales, column_scales=columns), gamma)

    inputs = (a, scales, b) if given == "input" else (a, scales)
    program = iron.Program(function)
    assert program.cost(*inputs).host_steps == 0
    assert_identical(program(*inputs), function(*inputs))


def test_a_slice_of_columns_is_read_where_it_lies(place):
    op = WeightOnlyMatmul(**place)
    packed = op.repack(sample_weight((64, 96), 0, "int4", 32))
    assert_one_dispatch(lambda x: op(x[:, 32:128], packed), normal((5, 160), BF16))
