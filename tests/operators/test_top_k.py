"""TopK, against its reference and against torch."""

import numpy as np
import pytest
from support.numerics import BF16, assert_identical, wide

import iron
from iron.formats.dtypes import DTYPES
from iron.operators import TopK
from iron.operators.common.arrays import sample


def assert_right(op, x):
    verdict = op.check(op(x), x)
    assert verdict.ok, verdict


def test_the_reference_is_torchs_stable_sort():
    torch = pytest.importorskip("torch")
    x = np.random.default_rng(0).integers(-9, 9, (2, 3, 50)).astype(np.float32)
    x[0, :, 3:9] = [np.nan, np.inf, -0.0, -np.nan, -np.inf, 0.0]
    expected = torch.sort(torch.from_numpy(x), descending=True, stable=True)
    values, indices = TopK(50).reference(x)
    np.testing.assert_array_equal(values, expected.values)
    np.testing.assert_array_equal(indices, expected.indices)


@pytest.mark.parametrize("dtype", ["bf16", "f32", pytest.param("f16", marks=pytest.mark.extensive)])
def test_ties_zeros_and_values_that_are_not_finite(dtype, on):
    choices = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-40, 6e-8, 1, -1])
    rng = np.random.default_rng(0)
    rows = [rng.choice(rng.choice(choices, 3), 77) for _ in range(60)] + [np.full(77, x) for x in choices]
    for k in (1, 17, 77):
        assert_right(TopK(k, **on), np.array(rows).astype(DTYPES[dtype]))


def test_every_bf16_is_in_its_place(on):
    x = np.random.default_rng(0).permutation(1 << 16).astype(np.uint16).view(BF16)
    assert_right(TopK(256, **on), x.reshape(-1, 256))


@pytest.mark.parametrize("k", [1, 40, 1024])
def test_a_whole_vocabulary(k, on):
    assert_right(TopK(k, **on), sample((151_936,), "f32", 0))


def test_rows_in_which_every_value_beats_the_last(on):
    assert_right(TopK(33, **on), np.arange(-3000, 3003, dtype=np.float32).reshape(3, -1))


@pytest.mark.parametrize(
    ("shape", "k"), [((1000, 128), 8), ((7, 3, 5), 3), ((999, 1), 1), ((21, 1025), 1023)]
)
def test_many_rows(shape, k, on):
    assert_right(TopK(k, **on), sample(shape, "bf16", 0))


def test_a_slice_of_columns_takes_no_host_step(on):
    op, x = TopK(4, **on), sample((9, 64), "f32", 0)
    route = iron.Program(lambda x: op(x[:, 3:35]))
    assert_identical(tuple(route(x)), op.reference(x[:, 3:35]))
    assert route.cost(x).host_steps == 0
    assert (np.diff(wide(route(x)[0])) <= 0).all()


@pytest.mark.parametrize(
    ("k", "message"), [(0, "from 1"), (1025, "to 1024"), (2.0, "k"), (9, "only 8 values")]
)
def test_a_bad_k(k, message):
    with pytest.raises(iron.IronError, match=message):
        TopK(k)(np.zeros((2, 8), np.float32))
