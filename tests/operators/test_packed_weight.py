import copy
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.numerics import BF16, E4M3, F16, F32, assert_identical, assert_ulps, cast, normal
from support.weights import FORMATS, INTEGER_FORMATS, random_weight

from iron.backends.host import profile
from iron.errors import DesignError, IronTypeError, IronValueError, IronWarning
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
def test_a_gemv_reads_little_more_than_the_checkpoint_holds(matmul, target):
    n = k = 4096
    qweight, scales, qzeros = n * k // 2, 2 * n * k // 128, n * k // 128 // 2
    op = matmul(backend="sim", target=target)
    packed = op.repack(random_weight((n, k)))
    with profile() as runs:
        op(normal(k, BF16), packed)
    (run,) = runs
    assert qweight < run.dram_read + run.dram_written < 1.1 * (qweight + scales + qzeros)


def test_no_int32_sum_reaches_dram():
    op = DynamicInt8Matmul(backend="sim", num_aie_columns=1)
    with profile() as runs:
        y = op(normal((128, 256), BF16), op.repack(random_weight((128, 256), "int8", -1)))
    assert sum(run.dram_written for run in runs) == y.nbytes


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


@each_matmul
def test_repack_says_what_a_tile_does_not_fit(matmul):
    with pytest.raises(DesignError, match="lower tile_size"):
        matmul(tile_size=1 << 17).repack(WEIGHT)
    op = matmul(tile_size=16384)
    with pytest.warns(IronWarning, match="fits the GEMV.*more than 2 rows.*lower tile_size"):
        packed = op.repack(WEIGHT)
    assert "gemv" in op.mlir(X[:2], packed)
    with pytest.raises(DesignError, match="lower tile_size"):
        op.mlir(X, packed)
    with warnings.catch_warnings(action="error"):
        matmul(tile_size=4096).repack(WEIGHT)


@pytest.mark.filterwarnings("ignore:.*fits the GEMV")
def test_a_foreign_packed_weight_is_refused():
    op = WeightOnlyMatmul(target="npu2")
    for other, message in [
        (DynamicInt8Matmul(target="npu2"), "for WeightOnlyMatmul.*for DynamicInt8Matmul"),
        (WeightOnlyMatmul(target="npu1"), "on npu2.*on npu1"),
        (WeightOnlyMatmul(target="npu2", num_channels=2), "num_channels=4.*num_channels=2"),
        (WeightOnlyMatmul(target="npu2", tile_size=8192), "tile_size=4096.*tile_size=8192"),
    ]:
        for method in (op, op.reference, op.mlir):
            with pytest.raises(IronValueError, match=message):
                method(X, other.repack(WEIGHT))


@each_matmul
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda op: op(X, WEIGHT), IronTypeError, "repack.*QuantizedWeight"),
        (lambda op: op(X[:, :255], op.repack(WEIGHT)), IronValueError, r"256\].*\(3, 255\)"),
        (lambda op: op(X[0, 0], op.repack(WEIGHT)), IronValueError, r"at least 1.*\(\)"),
        (lambda op: op(X.astype(np.float64), op.repack(WEIGHT)), IronTypeError, "float32.*float64"),
        (lambda op: op.repack(X), IronTypeError, "QuantizedWeight.*ndarray"),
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
