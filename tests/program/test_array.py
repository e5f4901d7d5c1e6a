import copy
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from ml_dtypes import bfloat16
from support.folds import SumAndDifference
from support.host_designs import words
from support.numerics import as_tuple, assert_identical
from support.registry import each_operator, example, map_arrays

from iron import Array, IronError
from iron.errors import IronIndexError, IronTypeError, IronValueError

SHAPE = (3, 4, 6)
DATA = np.arange(72, dtype=np.int16).reshape(SHAPE)


def slices(size):
    return st.integers(0, size).flatmap(lambda a: st.integers(a, size).map(lambda b: slice(a, b)))


INDICES = st.tuples(*(st.integers(-n, n - 1) | slices(n) | st.just(slice(-2, None)) for n in SHAPE))


@given(INDICES, st.integers(0, 3))
def test_slices_are_numpys(index, axes):
    for each in (index, index[:axes], (None, *index[:1], ..., *index[2:])):
        assert_identical(Array(DATA)[each].numpy(), np.asarray(DATA[each]))


@settings(max_examples=200)
@given(st.tuples(*map(slices, SHAPE)), arrays.array_shapes(max_dims=3, max_side=4))
def test_a_reshape_is_a_view_just_when_numpys_is(index, sizes):
    part = DATA[index]
    if not part.size or part.size % np.prod(sizes):
        return
    for shape in ((*sizes, -1), (-1, *sizes)):
        if np.shares_memory(part.reshape(shape), DATA):
            assert_identical(Array(DATA)[index].reshape(shape).numpy(), part.reshape(shape))
        else:
            with pytest.raises(IronValueError, match="no view"):
                Array(DATA)[index].reshape(shape)


def test_it_is_a_copy_whose_views_share_memory():
    data = DATA.copy()
    array = Array(data)
    data[:] = 0
    array.numpy()[:] = 0
    array.reshape(12, 6)[4:8, 1] = 7
    expected = DATA.copy()
    expected[1, :, 1] = 7
    for each in (np.asarray(array), pickle.loads(pickle.dumps(array)).numpy(), copy.deepcopy(array).numpy()):
        assert_identical(each, expected)
    assert (array.shape, array.dtype, len(array), array.nbytes) == (SHAPE, np.int16, 3, 144)
    assert Array(torch.ones(2, dtype=torch.bfloat16)).dtype == Array.zeros(2, "bf16").dtype == bfloat16


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda a: a[3], IronIndexError, "index 3 is out of range for axis 0 .* size 3"),
        (lambda a: a[:, 2:5], IronIndexError, "slice 2:5 is out of range for axis 1"),
        (lambda a: a[2:1], IronIndexError, "slice 2:1"),
        (lambda a: a[-4], IronIndexError, "out of range"),
        (lambda a: a[0, 0, 0, 0], IronIndexError, "does not fit"),
        (lambda a: a[::2], IronValueError, "step 1"),
        (lambda a: a[[0, 1]], IronTypeError, "ints and slices"),
        (lambda a: a.reshape(5, -1), IronValueError, "cannot be reshaped"),
        (lambda a: a.reshape(-1, -1), IronValueError, "cannot be reshaped"),
        (lambda a: a + 1, IronTypeError, "takes Arrays of bf16"),
        (lambda a: a.std(), IronTypeError, r"no 'std'.*\.numpy\(\)"),
        (lambda a: a.__setitem__(0, np.zeros(6, np.float32)), IronTypeError, "must be int16"),
        (lambda a: a.__setitem__(0, np.zeros(5, np.int16)), IronValueError, "cannot be broadcast"),
        (lambda a: Array(["text"]), IronTypeError, "numbers"),
        (lambda a: Array.zeros((1 << 20, 1 << 20), "f32"), IronValueError, "the most we take"),
    ],
)
def test_misuse_is_named_and_changes_nothing(use, error, message):
    array = Array(DATA)
    with pytest.raises(error, match=message):
        use(array)
    assert_identical(array.numpy(), DATA)


@each_operator
def test_every_operator_takes_arrays_and_writes_them(operator, backend):
    op, inputs = example(operator, (5, 128), backend=backend)
    expected = as_tuple(op(*inputs))
    outs = tuple(Array.zeros(each.shape, each.dtype) for each in expected)
    op(*inputs, out=outs if len(outs) > 1 else outs[0])
    for result, out, wanted in zip(as_tuple(op(*map_arrays(Array, inputs))), outs, expected, strict=True):
        assert isinstance(result, Array) == any(isinstance(each, np.ndarray) for each in inputs)
        assert_identical(np.asarray(result), wanted)
        assert_identical(out.numpy(), wanted)


def test_out_may_be_any_slice_and_may_be_an_input(anywhere):
    op, data = SumAndDifference(**anywhere), words(6, 20)
    array, expected = Array(data), data.copy()
    for a, b, total, difference in [
        np.s_[0, 1, 2, 3],
        np.s_[1, 2, 1, 5],
        (np.s_[:, :3], np.s_[:, 5:8], np.s_[:, 1:4], np.s_[:, 16:19]),
        (np.s_[0, 1:4], np.s_[5, :3], np.s_[2, 17:], np.s_[4, 3:6]),
    ]:
        other = Array(expected[difference])
        op(array[a], array[b], out=(array[total], other))
        expected[total], wanted = op.reference(expected[a], expected[b])
        assert_identical(array.numpy(), expected)
        assert_identical(other.numpy(), wanted)
    with pytest.raises(IronError, match="must be separate"):
        op(array[0], array[1], out=(array[2], array[2]))


def test_an_array_moves_between_back_ends(chip):
    data = words(4, 16)
    array, spare = Array(data), Array(data[0])
    for row, backend in enumerate(["npu", "cpu", "npu", "sim"]):
        SumAndDifference(backend=backend)(array[row - 1], array[row], out=(array[row], spare))
        data[row] += data[row - 1] + 1
    array[0] = data[0] = data[3]
    assert_identical(SumAndDifference(backend="npu")(array, array)[0].numpy(), 2 * data + 1)


def test_zeros_take_memory_only_where_they_are_written():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before, cache = resident(), Array.zeros((64, 1 << 20), "f32")
    for layer in cache:
        layer[:8] = 1.0
    assert resident() - before < cache.nbytes / 16
    assert cache[63, 4:12].numpy().tolist() == [1] * 4 + [0] * 4
