from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import golden
from support.gguf_blocks import judged, random_blocks
from support.numerics import (
    BF16,
    E4M3,
    F16,
    F32,
    WIDE,
    assert_ulps,
    cast,
    every_value,
    is_subnormal,
    normal,
    seeds,
    unless_flushed,
)
from support.weights import FORMATS, LAYERS, random_weight

from iron import QuantizedWeight, load_weights
from iron.errors import IronTypeError
from iron.formats import BLOCK_SCHEMES, SCHEMES, BlockWeight
from iron.formats.minifloat import round_to
from iron.operators import DequantWeight

pytestmark = pytest.mark.variants


def assert_dequantizes(op, weight, where=True):
    y, exact = op(weight), weight.dequantize()
    assert_ulps(y, round_to(exact, BF16), int(weight.scales.dtype == F32), where & unless_flushed(y, exact))


@pytest.mark.parametrize("name", golden.CHECKPOINTS)
def test_golden_checkpoints(name, on):
    weights, expected, op = load_weights(golden.checkpoint(name)), golden.expected(name), DequantWeight(**on)
    for weight in weights.values():
        assert_dequantizes(op, weight)
    for layer in LAYERS:
        dense = expected[f"{layer}.weight"]
        if dense.dtype == BF16:
            assert_ulps(op(weights[layer]), dense, int(weights[layer].scales.dtype == F32))
        else:  # the tool rounded to fp16
            np.testing.assert_allclose(cast(op(weights[layer]), F32), dense, 2**-8 + 2**-11, 2**-24)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_zero_points_that_wrap(version, on):
    v = golden.vectors("gptq_zero_wrap")
    parts = v["qweight"], v["scales"], v[f"gptqmodel.qzeros_{version}"], v["g_idx"]
    weight = QuantizedWeight.from_gptq(*parts, group_size=32, v2=version == "v2")
    assert_ulps(DequantWeight(**on)(weight), cast(v["true_weight"], BF16))


def test_a_gpt_oss_expert(on):
    v = golden.vectors("gpt_oss_mxfp4")
    weight = QuantizedWeight.from_mx(v["blocks"][1], v["scales"][1], "e2m1")
    assert_ulps(DequantWeight(**on)(weight), v["dequant"][1].T)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_our_own_quantizer(scheme, place):
    assert_dequantizes(DequantWeight(**place), QuantizedWeight.quantize(normal((33, 75)), scheme))


@pytest.mark.parametrize("dtype", WIDE)
@pytest.mark.parametrize("scheme", ["int4", "int8", "fp8"])
def test_scales_of_every_size_and_sign(scheme, dtype, place):
    """Infinite, NaN and fp16 subnormal ones too, over random codes and zero points."""
    scales = every_value(WIDE[dtype])
    specials = cast([0, -0.0, np.inf, -np.inf, np.nan, 2**-24, 65504], scales.dtype)
    scales = np.concatenate([specials.repeat(8), scales[:: len(scales) // 5000]])[:, None]
    weight = replace(random_weight((len(scales), 128), scheme, zeros=True), scales=scales)
    assert_dequantizes(DequantWeight(**place), weight, where=~is_subnormal(scales))


def test_every_fp16_scale_is_exact_for_every_int4_code(place):
    scales = every_value(F16).reshape(-1, 1)
    codes = np.broadcast_to(np.uint8([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2), (len(scales), 16))
    weight = QuantizedWeight((len(scales), 32), "int4", codes, scales, np.zeros(scales.shape, np.uint8), 32)
    assert_dequantizes(DequantWeight(**place), weight)


def test_every_code(place):
    op, codes = DequantWeight(**place), np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    each_row, scales = codes.T[:, :1], normal((256, 1), F16)
    assert_dequantizes(
        op, QuantizedWeight((256, 256), "int8", codes.view(np.int8), scales, each_row.view(np.int8))
    )
    assert_dequantizes(op, QuantizedWeight.from_fp8(codes.view(E4M3), scales))
    assert_dequantizes(op, QuantizedWeight.from_mx(codes, each_row.repeat(8, axis=1)))
    assert_dequantizes(op, QuantizedWeight.from_mx(codes, each_row.repeat(16, axis=1), "e2m1"))


@pytest.mark.parametrize("kind", FORMATS)
@given(st.integers(0, 70), st.integers(0, 700), seeds)
def test_any_shape(kind, place, n, k, seed):
    assert_dequantizes(DequantWeight(**place), random_weight((n, k), **FORMATS[kind], seed=seed))


@pytest.mark.parametrize("order", [None, "shuffled", "uneven"])
@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_any_group_size_and_order(scheme, order, place):
    for group_size in (1, 7, 16, 32, 48, 64, 96, 128, 160, 256, 1000, -1):
        for k in (1, 50, 255, 384, 517):
            weight = random_weight((5, k), scheme, group_size, zeros=True, order=order)
            assert_dequantizes(DequantWeight(**place), weight)


def assert_dequantizes_blocks(op, scheme, blocks):
    """Against the gguf package, whose f32 result is rounded already where there is an offset."""
    exact = judged(scheme, blocks).astype(np.float64)
    y = op(BlockWeight(scheme, blocks))
    allowed = int(scheme not in ("q4_0", "q5_0", "q8_0", "iq4_nl", "mxfp4_gguf"))
    assert_ulps(y, round_to(exact, BF16), allowed, unless_flushed(y, exact))


@pytest.mark.parametrize("scheme", BLOCK_SCHEMES)
def test_gguf_blocks_of_arbitrary_bytes(scheme, place):
    """So scales of every size and sign, subnormal, infinite and NaN ones too."""
    op = DequantWeight(**place)
    for rows, count in ((1, 1), (3, 5), (61, 37)):
        assert_dequantizes_blocks(op, scheme, random_blocks(scheme, rows, count))
    weight = BlockWeight(scheme, random_blocks(scheme, 64, 1))
    if not weight.block.has_power:
        records = weight.records().copy()
        records["d"][:, 0, 0] = np.tile([0, -0.0, np.inf, -np.inf, np.nan, 2**-24, 65504, -65504], 8)
        assert_dequantizes_blocks(op, scheme, records.view(np.uint8))
    for empty in (weight.take_rows([]), BlockWeight(scheme, weight.blocks[:, :0])):
        assert op(empty).shape == empty.shape


@pytest.mark.parametrize("scheme", ["q4_1", "q5_1", "q2_k", "q4_k", "q5_k"])
def test_an_offset_that_cancels_loses_nothing(scheme, place):
    """Each block's offset is the f16 nearest to what takes one of its weights to zero."""
    (weight,) = DequantWeight().example((2000, 32), scheme=scheme)
    records, parts = weight.records().copy(), weight.fields()
    product = weight.scales[:, 0].astype(np.float64) * parts.codes[:, 0]
    records["e"][:, 0, 0] = (
        -product if parts.sub_offsets is None else product / parts.sub_offsets[:, 0].clip(1)
    )
    blocks = records.view(np.uint8)
    assert np.median(np.abs(judged(scheme, blocks)[:, 0]) / np.abs(product).clip(1e-30)) < 2**-10
    assert_dequantizes_blocks(DequantWeight(**place), scheme, blocks)


def test_a_dense_matrix_is_refused():
    with pytest.raises(IronTypeError, match=r"QuantizedWeight.*ndarray.*QuantizedWeight\.quantize"):
        DequantWeight()(normal((4, 32)))
