"""Fused steps give the bits of the same operators called one by one, and `cpu` has no part in it."""

import numpy as np
import pytest
from support.numerics import BF16, F32, assert_identical, normal

import iron
from iron.operators import GLU, BlockFloatMatmul, DynamicInt8Matmul, RMSNorm, WeightOnlyMatmul
from iron.operators.matmul.trials import sample_any_weight

K = 256


def labels(program, *inputs):
    return [step.operator for step in program.cost(*inputs).steps]


def gated_mlp(matmul, glu, scheme, width, group_size=32, swapped=False):
    bias = normal((2 * width,), F32)
    up = matmul.repack(sample_any_weight((2 * width, K), 0, scheme, group_size), bias)
    down = matmul.repack(sample_any_weight((64, width), 1, scheme, group_size))

    def mlp(x):
        both = matmul(x, up)
        halves = both[:, :width], both[:, width:]
        return matmul(glu(*(halves[::-1] if swapped else halves)), down)

    return mlp


@pytest.mark.first(2)
@pytest.mark.parametrize(
    ("npu", "make", "scheme", "activation", "rows", "width", "options"),
    [
        ("npu1", lambda **on: DynamicInt8Matmul(32, **on), "q4_0", "silu", 9, 256, {}),
        ("npu2", BlockFloatMatmul, "q4_0", "silu", 300, 576, {}),
        ("npu2", BlockFloatMatmul, "q4_k", "gelu", 21, 256, {"swapped": True}),
        ("npu1", DynamicInt8Matmul, "int8", "gelu_erf", 130, 64, {"group_size": -1}),
        ("npu2", WeightOnlyMatmul, "int4", "silu", 40, 128, {}),
        ("npu1", lambda **on: WeightOnlyMatmul(num_channels=1, **on), "bf16", "silu", 17, 192, {}),
    ],
)
def test_a_glu_joins_the_gemm_before_it(npu, make, scheme, activation, rows, width, options):
    on = {"backend": "sim", "target": npu}
    matmul = make(**on)
    mlp = gated_mlp(matmul, GLU(activation, **on), scheme, width, **options)
    program, x = iron.Program(mlp), normal((rows, K), BF16)
    assert f"{type(matmul).__name__} and GLU" in labels(program, x) and "GLU" not in labels(program, x)
    assert_identical(program(x), mlp(x))


@pytest.mark.parametrize("case", ["few rows", "half strips", "product returned", "product read again"])
def test_it_stays_apart_where_it_must(case):
    on = {"backend": "sim", "target": "npu1"}
    matmul, glu, width = DynamicInt8Matmul(32, **on), GLU(**on), 96 if case == "half strips" else 128
    packed = matmul.repack(sample_any_weight((2 * width, K), 0, "q4_0", 32))

    def function(x):
        both = matmul(x, packed)
        gated = glu(both[:, :width], both[:, width:])
        more = {"product returned": lambda: both, "product read again": lambda: glu(both, both)}
        return gated, more.get(case, lambda: gated)()

    program, x = iron.Program(function), normal((8 if case == "few rows" else 16, K), BF16)
    assert "GLU" in labels(program, x)
    for ours, expected in zip(program(x), function(x), strict=True):
        assert_identical(ours, expected)


@pytest.mark.parametrize("rows", [24, pytest.param(100, marks=pytest.mark.extensive)])
def test_a_norm_before_block_floats_reads_its_rows_once(rows):
    on, width = {"backend": "sim", "target": "npu2"}, 1024
    norm, matmul, weight = RMSNorm(**on), BlockFloatMatmul(**on), normal((width,), F32)
    packed = matmul.repack(sample_any_weight((width, width), 0, "q4_0", 32))

    def function(h, x):
        for _ in range(3):
            y, x = norm(h, weight, residual=x)
            h = matmul(y, packed)
        return h, x

    h, x = normal((rows, width), BF16), normal((rows, width), F32)
    x[1] *= 2.0**70
    x[2], h[2] = x[2] * 2.0**-70, 0
    program = iron.Program(function)
    # It reads 6 bytes a value, and writes 6. The last one's sum is a result, so that one reads twice.
    norms = [step.dram_bytes // x.size for step in program.cost(h, x).steps if step.operator == "RMSNorm"]
    assert norms == [12, 12, 18]
    for ours, expected in zip(program(h, x), function(h, x), strict=True):
        assert_identical(ours, expected)
    assert np.isfinite(program(h, x)[0].astype(F32)).all()
