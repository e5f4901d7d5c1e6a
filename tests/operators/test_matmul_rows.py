"""A few rows in one pass, results in f32, and a row's bits beside any other rows."""

import pickle

import numpy as np
import pytest
from support.numerics import BF16, F32, assert_identical, normal, wide

import iron
from iron.errors import IronValueError
from iron.operators import DynamicInt8Matmul, WeightOnlyMatmul
from iron.operators.matmul.trials import sample_any_weight

ONE_COLUMN = {"num_aie_columns": 1, "num_channels": 2}


def in_groups(**options):
    return DynamicInt8Matmul(32, **options)


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.extensive)


@pytest.mark.parametrize(
    ("matmul", "scheme", "group_size"),
    [
        (in_groups, "q4_k", 32),
        (WeightOnlyMatmul, "bf16", 32),
        slow(in_groups, "q4_0", 32),
        slow(in_groups, "q6_k", 32),
        slow(in_groups, "q5_1", 32),
        slow(in_groups, "int4", 128),
        slow(in_groups, "int8", -1),
        slow(DynamicInt8Matmul, "int4", 128),
        slow(WeightOnlyMatmul, "mxfp4", 32),
        slow(WeightOnlyMatmul, "q2_k", 32),
    ],
)
def test_a_rows_bits_do_not_depend_on_the_rows_beside_it(matmul, scheme, group_size, place):
    op = matmul(out_dtype="f32", **ONE_COLUMN, **place)
    packed = op.repack(sample_any_weight((70, 576), 0, scheme, group_size), normal(70))
    x = normal((150 if place["backend"] == "cpu" else 8, packed.shape[1]), BF16)
    together = op(x, packed)
    assert op.check(together, x, packed).ok
    for first, count in [(0, 1), (7, 1), (1, 2), (3, 5), (0, 8), (100, 41)]:
        rows = slice(first, first + count)
        assert_identical(op(x[rows], packed), together[rows])


@pytest.mark.parametrize("rows", [1, 3, 19])
@pytest.mark.parametrize(("columns", "channels"), [(1, 1), (3, 4)])
def test_an_f32_result_is_what_the_bf16_one_was_rounded_from(rows, columns, channels, place):
    grid = {"num_aie_columns": columns, "num_channels": channels}
    narrow, exact = in_groups(**grid, **place), in_groups(out_dtype="f32", **grid, **place)
    weight, bias, x = sample_any_weight((300, 256), 0, "q4_k", 32), normal(300), normal((rows, 256), BF16)
    y = exact(x, exact.repack(weight, bias))
    assert y.dtype == F32 and (wide(y) != wide(y.astype(BF16))).mean() > 0.9
    assert_identical(y.astype(BF16), narrow(x, narrow.repack(weight, bias)))


@pytest.mark.parametrize("scheme", ["bf16", "int4", "q6_k"])
def test_weights_for_f32_results_stack_pickle_and_unpack(scheme):
    plain, op = WeightOnlyMatmul(), WeightOnlyMatmul("f32")
    weights = [sample_any_weight((n, 256), n, scheme, 32) for n in (64, 128, 21)]
    biases = [normal(64), None, normal(21)]
    expected = plain.unpack(plain.repack(weights, biases))
    for packed in (op.repack(weights, biases), op.stack(list(map(op.repack, weights, biases)))):
        for actual, wanted in zip(op.unpack(pickle.loads(pickle.dumps(packed))), expected, strict=True):
            assert np.array_equal(actual, wanted)
    with pytest.raises(IronValueError, match="multiple of 64"):
        op.repack([sample_any_weight((32, 256), 0, scheme, 32)] * 2)
    with pytest.raises(IronValueError, match="repack the weight"):
        plain(normal((1, 256), BF16), packed)


@pytest.mark.parametrize("schemes", [("q4_0", "q6_k"), ("q5_0", "q8_0", "q4_k", "q6_k")], ids="+".join)
def test_one_to_eight_rows_share_one_image_and_one_read_of_the_weights(schemes, target):
    op, head = in_groups(target=target), in_groups(out_dtype="f32", target=target)
    *layers, last = (sample_any_weight((1024, 1024), 0, scheme, 32) for scheme in schemes)
    packed, packed_head = [op.repack(weight) for weight in layers], head.repack(last)

    @iron.Program
    def model(x):
        for each in packed:
            x = op(x, each)
        return head(x, packed_head)

    inputs = [normal((rows, 1024), BF16) for rows in (1, 2, 8)]
    (image,) = {design.image for x in inputs for design in model.designs(x)}
    assert image.name.count("gemv") == 1
    one, _, eight = (model.cost(x).dram_bytes for x in inputs)
    assert eight < 1.2 * one
