import copy
import lzma
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.numerics import BF16, E4M3, F16, F32, assert_identical, assert_ulps, cast, normal
from support.weights import FORMATS, INTEGER_FORMATS, random_weight

from iron.backends.host import profile
from iron.errors import IronTypeError, IronValueError
from iron.operators import DynamicInt8Matmul, WeightOnlyMatmul

each_matmul = pytest.mark.parametrize("matmul", [WeightOnlyMatmul, DynamicInt8Matmul])
each_format = pytest.mark.parametrize(
    ("matmul", "kind"),
    [(WeightOnlyMatmul, kind) for kind in FORMATS] + [(DynamicInt8Matmul, kind) for kind in INTEGER_FORMATS],
)
WEIGHT, X = random_weight((40, 256)), normal((3, 256), BF16)


@each_format
@pytest.mark.parametrize("shape", [(1, 1), (150, 333), (0, 64), (3, 0)], ids=str)
def test_unpack_gives_back_the_weight_and_the_bias(matmul, kind, shape):
    op, bias = matmul(), normal(shape[0])
    for order in (None, "shuffled", "uneven"):
        weight = random_weight(shape, **FORMATS[kind], order=order)
        packed = op.repack(weight, bias)
        assert (packed.shape, packed.scheme, packed.has_bias) == (shape, weight.scheme, True)
        assert_array_equal(op.unpack(packed)[0], weight.dequantize(), strict=True)
        assert_array_equal(op.unpack(packed)[1], bias)
    assert op.unpack(op.repack(weight))[1] is None


@each_matmul
def test_f32_scales_keep_sixteen_bits(matmul):
    weight, op = random_weight((40, 256), scales=F32), matmul()
    assert_allclose(op.unpack(op.repack(weight))[0], weight.dequantize(), rtol=2**-16)


@each_format
def test_weights_stay_at_their_packed_width(matmul, kind):
    weight = random_weight((256, 4096), **FORMATS[kind])
    assert weight.codes.nbytes <= matmul().repack(weight).nbytes < 1.2 * weight.nbytes


@each_matmul
@pytest.mark.parametrize("rows", [1, 2])
def test_a_gemv_reads_little_more_than_the_checkpoint_holds(matmul, rows, target):
    n = k = 4096
    qweight, scales, qzeros = n * k // 2, 2 * n * k // 128, n * k // 128 // 2
    op = matmul(backend="sim", target=target)
    packed = op.repack(random_weight((n, k)))
    with profile() as runs:
        op(normal((rows, k), BF16), packed)
    (run,) = runs
    assert qweight < run.dram_read + run.dram_written < 1.05 * (qweight + scales + qzeros)


def test_no_int32_sum_reaches_dram():
    op, x = DynamicInt8Matmul(backend="sim", num_aie_columns=1), normal((128, 256), BF16)
    with profile() as runs:
        y = op(x, op.repack(random_weight((512, 256), "int8", -1)))
    assert y.nbytes < sum(run.dram_written for run in runs) < y.nbytes + x.nbytes  # x's codes are the rest


@each_matmul
@pytest.mark.parametrize("dtype", [BF16, F16, F32, np.float64, E4M3], ids=str)
def test_a_bias_of_any_float_type(matmul, dtype):
    op, bias = matmul(), normal(40, dtype)
    packed, expected = op.repack(WEIGHT, bias), cast(bias, F32)
    bias[:] = 0  # the packed weight has its own copy
    assert_ulps(op(np.zeros(256, F32), packed), expected)


