import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import golden
from support.arrays import layouts
from support.numerics import (
    BF16,
    E4M3,
    F32,
    assert_identical,
    assert_ulps,
    cast,
    every_value,
    is_subnormal,
    normal,
    seeds,
    wide,
)

import iron
from iron.errors import IronTypeError, IronValueError
from iron.formats.minifloat import round_to
from iron.formats.mx import quantize_mx
from iron.operators import CombineBackwardMX
from iron.operators.combine_backward_mx import op as module
from iron.operators.combine_backward_mx import routing


def assert_combines(result, dout, src_row, weights, pad_to=256, where=True):
    out, codes, scales = result
    (groups, slots), hidden, top_k = src_row.shape, dout.shape[2], weights.shape[2]
    exact = np.zeros((groups * slots, -(-hidden // pad_to) * pad_to))
    live = np.zeros(exact.shape, bool)
    for row, source in enumerate(src_row.ravel()):
        if source >= 0:
            token = row // slots, source // top_k
            with np.errstate(invalid="ignore"):
                exact[row, :hidden] = wide(dout[token]) * wide(weights[token][source % top_k])
            live[row, :hidden] = True
    assert_ulps(out, round_to(exact, BF16), 1, where)
    expected_codes, expected_scales = quantize_mx(out, "e4m3", "amax")
    assert_ulps(codes, expected_codes.view(E4M3))
    assert_ulps(scales, expected_scales)
    assert not out.view(np.uint16)[~live].any() and not codes.view(np.uint8)[~live].any()


def test_golden_vectors(on):
    v = golden.vectors("combine_quantize")
    inputs, op = (v["dout"], v["src_row"], v["weights"]), CombineBackwardMX(**on)
    out, codes, scales = result = op(*inputs)
    assert_combines(result, *inputs)
    assert_ulps(out, v["out"], 1)
    same = (out == v["out"]).reshape(*scales.shape, 32).all(axis=-1)
    assert same.mean() > 0.99
    assert_ulps(scales, v["scales"], where=same)
    assert_ulps(codes.view(np.uint8), v["q"], where=same.repeat(32, axis=1))
    assert (
        op.check(op.reference(*inputs), *inputs).ok
        and op.check((v["out"], v["q"].view(E4M3), v["scales"]), *inputs).ok
    )


@given(
    groups=st.integers(0, 3),
    tokens=st.integers(0, 5),
    top_k=st.integers(0, 8),
    slots=st.integers(0, 40),
    hidden=st.sampled_from([100, 0, 1, 31, 32, 256, 257, 2880]),
    pad_to=st.sampled_from([256, 32, 96, 1024]),
    layout=layouts,
    seed=seeds,
)
def test_any_shape_and_routing(on, groups, tokens, top_k, slots, hidden, pad_to, layout, seed):
    src_row = np.random.default_rng(seed).integers(-1, tokens * top_k, (groups, slots), np.int32)
    inputs = normal((groups, tokens, hidden), BF16, seed), src_row, normal((groups, tokens, top_k), F32, seed)
    assert_combines(CombineBackwardMX(pad_to, **on)(*map(layout, inputs)), *inputs, pad_to)


def test_every_gradient_under_odd_weights(on):
    dout = every_value(BF16)[None, None, 5:]
    weights = cast([[[1, -0.3, 0, 1e-30, 1e30, -3.4e38, 2e-38, np.inf, -np.inf, np.nan]]], F32)
    src_row = np.arange(10, dtype=np.int32)[None]
    kept = np.pad(~is_subnormal(dout[0]), [(0, 0), (0, 5)], constant_values=True)
    assert_combines(CombineBackwardMX(**on)(dout, src_row, weights), dout, src_row, weights, where=kept)


def test_unused_slots_read_neither_input(on):
    dout, weights = np.full((1, 2, 40), np.nan, BF16), np.full((1, 2, 4), np.nan, F32)
    for part in CombineBackwardMX(**on)(dout, np.full((1, 3), -1, np.int32), weights):
        assert len(part) == 3 and not any(part.tobytes())


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(module, "_PIECE", 1 << 14)
    monkeypatch.setattr(routing, "_AT_ONCE", 1 << 12)


@pytest.mark.parametrize(("slots", "hidden"), [(64, 512), (67, 1100), (3, 40_001)])
def test_pieces_may_end_within_a_row(slots, hidden, place, small_pieces):
    op = CombineBackwardMX(**place)
    inputs = op.example((slots, hidden))
    assert_combines(op(*inputs), *inputs)
    assert (op.cost(*inputs).host_steps, op.cost(*inputs).dispatches) == (1, 1)


def test_bad_routing_in_an_array_is_refused_before_anything_is_written(place, small_pieces):
    op = CombineBackwardMX(**place)
    dout, src_row, weights = op.example((64, 1024))
    before = op(dout, src_row, weights)
    out, src_row[0, -1] = tuple(map(iron.Array, before)), 1000
    with pytest.raises(IronValueError, match="slot 63 of group 0 is 1000"):
        op(-dout, iron.Array(src_row), weights, out=out)
    assert_identical(tuple(each.numpy() for each in out), before)


def test_the_scratch_does_not_grow():
    op = CombineBackwardMX(backend="cpu")
    inputs = op.example((16, 4096))
    inputs = inputs[0], inputs[1].repeat(512, axis=1), inputs[2]
    op.compile(*inputs)
    tracemalloc.start()
    try:
        results = sum(part.nbytes for part in op(*inputs))
        extra = tracemalloc.get_traced_memory()[1] - results
    finally:
        tracemalloc.stop()
    assert results > 100e6 and extra < 16e6


DOUT, SRC_ROW, WEIGHTS = normal((1, 2, 32), BF16), np.int32([[0, 7, -1]]), normal((1, 2, 4))


def test_the_groups_axis_may_be_left_out(place):
    op = CombineBackwardMX(**place)
    assert_identical(op(DOUT[0], SRC_ROW[0].astype(np.int64), WEIGHTS[0]), op(DOUT, SRC_ROW, WEIGHTS))


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((DOUT, SRC_ROW + 1, WEIGHTS), IronValueError, "src_row.*8.*slot 1 of group 0 is 8"),
        ((DOUT, SRC_ROW - 1, WEIGHTS), IronValueError, "slot 2 of group 0 is -2"),
        ((DOUT, SRC_ROW.astype(np.int64) + 2**32, WEIGHTS), IronValueError, "is 4294967296"),
        ((DOUT, SRC_ROW, WEIGHTS[:, :1]), IronValueError, r"top_k\].*\(1, 1, 4\)"),
        ((DOUT, SRC_ROW.repeat(2, axis=0), WEIGHTS), IronValueError, r"slots\].*\(2, 3\)"),
        ((DOUT.astype(F32), SRC_ROW, WEIGHTS), IronTypeError, "dout.*bfloat16.*float32"),
        ((DOUT, SRC_ROW.astype(F32), WEIGHTS), IronTypeError, "src_row.*int32.*float32"),
    ],
)
def test_bad_inputs(inputs, error, message):
    with pytest.raises(error, match=message):
        CombineBackwardMX()(*inputs)


@pytest.mark.parametrize("pad_to", [0, -32, 48])
def test_bad_padding(pad_to):
    with pytest.raises(IronValueError, match=f"multiple of 32.*{pad_to}"):
        CombineBackwardMX(pad_to)
