"""The operators of recurrent layers: the gated delta rule, and the convolution before it."""

import numpy as np
import pytest
from support.numerics import BF16, assert_identical, wide

import iron
from iron.operators import CausalConv1d, GatedDeltaRule
from iron.operators.gated_delta_rule.op import random_inputs


def inputs(tokens, key_heads=2, heads=4, depth=128, width=128):
    return random_inputs(tokens, key_heads, heads, depth, width)


def assert_right(op, *arguments):
    result = op(*arguments)
    verdict = op.check(result, *arguments)
    assert verdict.ok, verdict
    return result


@pytest.mark.parametrize("activation", [None, "silu"])
def test_the_convolutions_reference_is_torchs(activation):
    torch = pytest.importorskip("torch")
    op = CausalConv1d(activation)
    x, taps, bias = op.example((9, 40), bias=True)
    tensors = (torch.from_numpy(wide(each)) for each in (x.T, taps[:, None], bias))
    y = torch.nn.functional.conv1d(*tensors, groups=40).T
    expected = torch.nn.functional.silu(y) if activation else y
    np.testing.assert_allclose(wide(op.reference(x, taps, bias)), expected, rtol=2**-8)


def test_a_convolution_has_the_same_bits_however_it_is_cut(on):
    op = CausalConv1d("silu", **on)
    x, taps = op.example((20, 6144))
    y, convolve = assert_right(op, x, taps), iron.Program(lambda x: op(x, taps))
    assert_identical(np.concatenate([convolve(x[:4]), convolve(x[1:])]), y)
    assert convolve.cost(x).host_steps == convolve.cost(x[:4]).host_steps == 0


@pytest.mark.parametrize(
    "shapes", [((2, 8), (8, 4)), ((5, 8), (4, 8)), ((5, 8), (8, 0)), ((5, 8), (8, 4), (4,))]
)
def test_a_convolution_of_bad_shapes(shapes):
    with pytest.raises(iron.IronError, match=r"expected x|bias must"):
        CausalConv1d()(*(np.zeros(shape, BF16) for shape in shapes))


@pytest.mark.extensive
def test_the_delta_rules_reference_is_that_of_transformers():
    torch = pytest.importorskip("torch")
    qwen = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next")
    q, k, v, g, beta, state = arrays = inputs(50, depth=32, width=16)
    q, k = (wide(x).repeat(2, 1) for x in (q, k))
    *tensors, first = (torch.from_numpy(wide(x))[None] for x in (q * 32**0.5, k, v, g, beta, state))
    expected = qwen.torch_recurrent_gated_delta_rule(*tensors, initial_state=first, output_final_state=True)
    for given, wanted in zip(GatedDeltaRule().reference(*arrays), expected, strict=True):
        np.testing.assert_allclose(wide(given), wanted[0], rtol=2**-8, atol=1e-5)


def test_the_state_recalls_what_was_stored_under_a_key(on):
    q, k, v, g, beta, state = inputs(6, 1, 1)
    k[:, 0], g[:], beta[:] = np.eye(128)[[0, 1, 2, 0, 9, 9]], 0, 1
    q[:, 0] = np.eye(128)[[0, 0, 1, 0, 2, 7]]
    y, _ = GatedDeltaRule(**on)(q, k, v, g, beta, np.zeros_like(state))
    np.testing.assert_allclose(wide(y[:5]), wide(v[[0, 0, 1, 3, 2]]), atol=0.03)
    assert not wide(y[5]).any()


@pytest.mark.parametrize("tokens", [1, 3])
def test_tiled_heads_are_grouped_ones_in_another_order(tokens, on):
    q, k, v, g, beta, state = inputs(tokens, 2, 6)
    order = [0, 3, 1, 4, 2, 5]
    y, new = assert_right(GatedDeltaRule(**on), q, k, v, g, beta, state)
    op = GatedDeltaRule("tiled", num_aie_columns=1, **on)
    assert_identical(
        op(q, k, v[:, order], g[:, order], beta[:, order], state[order]), (y[:, order], new[order])
    )


