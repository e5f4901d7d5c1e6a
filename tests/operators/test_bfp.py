"""Block floats: the format, its two conversions, and the matmul."""

from dataclasses import replace

import numpy as np
import pytest
from support.host_designs import run_kernel
from support.numerics import BF16, F32, assert_identical, normal, relative_l2, wide

import iron
from iron.errors import IronValueError, SimulationError
from iron.formats.bfp import dequantize_bfp, quantize_bfp
from iron.operators import BlockFloatMatmul, DequantBFP, DynamicInt8Matmul, QuantizeBFP
from iron.operators.common.sample_weights import sample_weight

CHIP = {"backend": "sim", "target": "npu2"}


@pytest.mark.parametrize(
    ("values", "exponent", "mantissas"),
    [
        ([1, 2**-7, 3 * 2**-7, -0.5], 127, [64, 0, 2, -32]),
        ([255 / 128, 1], 128, [64, 32]),
        ([-255 / 128, 1], 127, [-128, 64]),
        ([0], 0, [0]),
        ([np.inf, np.nan, -np.inf], 254, [127, 127, -127]),
    ],
)
def test_the_blocks_that_the_chip_makes(values, exponent, mantissas):
    block = quantize_bfp(np.pad(np.array(values, F32), (0, 8 - len(values))))
    assert [block[0], *block[1:].view(np.int8)] == [exponent, *mantissas, *[0] * (8 - len(mantissas))]


def test_every_bf16_beside_its_neighbours_and_beside_strangers(on):
    every = np.arange(1 << 16, dtype=np.uint16)
    x = np.stack([every, np.random.default_rng(0).permutation(every)]).view(BF16)
    assert_identical(QuantizeBFP(**on)(x), quantize_bfp(x))


def test_every_exponent_with_every_mantissa(on):
    mantissas = np.tile(np.arange(256, dtype=np.uint8).reshape(32, 8), (256, 1))
    blocks = np.column_stack([np.arange(256, dtype=np.uint8).repeat(32), mantissas])
    expected = dequantize_bfp(blocks)
    expected[np.abs(expected) < 2.0**-126] = 0
    expected[np.abs(expected) >= 2.0**128] *= np.inf
    assert np.array_equal(wide(DequantBFP(**on)(blocks)), expected)


def test_a_short_last_block_is_filled_with_zeros():
    x = normal((3, 13), BF16)
    y = DequantBFP()(QuantizeBFP()(x))
    assert y.shape == (3, 16) and not wide(y[:, 13:]).any() and relative_l2(y[:, :13], wide(x)) < 0.01
    with pytest.raises(IronValueError, match="multiple of 9"):
        DequantBFP()(np.zeros(10, np.uint8))


@pytest.mark.first(1)
@pytest.mark.parametrize(
    ("scheme", "options"),
    [("q4_k", {}), ("q6_k", {}), ("q8_0", {}), ("int4", {}), ("int8", {"zeros": True}), ("q5_1", {})],
)
def test_the_product_is_about_as_near_as_that_in_int8(scheme, options):
    op, int8 = BlockFloatMatmul(**CHIP, num_aie_columns=2), DynamicInt8Matmul(32)
    weight, bias = sample_weight((150, 544), 0, scheme, 128, **options), normal(150)
    packed, x = int8.repack(weight, bias), normal((41, weight.shape[1]), BF16)
    y, exact = op(x, packed), wide(x) @ weight.dequantize("float64").T + bias
    assert "bfp_gemm" in op.designs(x, packed)[0].image.name
    assert op.check(y, x, packed).ok
    assert relative_l2(y, exact) < 2 * relative_l2(int8(x, packed), exact)
    assert_identical(op(x[20:29], packed), y[20:29])
    assert not op.check((1.03 * wide(y)).astype(BF16), x, packed).ok


def test_a_scale_that_is_not_finite_spoils_its_channel_alone():
    op, weight = BlockFloatMatmul(**CHIP, num_aie_columns=1), sample_weight((8, 512), 0, "int4", 128)
    scales, x = weight.scales.copy(), normal((9, 512), BF16)
    scales[:2, 1] = np.nan, np.inf
    y = op(x, op.repack(replace(weight, scales=scales), normal(8)))
    assert np.isnan(wide(y[:, :2])).all()
    assert_identical(y[:, 2:], op(x, op.repack(weight, normal(8)))[:, 2:])


@pytest.mark.parametrize("rows", [1, 21])
def test_cpu_gives_the_bits_of_int8(rows):
    op, int8 = BlockFloatMatmul(backend="cpu", target="npu2"), DynamicInt8Matmul(32, backend="cpu")
    packed, x = op.repack(sample_weight((100, 512), 0, "q4_k", 32)), normal((rows, 512), BF16)
    assert_identical(op(x, packed), int8(x, packed))


def test_matmuls_share_the_blocks_of_their_input_and_one_dispatch():
    op = BlockFloatMatmul(target="npu2")
    a, b = (op.repack(sample_weight((128, 256), 0, scheme, 32)) for scheme in ("q4_k", "q6_k"))
    program, x = iron.Program(lambda x: (op(x, a), op(x, b))), normal((32, 256), BF16)
    assert len(program.plan(x).steps) == 3
    assert (program.cost(x).dispatches, program.cost(x).host_steps) == (1, 0)


def stream_kernel(name):
    return run_kernel(CHIP, "blocks.cc", name, [np.zeros((1, 64), BF16)], [(64, BF16)])[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("seeking_after_eight", "pop_seek gives wrong data"),
        ("opening_at_the_second", "multiple of 64 bytes"),
        ("opening_three", "third stream"),
    ],
)
def test_sim_refuses_the_misuses_of_a_stream(name, message):
    assert (wide(stream_kernel("seeking_after_seven")) == 10).all()
    with pytest.raises(SimulationError, match=message):
        stream_kernel(name)
