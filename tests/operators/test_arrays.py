"""Odd arrays as inputs and as `out`, and the limits on their sizes."""

import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import arrays
from support.numerics import BF16, F16, F32, as_tuple, assert_identical, normal
from support.registry import as_out, each_operator, example, map_arrays
from support.weights import random_weight

from iron import operators
from iron.errors import IronTypeError, IronValueError
from iron.limits import MAX_ELEMENTS, MAX_K, MAX_K_INT8

SHAPES = [(32, 256), (37, 333)]  # one is used in place, and one padded


@each_operator
@pytest.mark.parametrize("layout", arrays.LAYOUTS)
def test_inputs_in_any_layout(operator, layout, place):
    for shape in SHAPES:
        op, inputs = example(operator, shape, num_aie_columns=1, **place)
        odd = map_arrays(layout, inputs)
        assert_identical(op(*odd), op(*inputs))
        assert_identical(op.reference(*odd), op.reference(*inputs))


def broadcast(array):
    return np.broadcast_to(array[..., :1], array.shape)


def overlapping(array):
    return as_strided(array, strides=(array.itemsize,) * array.ndim)


@each_operator
@pytest.mark.parametrize("view", [broadcast, overlapping])
def test_inputs_whose_elements_share_memory(operator, view, place):
    op, inputs = example(operator, num_aie_columns=1, **place)
    views = map_arrays(view, inputs)
    assert_identical(op(*views), op(*map_arrays(np.ascontiguousarray, views)))


@each_operator
@pytest.mark.parametrize("layout", [layout for layout in arrays.LAYOUTS if layout is not arrays.read_only])
def test_out_in_any_layout(operator, layout, place):
    for shape in SHAPES:
        op, inputs = example(operator, shape, num_aie_columns=1, **place)
        expected = as_tuple(op(*inputs))
        out = [layout(np.ones_like(part)) for part in expected]
        returned = as_tuple(op(*inputs, out=as_out(out)))
        assert all(a is b for a, b in zip(returned, out, strict=True))
        native = (o if o.dtype.isnative else arrays.byte_swapped(o) for o in out)
        assert_identical(tuple(native), expected)


@each_operator
def test_the_gaps_of_a_strided_out_are_left_alone(operator, place):
    op, inputs = example(operator, num_aie_columns=1, **place)
    whole = [np.zeros((*part.shape, 2), part.dtype) for part in as_tuple(op(*inputs))]
    op(*inputs, out=as_out([w[..., 0] for w in whole]))
    assert not any(any(w[..., 1].tobytes()) for w in whole)


@each_operator
@pytest.mark.parametrize("offset", [0, 192])
def test_out_may_overlap_an_input(operator, offset, place):
    op, inputs = example(operator, (256, 256), num_aie_columns=1, **place)
    first, *others = expected = as_tuple(op(*inputs))
    for i, given in enumerate(inputs):
        if isinstance(given, np.ndarray):
            memory = np.zeros(offset + max(given.nbytes, first.nbytes), np.uint8)
            shared = np.ndarray(given.shape, given.dtype, memory)
            shared[...] = given
            out = [np.ndarray(first.shape, first.dtype, memory, offset), *map(np.empty_like, others)]
            assert_identical(op(*inputs[:i], shared, *inputs[i + 1 :], out=as_out(out)), expected)
        else:
            assert_identical(op(*inputs), expected)


@each_operator
def test_a_wrong_out_is_refused_and_left_alone(operator):
    op, inputs = example(operator)
    *others, last = (np.zeros_like(part) for part in as_tuple(op(*inputs)))
    for bad, error, message in [
        (last.astype(np.float64), IronTypeError, f"{last.dtype}.*float64"),
        (last[None], IronValueError, rf"shape \({last.shape[0]}, .*shape \(1, {last.shape[0]}, "),
        (last.reshape(-1), IronValueError, "shape"),
        (arrays.read_only(last), IronValueError, "read-only"),
        (as_strided(last[None].repeat(2, 0), (2, *last.shape), (0, *last.strides)), IronValueError, "shape"),
        (last.tolist(), IronTypeError, "list"),
    ]:
        with pytest.raises(error, match=message):
            op(*inputs, out=as_out([*others, bad]))
    with pytest.raises(IronTypeError, match="out must be"):
        op(*inputs, out=last if others else (last, last))
    assert not any(any(part.tobytes()) for part in (*others, last))


