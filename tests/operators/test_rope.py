"""RoPE, against complex float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.arrays import layouts
from support.numerics import BF16, F32, WIDE, assert_ulps, cast, normal, seeds, wide

import iron
from iron.errors import IronTypeError, IronValueError
from iron.operators import RoPE


def angles(tokens, half, dtype=F32, first=0):
    turns = np.arange(first, first + tokens)[:, None] * 10000.0 ** (-np.arange(half) / half)
    return cast(np.cos(turns), dtype), cast(np.sin(turns), dtype)


def assert_turned(y, x, cos, sin):
    half = cos.shape[1]

    def pairs(values):
        return wide(values[..., :half]) + 1j * wide(values[..., half : 2 * half])

    exact = pairs(x) * (wide(cos) + 1j * wide(sin))[:, None]
    assert (y.dtype, y.shape) == (BF16, x.shape)
    assert (np.abs(pairs(y) - exact) <= 2.0**-7 * np.abs(exact)).all()
    assert_ulps(y[..., 2 * half :], cast(x[..., 2 * half :], BF16))


@pytest.mark.parametrize(("head", "turned"), [(64, 64), (80, 80), (80, 32), (96, 96), (128, 96), (256, 256)])
@pytest.mark.parametrize("tokens", [1, 5, 200])
def test_the_heads_of_a_fused_qkv(tokens, head, turned, on):
    qkv, (cos, sin) = normal((tokens, 13, head), BF16), angles(tokens, turned // 2, first=32000)
    for x in (qkv[:, :7], qkv[:, 7:10]):
        assert_turned(RoPE(**on)(x, cos, sin), x, cos, sin)


@given(st.integers(0, 70), st.integers(0, 5), st.integers(1, 130), st.integers(0, 40), layouts, seeds)
def test_any_shape(place, tokens, heads, half, rest, layout, seed):
    x, (cos, sin) = normal((tokens, heads, 2 * half + rest), BF16, seed), angles(tokens, half)
    assert_turned(RoPE(**place)(layout(x), layout(cos), sin), x, cos, sin)


@pytest.mark.parametrize(
    ("tokens", "heads", "head", "turned"),
    [(1, 4, 32, 24), (70, 4, 32, 24), (70, 3, 24, 24), (9, 2, 40, 10), (1, 90, 100, 100), (1, 3, 120, 64)],
)
def test_heads_that_are_not_aligned_take_no_host_step(tokens, heads, head, turned, on):
    rope, (cos, sin) = RoPE(**on), angles(tokens, turned // 2, first=7)
    qkv, expected = normal((tokens, heads + 2, head), BF16), normal((tokens + 5, heads, head), BF16, 1)
    cache = iron.Array(expected)

    @iron.Program
    def append(qkv, cos, sin, position):
        rope(qkv[:, 1:-1], cos, sin, out=cache[position : position + tokens])

    append(qkv, cos, sin, 3)
    assert append.cost(qkv, cos, sin, 3).host_steps == 0
    assert_turned(cache.numpy()[3:-2], qkv[:, 1:-1], cos, sin)
    assert_ulps(cache.numpy()[[0, 1, 2, -2, -1]], expected[[0, 1, 2, -2, -1]])


def test_jobs_begin_on_whole_words_of_the_angles(on):
    x, (cos, sin) = normal((45, 32, 32), BF16), angles(45, 3, BF16)
    assert_turned(RoPE(**on)(x, cos, sin), x, cos, sin)


@pytest.mark.parametrize("dtype", WIDE.values(), ids=WIDE)
@pytest.mark.parametrize("head", [64, 80, 100])
def test_every_dtype_and_size(head, dtype, on):
    reach = 12 if dtype == WIDE["f16"] else 100
    x = cast(normal((67, 3, head)) * 2.0 ** np.linspace(-reach, reach, 67)[:, None, None], dtype)
    cos, sin = angles(67, head // 2, dtype)
    assert_turned(RoPE(**on)(x, cos, sin), x, cos, sin)


def test_32k_positions(place):
    x, (cos, sin) = normal((32768, 1, 64), BF16), angles(32768, 32)
    assert_turned(RoPE(**place)(x, cos, sin), x, cos, sin)


def test_against_transformers(place):
    torch, llama = (
        pytest.importorskip("torch"),
        pytest.importorskip("transformers.models.llama.modeling_llama"),
    )
    q, (cos, sin) = torch.randn(9, 4, 64), map(torch.from_numpy, angles(9, 32))
    expected, _ = llama.apply_rotary_pos_emb(q, q, cos.repeat(1, 2), sin.repeat(1, 2))
    torch.testing.assert_close(RoPE(**place)(q, cos, sin).float(), expected, rtol=2**-8, atol=2**-12)


@pytest.mark.parametrize(
    ("shape", "tables", "error", "message"),
    [
        ((4, 64), angles(4, 32), IronValueError, r"\[T, H, D\].*\(4, 64\)"),
        ((4, 2, 64), angles(4, 64), IronValueError, r"R / 2.*\(4, 64\)"),
        ((4, 2, 64), angles(5, 32), IronValueError, r"\(4, 2, 64\) and \(5, 32\)"),
        ((4, 2, 64), (angles(4, 32)[0], angles(4, 32, BF16)[1]), IronTypeError, "one dtype"),
        ((4, 2, 514), angles(4, 32), IronValueError, "head size is 514.*512"),
    ],
)
def test_mistakes(shape, tables, error, message):
    with pytest.raises(error, match=message):
        RoPE()(normal(shape), *tables)