def test_padding_and_cuts_change_no_bit(on):
    op, (*tokens, state) = GatedDeltaRule(**on), inputs(41)
    whole = assert_right(op, *tokens, state)
    states = [iron.Array(state), iron.Array.zeros(state.shape, "f32")]

    @iron.Program
    def feed(tokens, count, old, new):
        feed.recordings += 1
        return op(*tokens, old, count, out=(None, new))[0]

    feed.recordings, parts, done = 0, [], 0
    for rows, count in ((1, 1), (36, 34), (1, 0), (36, 5), (1, 1)):
        padded = [np.full((rows, *x.shape[1:]), np.nan, x.dtype) for x in tokens]
        for to, x in zip(padded, tokens, strict=True):
            to[:count] = x[done : done + count]
        y = np.asarray(feed(padded, count, *states))
        assert not wide(y[count:]).any()
        parts.append(y[:count])
        states.reverse()
        done += count
    assert_identical((np.concatenate(parts), states[0].numpy()), whole)
    assert feed.recordings == 2
    assert feed.cost(padded, 1, *states).host_steps == 0
    with pytest.raises(iron.IronError, match="count is 2, but there are only 1"):
        feed(padded, 2, *states)


@pytest.mark.extensive
@pytest.mark.parametrize("tokens", [1, 19])
def test_two_cores_take_a_head_in_halves(tokens, on):
    arrays = inputs(tokens)
    assert_identical(GatedDeltaRule(num_channels=2, **on)(*arrays), GatedDeltaRule(**on)(*arrays))


def test_a_state_may_be_written_in_place(on):
    op, (*tokens, state) = GatedDeltaRule(**on), inputs(2)
    kept = iron.Array(state)
    y = iron.Program(lambda: op(*tokens, kept, out=(None, kept))[0])()
    assert_identical((np.asarray(y), kept.numpy()), op(*tokens, state))


@pytest.mark.parametrize("g", [0, -1e-5, -0.003, -0.499, -0.5, -30, -np.inf, 0.01])
def test_every_rate_of_decay_is_kept(g, on):
    q, k, v, gs, beta, state = inputs(64, 1, 1)
    tokens = 64 if g > -0.1 else 1
    gs[:], beta[:] = g, 0
    _, new = GatedDeltaRule(**on)(*(x[:tokens] for x in (q, k, v, gs, beta)), state)
    kept = np.exp(tokens * g)
    assert (
        np.abs(new - kept * wide(state)).max()
        <= 0.02 * min(kept, abs(1 - kept)) * np.abs(state).max() + 1e-30
    )


def test_a_state_that_cancels_and_a_nan(on):
    q, k, v, g, beta, state = inputs(8)
    q[:], k[:], v[4:], g[:], beta[:] = k[0], k[0], 0, 0, 1
    g[2, 1] = np.nan
    y, new = assert_right(GatedDeltaRule(**on), q, k, v, g, beta, np.zeros_like(state))
    assert np.isnan(new).any((1, 2)).tolist() == [False, True, False, False]
    assert np.isnan(wide(y[2:, 1])).all()


@pytest.mark.extensive
def test_errors_do_not_grow_over_thousands_of_tokens(on):
    q, k, v, g, beta, state = inputs(3000, 1, 2)
    g[:, 0], beta[:, 0] = -1e-4, beta[:, 0] / 100
    op = GatedDeltaRule(**on)
    y, expected = wide(op(q, k, v, g, beta, state)[0]), wide(op.reference(q, k, v, g, beta, state)[0])
    assert (
        np.linalg.norm((y - expected)[-50:], axis=(0, 2)) < 0.005 * np.linalg.norm(y[-50:], axis=(0, 2))
    ).all()


@pytest.mark.extensive
@pytest.mark.parametrize(
    "sizes", [(16, 48, 128, 128), (3, 3, 96, 192), (1, 2, 256, 256), (2, 2, 5, 3)], ids=str
)
@pytest.mark.parametrize("tokens", [1, 19])
def test_other_sizes(tokens, sizes, on):
    assert_right(GatedDeltaRule(num_aie_columns=1, **on), *inputs(tokens, *sizes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v, g, beta, state: (q, k[:1], v, g, beta, state), "expected q and k"),
        (lambda q, k, v, g, beta, state: (q, k, v, g, beta, state[:, :64]), "expected q and k"),
        (
            lambda q, k, v, g, beta, state: (q, k, v[:, :3], g[:, :3], beta[:, :3], state[:3]),
            "a multiple of the 2",
        ),
        (lambda q, k, v, g, beta, state: (q, k, v, g, beta, state.astype(BF16)), "state must be float32"),
        (lambda *all: (*all, -1), "count must not be negative"),
        (lambda *all: inputs(1, depth=288), "the most we take is 256"),
    ],
)
def test_bad_inputs(change, message):
    with pytest.raises(iron.IronError, match=message):
        GatedDeltaRule()(*change(*inputs(2)))
