"""Attention in block floats, which only `sim` for npu2 runs."""

import numpy as np
import pytest
from support.numerics import BF16, F32, assert_identical, wide

import iron
from iron.operators import Attention, BlockFloatAttention, BlockFloatMatmul
from iron.operators.attention.op import random_inputs

NPU2 = {"backend": "sim", "target": "npu2"}


def attend(*inputs, **options):
    op = BlockFloatAttention(**NPU2, **options)
    assert [design.image.name for design in op.designs(*inputs)] == ["bfp_gemm"]
    y = op(*inputs)
    assert op.check(y, *inputs).ok
    return y


def relative_error(y, *inputs):
    expected = wide(Attention().reference(*inputs))
    return np.linalg.norm(wide(y) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("positions", "tokens", "heads", "kv_heads", "size", "grid"),
    [
        (203, 100, 9, 3, 64, {}),
        (12, 12, 2, 2, 64, {}),
        (600, 532, 4, 1, 64, {"num_aie_columns": 3}),
        (77, 36, 7, 1, 128, {"num_aie_columns": 1}),
        (300, 300, 2, 2, 128, {"num_aie_columns": 2, "num_channels": 1}),
        (70, 16, 64, 1, 64, {}),
    ],
)
def test_any_shape_and_grid(positions, tokens, heads, kv_heads, size, grid):
    inputs = random_inputs(positions, 0, tokens, heads, kv_heads, size)
    assert relative_error(attend(*inputs, **grid), *inputs) < 0.015


def test_a_query_depends_neither_on_the_cut_nor_on_what_follows_it():
    q, k, v = random_inputs(160, tokens=160, heads=6)
    v[101:] *= 1000  # These share their blocks with positions 96 to 100.
    whole, op = attend(q, k, v), BlockFloatAttention(**NPU2, num_aie_columns=3)
    keys, values = (iron.Array.zeros((400, 2, 64), "bf16") for _ in range(2))
    program = iron.Program(lambda q, end: op(q, keys[:end], values[:end]))
    for end in (16, 101, 131):
        for cache, real in ((keys, k), (values, v)):
            cache[...] = np.concatenate([real[:end], np.full((400 - end, 2, 64), np.nan, BF16)])
        assert_identical(program(q[end - 16 : end], end), whole[end - 16 : end])


def test_a_large_channel_of_the_keys_spoils_no_score():
    """Qwen2's keys have a bias of hundreds in a few channels, which the softmax cancels."""
    q, k, v = random_inputs(128, tokens=64)
    k[..., 3::8], q[..., 3::8] = 200, q[..., 3::8] / 16
    assert relative_error(attend(q, k, v), q, k, v) < 0.02


def test_a_first_position_that_takes_most_weight_does_not_drown_the_others():
    q, k, v = random_inputs(128, tokens=64)
    q[..., 0], k[:, :, 0], k[0, :, 0], v[0] = 8, 0, 9, 0
    assert relative_error(attend(q, k, v), q, k, v) < 0.015


@pytest.mark.parametrize("factor", [2.0**-60, 40.0, 2.0**20])
def test_scores_from_tiny_to_huge(factor):
    q, k, v = random_inputs(150, tokens=48)
    rising = np.linspace(0.1, 1, len(k), dtype=F32)[:, None, None]
    assert np.isfinite(wide(attend(q, (k * rising * factor).astype(BF16), v))).all()


@pytest.mark.parametrize(
    ("options", "variant"),
    [({"window": 20}, {}), ({}, {"tokens": 18}), ({}, {"head_size": 96}), ({}, {"cache": "e4m3"})],
)
@pytest.mark.first(1)
def test_any_other_call_has_the_bits_of_attention(options, variant):
    inputs = random_inputs(60, **{"tokens": 16} | variant)
    assert_identical(*(kind(**options, **NPU2)(*inputs) for kind in (BlockFloatAttention, Attention)))


@pytest.mark.parametrize("scheme", ["q4_0", "q6_k", "q8_0", "int4"])
@pytest.mark.first(1)
def test_it_takes_turns_with_a_matmul_on_the_same_cores(scheme):
    matmul, attention = BlockFloatMatmul(**NPU2), BlockFloatAttention(**NPU2)
    x, packed = matmul.example((768, 512), scheme=scheme, rows=48)

    def block(x):
        qkv = matmul(x, packed).reshape(48, 12, 64)
        return matmul(attention(qkv[:, :8], qkv[:, 8:10], qkv[:, 10:]).reshape(48, 512), packed)

    program = iron.Program(block)
    assert [design.image.name for design in program.designs(x)] == ["rows+bfp_gemm"]
    assert_identical(program(x), block(x))
