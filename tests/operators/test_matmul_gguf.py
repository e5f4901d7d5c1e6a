"""The matmuls on GGUF's types, against the `gguf` package, and with x in groups of 32."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.gguf_blocks import judged, random_blocks
from support.numerics import BF16, F16, F32, WIDE, assert_identical, cast, normal, relative_l2, wide
from support.weights import INTEGER_FORMATS, assert_bounded, random_weight

from iron.errors import IronValueError
from iron.formats import BLOCK_SCHEMES, BlockWeight
from iron.operators import DynamicInt8Matmul, QuantizeI8, WeightOnlyMatmul
from iron.operators.common.sample_weights import sample_weight

pytestmark = pytest.mark.variants

MATMULS = {
    "bf16": WeightOnlyMatmul,
    "rows": DynamicInt8Matmul,
    "groups": lambda **k: DynamicInt8Matmul(32, **k),
}
ROUNDING = {"bf16": 2.0**-7 + 2.0**-10, "rows": 2.0**-8 + 2.0**-13, "groups": 2.0**-6 + 2.0**-12}
SMALL = {"num_aie_columns": 1}

each_matmul = pytest.mark.parametrize("matmul", MATMULS)
each_design = pytest.mark.parametrize("rows", [2, 11], ids=["gemv", "gemm"])
each_scheme = pytest.mark.parametrize(
    "scheme",
    [s if s in ("q4_k", "q6_k") else pytest.param(s, marks=pytest.mark.extensive) for s in BLOCK_SCHEMES],
)


def term_sizes(weight):
    """|w|, but with offsets |w - m| + |m|, where m is the value of the middle code."""
    if weight.offsets is None:
        return np.abs(weight.dequantize())
    middle = (weight.offsets + 2 ** (weight.spec.bits - 1) * wide(weight.scales)).repeat(weight.group_size, 1)
    return np.abs(weight.dequantize() - middle) + np.abs(middle)


def assert_multiplies(matmul, op, x, weight, bias=None):
    """Against x as its quantizing leaves it, which is far tighter than the promise."""
    packed, seen, k = op.repack(weight, bias), wide(x), x.shape[-1]
    y = op(x, packed)
    if matmul != "bf16":
        codes, scales = QuantizeI8(op.group_size, backend="cpu")(x)
        seen = codes * wide(scales).repeat(op.group_size or k, axis=-1)[..., :k]
    dense = judged(weight.scheme, weight.blocks) if isinstance(weight, BlockWeight) else weight.dequantize()
    added = 0 if bias is None else wide(bias)
    exact, size = seen @ wide(dense).T + added, np.abs(seen) @ term_sizes(weight).T + np.abs(added)
    assert_bounded(y, x.dtype, exact, (ROUNDING[matmul] + k * 2.0**-23) * size)
    assert relative_l2(y, exact) < 0.005
    assert op.check(y, x, packed).ok


@pytest.mark.parametrize("scheme", BLOCK_SCHEMES)
@each_matmul
def test_records_hold_any_block(matmul, scheme):
    op, blocks = MATMULS[matmul](), random_blocks(scheme, 70, 9)
    values, expected = op.unpack(op.repack(BlockWeight(scheme, blocks)))[0], judged(scheme, blocks)
    finite = np.isfinite(expected) & (np.abs(expected) < 2.0**120)
    assert finite.mean() > 0.9
    # `gguf` rounds to f32, before an offset cancels too.
    error, largest = np.abs(values - expected)[finite], np.abs(expected)[finite].max()
    assert (
        error
        <= (2.0**-8 * (matmul == "groups") + 2.0**-22) * np.abs(expected[finite])
        + 2.0**-22 * largest * BlockWeight(scheme, blocks).spec.offsets
    ).all()


@pytest.mark.parametrize(
    ("scheme", "bits"),
    [("q4_0", 4.5), ("q4_k", 4.5), ("q5_0", 5.5), ("q5_k", 5.5), ("q6_k", 6.5625), ("q8_0", 8.5)],
)
@each_matmul
def test_records_are_as_wide_as_the_file(matmul, scheme, bits):
    weight = sample_weight((128, 576), 0, scheme, 32)
    assert MATMULS[matmul]().repack(weight).nbytes == weight.nbytes == np.prod(weight.shape) * bits / 8


@each_matmul
@each_design
@each_scheme
@pytest.mark.spread(20)
def test_every_type(matmul, scheme, rows, place):
    op, weight = MATMULS[matmul](**place, **SMALL), sample_weight((70, 544), 0, scheme, 32)
    x = normal((rows, weight.shape[1]), BF16)
    assert_multiplies(matmul, op, x, weight, normal(70) / 100)
    assert_multiplies(matmul, op, cast(wide(x) + 3, BF16), weight)


@each_matmul
@each_design
@each_scheme
def test_each_weight_meets_its_own_activation(matmul, scheme, rows):
    op, weight = MATMULS[matmul](), sample_weight((70, 288), 0, scheme, 32)
    packed, x = op.repack(weight), np.eye(weight.shape[1], dtype=F32)
    y = op(x, packed) if rows > 2 else np.stack([op(row, packed) for row in x])
    assert_bounded(y, F32, weight.dequantize().T, (ROUNDING[matmul] + 2.0**-8) * term_sizes(weight).T)


@each_matmul
@each_design
@pytest.mark.parametrize("scale", [6e-8, 5e-5, -60000, 0])
def test_f16_scales_of_any_size(matmul, rows, scale, place):
    blocks = sample_weight((64, 256), 0, "q4_k", 32).blocks.copy()
    blocks[:, :4].view(F16)[:] = scale
    op, weight = MATMULS[matmul](**place, **SMALL), BlockWeight("q4_k", blocks)
    if scale:
        assert_multiplies(matmul, op, normal((rows, 256), BF16), weight)
    else:
        assert not wide(op(normal((rows, 256), BF16), op.repack(weight))).any()


@each_design
@pytest.mark.first(2)
@pytest.mark.parametrize("kind", INTEGER_FORMATS)
def test_groups_with_any_weight_shape_and_dtype(kind, rows, place):
    op = DynamicInt8Matmul(32, **place, **SMALL)
    for k, dtype in zip((576, 200, 2048), WIDE.values(), strict=True):
        weight = random_weight((45, k), **INTEGER_FORMATS[kind])
        assert_multiplies("groups", op, normal((rows, k), dtype), weight, normal(45))


@each_design
@pytest.mark.parametrize(("scale", "size_of_x"), [(1e-25, 1e20), (1e25, 1e-20), (1e-12, 1e-12)])
def test_groups_with_huge_and_tiny_values(rows, scale, size_of_x, place):
    weight = random_weight((8, 256), scales=F32)
    weight = type(weight)(
        weight.shape, "int4", weight.codes, weight.scales * F32.type(scale), weight.zeros, 128
    )
    x = cast(normal((rows, 256)) * size_of_x, BF16)
    assert_multiplies("groups", DynamicInt8Matmul(32, **place, **SMALL), x, weight)


@each_design
def test_in_groups_an_outlier_coarsens_only_its_neighbours(rows):
    weight, x = random_weight((64, 2048), order="shuffled"), normal((rows, 2048), BF16)
    x[:, 7] = 300
    exact = wide(x) @ weight.dequantize().T
    errors = []
    for op in (DynamicInt8Matmul(), DynamicInt8Matmul(32)):
        packed = op.repack(weight)
        y = op(x, packed)
        assert op.check(y, x, packed).ok
        errors.append(relative_l2(y, exact))
    assert errors[1] < errors[0] / 4


@each_design
@pytest.mark.parametrize("scheme", ["q4_0", "q4_k"])
def test_in_groups_what_is_not_finite_spoils_its_row_alone(scheme, rows, place):
    op, x = DynamicInt8Matmul(32, **place, **SMALL), normal((rows, 256), BF16)
    packed = op.repack(sample_weight((64, 256), 0, scheme, 32))
    clean = op(x, packed)
    for value in (np.nan, -np.inf):
        x[0, 255] = value
        y = op(x, packed)
        assert not np.isfinite(wide(y[0])).any()
        assert_identical(y[1:], clean[1:])


def test_stacked_blocks():
    op = DynamicInt8Matmul(32)
    weights = [sample_weight((n, 512), n, "q6_k", 32) for n in (96, 32, 70)]
    assert_array_equal(op.unpack(op.repack(weights))[0], np.vstack([w.dequantize() for w in weights]))
    assert not op.can_stack([weights[0], sample_weight((32, 512), 0, "q4_k", 32)])


def test_only_groups_of_32():
    with pytest.raises(IronValueError, match=r"must be 32, or None.*got 64"):
        DynamicInt8Matmul(64)