@each_format
@pytest.mark.first(3)
def test_stacked_weights_give_the_results_side_by_side(matmul, kind, place):
    op = matmul(**place, num_aie_columns=1)
    weights = [random_weight((n, 200), **FORMATS[kind], seed=n) for n in (160, 32, 45)]
    biases = [None, normal(32), None]
    parts = [op.repack(weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    assert op.can_stack(weights) and op.can_stack(parts)
    for stacked in (op.stack(parts), op.repack(weights, biases)):
        for x in (X[:1, :200], X[:, :200]):
            assert len(op.designs(x, stacked)) == 1
            assert_ulps(op(x, stacked), np.concatenate([op(x, part) for part in parts], axis=1))


@each_matmul
def test_weights_stack_whatever_their_scales_and_zero_points(matmul):
    op = matmul()
    weights = [random_weight((32, 200), scales=dtype, order="shuffled") for dtype in (F16, BF16, F16)]
    weights[2] = replace(weights[2], zeros=None)
    assert len({op.repack(weight).nbytes for weight in weights}) == 2
    assert_array_equal(op.unpack(op.repack(weights))[0], np.vstack([w.dequantize() for w in weights]))


def stored(name):
    return pickle.loads(lzma.decompress((Path(__file__).parents[1] / "data" / name).read_bytes()))


def test_operators_and_packed_weights_that_release_0_1_pickled():
    for case in stored("packed_0_1.pickle.xz"):
        op, packed, weight, x = (case[name] for name in ("op", "packed", "weight", "x"))
        values, bias = op.unpack(packed)
        has_lost_bits = weight.scheme == "fp8"  # its f32 scales were packed as two limbs
        assert_allclose(values, weight.dequantize(), rtol=2**-16 * has_lost_bits)
        assert_array_equal(bias, case["bias"])
        assert packed.nbytes <= op.repack(weight, case["bias"]).nbytes
        assert_allclose(op(x, packed), case["y"], rtol=0, atol=2**-14 * np.abs(case["y"]).max())


def test_a_torch_module_that_release_0_1_pickled():
    pytest.importorskip("torch")
    case = stored("linear_0_1.pickle.xz")
    assert case["layer"].dequantize().equal(case["weight"])
    assert_allclose(case["layer"](case["x"]), case["y"], rtol=0, atol=1e-4)


@each_matmul
def test_what_cannot_be_stacked(matmul):
    op, first = matmul(), random_weight((32, 256))
    for weights in (
        [],
        [WEIGHT, first],
        [first, random_weight((32, 250))],
        [first, random_weight((32, 256), group_size=32)],
        [first, random_weight((32, 256), "int8")],
        [first, random_weight((32, 256), order="shuffled")],
    ):
        assert not op.can_stack(weights)
        with pytest.raises(IronValueError, match="stacked weights must agree"):
            op.repack(weights)
    with pytest.raises(IronValueError, match="each of the 2 weights"):
        op.repack([first, first], [None])


@each_matmul
def test_copies_and_other_instances_give_the_same(matmul, place):
    op = matmul(**place)
    packed = op.repack(random_weight((40, 256), order="shuffled"), normal(40))
    for same in (packed, pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed)):
        assert_identical(matmul(**place, num_aie_columns=1)(X, same), op(X, packed))


def test_a_packed_weight_suits_any_target_and_grid_but_no_other_operator():
    op = WeightOnlyMatmul(target="npu2")
    other = WeightOnlyMatmul(target="npu1", num_channels=1, tile_size=8192)
    assert_identical(op(X, other.repack(WEIGHT)), op(X, op.repack(WEIGHT)))
    for user, maker, message in [
        (op, DynamicInt8Matmul(), "for WeightOnlyMatmul.*for DynamicInt8Matmul"),
        (DynamicInt8Matmul(), DynamicInt8Matmul(32), r"is for DynamicInt8Matmul\(group_size=32\)"),
    ]:
        for method in (user, user.reference, user.mlir):
            with pytest.raises(IronValueError, match=message):
                method(X, maker.repack(WEIGHT))


@each_matmul
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda op: op(X, WEIGHT), IronTypeError, "repack.*QuantizedWeight"),
        (lambda op: op(X[:, :255], op.repack(WEIGHT)), IronValueError, r"256\].*\(3, 255\)"),
        (lambda op: op(X[0, 0], op.repack(WEIGHT)), IronValueError, r"at least 1.*\(\)"),
        (lambda op: op(X.astype(np.float64), op.repack(WEIGHT)), IronTypeError, "float32.*float64"),
        (lambda op: op.repack(np.ones((4, 4), np.int8)), IronTypeError, "QuantizedWeight"),
        (lambda op: op.repack(WEIGHT, normal(41)), IronValueError, r"\[40\].*\[41\]"),
        (lambda op: op.repack(WEIGHT, np.arange(40)), IronTypeError, "bias.*int64"),
    ],
)
def test_errors(matmul, call, error, message):
    with pytest.raises(error, match=message):
        call(matmul())


@pytest.mark.parametrize("parts", [None, [1], "abc"])
def test_only_lists_of_weights_stack(parts):
    for method in (WeightOnlyMatmul().stack, WeightOnlyMatmul().can_stack):
        with pytest.raises(IronTypeError, match="but got"):
            method(parts)
