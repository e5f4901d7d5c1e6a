"""The forward combine of experts."""

import numpy as np
import pytest
from support.numerics import assert_identical, wide

import iron
from iron.operators import Combine, CombineBackwardMX
from iron.operators.common.arrays import sample


def routed(groups=2, tokens=9, top_k=4, slots=40, hidden=64):
    rng = np.random.default_rng(0)
    src_row = np.maximum([rng.permutation(slots) - 6 for _ in range(groups)], -1).astype(np.int32)
    rows = sample((groups, slots, hidden), "bf16", 1)
    return rows, rng.random((groups, tokens, top_k), np.float32), src_row


def test_the_reference_is_a_weighted_sum():
    rows, weights = Combine().example((5, 32), dtype="f32")
    expected = np.einsum("tkh,tk->th", wide(rows).reshape(5, 4, 32), weights)
    np.testing.assert_allclose(Combine().reference(rows, weights), expected, rtol=1e-6)


def test_the_backward_operator_is_its_transpose():
    rows, weights, src_row = routed()
    dout = sample((2, 9, 64), "bf16", 2)
    forward = Combine().reference(rows.astype(np.float32), weights, src_row) * wide(dout)
    backward = wide(CombineBackwardMX(64).reference(dout, src_row, weights)[0]) * wide(rows).reshape(-1, 64)
    assert abs(forward.sum() - backward.sum()) < 0.01 * np.linalg.norm(backward)


def test_unused_slots_and_dropped_choices_may_hold_anything(on):
    op, (rows, weights, src_row) = Combine(**on), routed()
    clean = op(rows, weights, src_row)
    assert op.check(clean, rows, weights, src_row).ok
    rows[src_row < 0], weights[:, -1, -2:] = np.nan, np.inf
    assert_identical(op(rows, weights, src_row), clean)


@pytest.mark.parametrize("top_k", [1, 8])
def test_rows_in_order_take_no_host_step_and_keep_their_bits(top_k, on):
    op = Combine(**on)
    rows, weights = op.example((6, 2048), top_k=top_k)
    y = op(rows, weights)
    assert op.check(y, rows, weights).ok
    assert_identical(op(rows[:top_k], weights[:1]), y[:1])
    assert op.cost(rows, weights).host_steps == op.cost(rows[:top_k], weights[:1]).host_steps == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows, weights, src: (rows, weights), "tokens \\* top_k"),
        (lambda rows, weights, src: (rows, weights[0], src), "expected rows"),
        (lambda rows, weights, src: (rows, weights, src[:, 1:]), "src_row must have shape"),
        (lambda rows, weights, src: (rows, weights, src + 3), "below tokens \\* top_k = 36"),
        (lambda rows, weights, src: (rows, weights, abs(src)), "the same one twice"),
    ],
)
def test_bad_inputs(change, message):
    with pytest.raises(iron.IronError, match=message):
        Combine()(*change(*routed()))