def test_an_out_that_overlaps_itself_is_refused():
    x = normal((4, 64), BF16)
    with pytest.raises(IronValueError, match="memory for each element"):
        operators.ConvertFP8("f32")(x, out=as_strided(np.zeros(256, F32), (4, 64), (128, 4)))
    codes = np.zeros((4, 32), np.uint8)
    with pytest.raises(IronValueError, match="share memory"):
        operators.QuantizeMX("e2m1")(x, out=(codes, codes[:, :2]))


@pytest.mark.parametrize("holder", [bytearray, memoryview, tuple])
def test_other_holders_of_numbers(holder):
    op, packed = operators.UnpackInt(), holder(np.uint8([0x21, 0x43]))
    assert op(packed).tolist() == op.reference(packed).tolist() == [1, 2, 3, 4]


def test_mapped_files_work_as_input_and_out(tmp_path, place):
    x = normal((5, 100), F16)
    np.save(tmp_path / "x.npy", x)
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", F32, x.shape)
    assert operators.ConvertFP8("f32", **place)(np.load(tmp_path / "x.npy", "r"), out=out) is out
    out.flush()
    assert_identical(np.load(tmp_path / "y.npy"), x.astype(F32))


@each_operator
def test_a_result_owns_its_memory(operator, place):
    op, inputs = example(operator, num_aie_columns=1, **place)
    first = as_tuple(op(*inputs))
    kept = tuple(part.copy() for part in first)
    op(*example(operator, seed=1, num_aie_columns=1, **place)[1])
    assert_identical(first, kept)
    assert not any(np.shares_memory(a, b) for a in first for b in inputs if isinstance(b, np.ndarray))


def huge(shape, dtype):
    return np.broadcast_to(np.zeros((), dtype), shape)


def tall_product(operator):
    op = operator()
    return op(huge((1 << 26, 32), BF16), op.repack(random_weight((256, 32))))


BEYOND = (MAX_ELEMENTS // 32 + 1, 32)
TOO_LARGE = {
    "DequantI32": lambda: operators.DequantI32()(huge(BEYOND, np.int32), 1.0),
    "UnpackInt": lambda: operators.UnpackInt()(huge(BEYOND, np.uint8)),
    "UnpackInt's result": lambda: operators.UnpackInt()(huge((MAX_ELEMENTS // 4,), np.int32)),
    "QuantizeMX": lambda: operators.QuantizeMX()(huge(BEYOND, BF16)),
    "DequantMX's result": lambda: operators.DequantMX("e2m1")(
        huge((MAX_ELEMENTS // 32, 32), np.uint8), huge((MAX_ELEMENTS // 32, 2), np.uint8)
    ),
    "ConvertFP8": lambda: operators.ConvertFP8("e4m3")(huge(BEYOND, F32)),
    "QuantizeI8": lambda: operators.QuantizeI8()(huge(BEYOND, F32)),
    "QuantizeI8's K": lambda: operators.QuantizeI8()(huge((4096, MAX_K + 1), F32)),
    "QuantizeI8's empty rows": lambda: operators.QuantizeI8()(huge((1 << 40, 0), F32)),
    "GemmI8's K": lambda: operators.GemmI8()(*[huge((4096, MAX_K_INT8 + 1), np.int8)] * 2),
    "GemmI8's result": lambda: operators.GemmI8()(*[huge((1 << 17, 8), np.int8)] * 2),
    "CombineBackwardMX's result": lambda: operators.CombineBackwardMX()(
        huge((1, 1, 4096), BF16), huge((1, 1 << 28), np.int32), huge((1, 1, 4), F32)
    ),
    "CombineBackwardMX's padding": lambda: operators.CombineBackwardMX(pad_to=1 << 40),
    "WeightOnlyMatmul's result": lambda: tall_product(operators.WeightOnlyMatmul),
    "DynamicInt8Matmul's result": lambda: tall_product(operators.DynamicInt8Matmul),
}


@pytest.mark.parametrize("call", TOO_LARGE.values(), ids=TOO_LARGE)
def test_sizes_beyond_the_limits_are_refused_before_anything_is_allocated(call):
    tracemalloc.start()
    try:
        with pytest.raises(IronValueError, match=r"is [\d,]+, but the most we take is [\d,]+"):
            call()
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
