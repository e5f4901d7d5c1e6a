"""Attention alone and in programs, against float64 and against torch."""

import numpy as np
import pytest
from support.numerics import BF16, assert_identical, wide

import iron
from iron.backends.host.size import PROGRAM_BYTES, program_bytes
from iron.dataflow import COLUMNS, check
from iron.dataflow.patterns.wiring import Grid
from iron.formats.dtypes import DTYPES
from iron.operators import Attention
from iron.operators.attention.layout import HeadFormat, most_group
from iron.operators.attention.op import random_inputs
from iron.operators.attention.unit import AttentionUnit

# Heads of q, heads of k and v, and their size.
MODELS = {
    "SmolLM2": (9, 3, 64),
    "Llama 3.2 1B": (32, 8, 64),
    "Llama 3.1 8B": (32, 8, 128),
    "Qwen2.5 0.5B": (14, 2, 64),
    "Gemma 3 1B": (4, 1, 256),
    "Phi-3": (32, 32, 96),
    "Qwen3.5 0.8B": (8, 2, 256),
    "Gemma 4 E2B": (8, 1, 512),
}
SMALL = (8, 2, 64)  # as in the operator's cases, so that their kernels serve
SHARED = {"npu1": 1, "npu2": 4}  # the columns of the grid that leaves room for a decoder's other units
each_model = pytest.mark.parametrize(
    "layout",
    [
        pytest.param(layout, id=name, marks=[] if name == "SmolLM2" else [pytest.mark.extensive])
        for name, layout in MODELS.items()
    ],
)


def inputs(tokens, positions, layout=SMALL, **formats):
    return random_inputs(positions, 1, tokens, *layout, **formats)


def assert_right(op, *arguments, **keywords):
    y = op(*arguments, **keywords)
    verdict = op.check(y, *arguments, **keywords)
    assert verdict.ok, verdict
    return y


def cached(op, k, v):
    """A program over a cache that `fill(n)` gives its first n positions, and NaN after them."""
    caches = [iron.Array.zeros(x.shape, x.dtype) for x in (k, v)]

    @iron.Program
    def attend(q, position):
        attend.recordings += 1
        return op(q, *(cache[: position + len(q)] for cache in caches))

    def fill(count):
        for cache, x in zip(caches, (k, v), strict=True):
            cache[:count], cache[count:] = x[:count], float("nan")

    attend.recordings = 0
    return attend, fill


@pytest.mark.parametrize(
    ("tokens", "window", "scale"), [(1, None, None), (23, None, 0.3), (23, 7, None), (1, 7, 1)]
)
def test_the_reference_is_torchs(tokens, window, scale):
    torch = pytest.importorskip("torch")
    q, k, v = inputs(tokens, 50)
    mask = torch.ones(tokens, 50, dtype=torch.bool).tril(50 - tokens).triu(51 - tokens - (window or 50))
    tensors = (torch.from_numpy(wide(x) * factor).transpose(0, 1) for x, factor in ((q, 1), (k, 0.5), (v, 3)))
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, mask, scale=scale, enable_gqa=True)
    given = Attention(scale, window).reference(q, k, v, k_scale=0.5, v_scale=3)
    np.testing.assert_allclose(wide(given), expected.transpose(0, 1).numpy(), rtol=2**-8, atol=1e-12)


@each_model
@pytest.mark.parametrize("is_shared", [False, True], ids=["alone", "shared"])
@pytest.mark.spread(4)
def test_a_token_of_a_real_model(layout, is_shared, on):
    op = Attention(num_aie_columns=SHARED[on["target"]] if is_shared else None, **on)
    for positions in (1, 77, 1100):
        y = assert_right(op, *inputs(1, positions, layout))
    q, k, v = inputs(1, 1100, layout)
    assert_identical(assert_right(op, np.concatenate([inputs(6, 6, layout)[0], q]), k, v)[-1:], y)


@each_model
@pytest.mark.spread(3)
def test_a_block_of_a_real_model(layout, on):
    assert_right(Attention(**on), *inputs(37, 70, layout))


@pytest.mark.parametrize("layout", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("cache", ["bf16", "e4m3"])
def test_real_models_need_no_host_step_and_few_channels(layout, cache, target):
    for tokens, columns in ((1, SHARED[target]), (256, None)):
        attend, _ = cached(
            Attention(target=target, num_aie_columns=columns), *inputs(1, 512, layout, cache=cache)[1:]
        )
        cost = attend.cost(np.zeros((tokens, layout[0], layout[2]), BF16), 256)
        assert (cost.dispatches, cost.image_switches, cost.host_steps) == (1, 0, 0)
    (design,) = Attention(target=target, num_aie_columns=SHARED[target]).designs(
        *inputs(1, 9, layout, cache=cache)
    )
    shim_inputs = sum(fifo.producer.kind == "shim" for fifo in design.image.fifos)
    assert (len(design.image.workers), shim_inputs) == {"npu1": (2, 1), "npu2": (8, 4)}[target]


@pytest.mark.parametrize("query", ["bf16", "f32"])
@pytest.mark.parametrize("cache", ["bf16", "e4m3"])
def test_every_head_layout_fits_a_core(query, cache):
    for size in (*range(2, 513, 42), 128, 256, 482, 512):
        for kv_heads, group in ((0, 0), (1, most_group(size)), (3, 3), (7, 1), (8, 4), (40, 1)):
            unit = AttentionUnit(HeadFormat(size, query, cache), kv_heads, group)
            assert all(unit.layout(Grid("npu2", n, m)).fits for n in (1, 3, 4, 8) for m in (1, 2, 4))


@pytest.mark.extensive
@pytest.mark.parametrize("tokens", [1, 3, 11])
@pytest.mark.parametrize(
    ("layout", "dtype", "cache"),
    [
        ((3, 3, 2), "f32", "bf16"),
        ((10, 2, 80), "f16", "e4m3"),
        ((6, 3, 34), "bf16", "e4m3"),
        ((71, 1, 256), "f32", "e4m3"),
    ],
    ids=str,
)
@pytest.mark.spread(4)
def test_ragged_heads_over_a_cache(tokens, layout, dtype, cache, on):
    op, (q, k, v) = Attention(window=40, **on), inputs(tokens, 90, layout, dtype=dtype, cache=cache)
    attend, fill = cached(op, k, v)
    for count in (tokens, 61, 90):
        fill(count)
        assert op.check(attend(q, count - tokens), q, k[:count], v[:count]).ok


@pytest.mark.parametrize("window", [None, 130])
@pytest.mark.parametrize(("tokens", "is_shared"), [(1, False), (1, True), (21, False)])
def test_a_new_position_records_nothing_and_junk_stays_out(tokens, is_shared, window, on):
    op = Attention(window=window, num_aie_columns=SHARED[on["target"]] if is_shared else None, **on)
    q, k, v = inputs(tokens, 2100)
    attend, fill = cached(op, k, v)
    for count in (tokens, 32, 64, 65, 131, 992, 993, 2100) if tokens == 1 else (tokens, 65, 200):
        fill(count)
        y = attend(q, count - tokens)
        assert_identical(y, assert_right(op, q, k[:count], v[:count]))
    assert attend.recordings == 1


@pytest.mark.parametrize("tokens", [1, 21])
def test_only_the_window_is_read(tokens, on):
    op, (q, k, v) = Attention(window=100, **on), inputs(tokens, 5000)
    expected = assert_right(op, q, k, v)
    k[: -99 - tokens] = v[: -99 - tokens] = np.nan
    assert_identical(op(q, k, v), expected)
    attend, _ = cached(op, k, v)
    assert attend.cost(q, 4900).dram_bytes == attend.cost(q, 200).dram_bytes


def test_layers_with_and_without_a_window_share_a_unit(target):
    local, full, (q, k, v) = Attention(window=16, target=target), Attention(0.1, target=target), inputs(1, 99)
    both = iron.Program(lambda q, k, v: full(local(q, k, v), k, v))
    assert both.cost(q, k, v).dispatches == 1
    assert both.mlir(q, k, v)[0].count("aie.core(") == 2 * COLUMNS[target]


@pytest.mark.parametrize("tokens", [1, 21])
def test_slices_of_a_fused_product_and_of_one_cache(tokens, on):
    op, (q, k, v) = Attention(**on), inputs(tokens, 70)
    fused = np.concatenate(
        [np.full((tokens, 3, 64), np.nan, BF16), q, np.full((tokens, 1, 64), np.nan, BF16)], 1
    )
    cache, out = iron.Array(np.concatenate([k, v], 1)), iron.Array.zeros((tokens + 2, 8, 64), BF16)

    @iron.Program
    def attend(fused, count):
        op(fused[:, 3:11], cache[:count, :2], cache[:count, 2:], out=out[1:-1])

    attend(fused, 60)
    assert_identical(out.numpy(), np.pad(op(q, k[:60], v[:60]), ((1, 1), (0, 0), (0, 0))))
    assert attend.cost(fused, 60).host_steps == 0


@pytest.mark.parametrize("tokens", [1, 21])
@pytest.mark.parametrize(
    ("of_q", "of_k", "of_v"),
    [
        (30, 30, 1),
        (2.0**40, 2.0**40, 2.0**90),
        (2.0**-70, 2.0**-70, 2.0**-90),
        (2.0**60, 2.0**-60, 1),
        (0, 1, 1),
    ],
    ids=str,
)
def test_huge_and_tiny_values(tokens, of_q, of_k, of_v, on):
    scaled = [
        (wide(x) * n).astype(BF16) for x, n in zip(inputs(tokens, 300), (of_q, of_k, of_v), strict=True)
    ]
    y, expected = wide(assert_right(Attention(**on), *scaled)), wide(Attention().reference(*scaled))
    assert np.linalg.norm(y - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("tokens", [1, 21])
@pytest.mark.parametrize("slope", [-0.05, 0.002, 0.05, 3])
def test_scores_that_keep_rising_or_falling_from_far_below_zero(tokens, slope, on):
    q, k, v = inputs(tokens, 700)
    q[..., :2], k[..., 0], k[..., 1] = 8, slope * np.arange(700)[:, None], -500
    y, expected = wide(assert_right(Attention(**on), q, k, v)), wide(Attention().reference(q, k, v))
    assert np.linalg.norm(y - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("tokens", [1, 21])
@pytest.mark.parametrize("poison", [np.nan, -np.nan, np.inf])
def test_a_key_that_is_not_finite_spoils_the_queries_that_see_it(tokens, poison, on):
    q, k, v = inputs(tokens, 100)
    clean = Attention(**on)(q, k, v)
    k[-1, 1, 5] = poison
    y = Attention(**on)(q, k, v)
    assert np.isnan(wide(y[-1, 4:])).all()
    y[-1, 4:] = clean[-1, 4:]
    assert_identical(y, clean)


@pytest.mark.parametrize(
    ("tokens", "columns"), [(1, None), (1, 1), pytest.param(3, None, marks=pytest.mark.extensive)]
)
def test_32k_positions(tokens, columns, on):
    q, k, v = inputs(tokens, 1 << 15)
    assert_right(Attention(num_aie_columns=columns, **on), q, k, (wide(v) + 1).astype(BF16))


def test_a_long_prompt_at_once():
    assert_right(Attention(backend="cpu"), *inputs(1500, 1500))


def test_every_code_of_a_scaled_cache(on):
    q, k, v = inputs(1, 254, dtype="f32", cache="e4m3")
    codes = np.delete(np.arange(256, dtype=np.uint8), [0x7F, 0xFF]).view(DTYPES["e4m3"])
    v[-1] = codes[:128].reshape(2, 64)
    k[...] = np.random.default_rng(0).choice(codes, k.shape)
    assert_right(Attention(**on), q, k, v, k_scale=np.float32(0.01), v_scale=np.array([1.7]))
    for half in (codes[:128], codes[-128:]):
        v[-1] = half.reshape(2, 64)
        y = Attention(window=1, **on)(q, k, v, v_scale=4)
        np.testing.assert_array_equal(wide(y[0]), 4 * wide(v[-1]).repeat(4, 0))


def test_a_token_on_every_grid(target):
    for columns in range(1, COLUMNS[target] + 1):
        for channels in range(1, 5):
            op = Attention(target=target, num_aie_columns=columns, num_channels=channels)
            check(*op.designs(*inputs(1, 1500, (15, 5, 128))))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: (q[0], k, v), r"q must be \[positions, heads, head size\]"),
        (lambda q, k, v: (q[:, :7], k, v), "7 heads must be a multiple of the 2"),
        (lambda q, k, v: (q[..., :32], k, v), "of q's size"),
        (lambda q, k, v: (q, k, v[:, :1]), "the same heads"),
        (lambda q, k, v: (q, k, v[:-1]), "as many positions"),
        (lambda q, k, v: (q, k[:2], v[:2]), "3 tokens, but k and v have only 2"),
        (lambda *all: [x[..., :63] for x in all], "even.*63"),
        (lambda *all: [np.tile(x, 9) for x in all], "to 512.*576"),
        (lambda q, k, v: (q, k.astype(np.float32), v), "k must be bfloat16 or float8_e4m3fn"),
        (lambda q, k, v: (q, k, v.astype(DTYPES["e4m3"])), "one dtype"),
        (lambda *all: (*all, -1.0), "k_scale must be from"),
        (lambda *all: (*all, 1, float("nan")), "v_scale must be from"),
        (lambda *all: (*all, np.ones(3)), "k_scale must be one number, or one for each of the 2 heads"),
        (lambda *all: (*all, 1, np.array([1.0, 0.0])), "v_scale must be from"),
        (lambda *all: (*all, iron.Array.zeros((2,), BF16)), "k_scale must be float32"),
        (lambda *all: (*all, 1, 1, [3]), "as many rows, but have 9 and 3"),
        (lambda q, k, v: (q, k[:3], v[:3], 1, 1, [2, 2]), "add up to 4, but q has only 3"),
        (lambda q, k, v: (q, k[:3], v[:3], 1, 1, [4, -1]), "not be negative"),
        (lambda q, k, v: (q, k[:3], v[:3], 1, 1, [1.5]), "lengths must be a list of integers"),
        (lambda *all: (*all, 1, 1, None, np.ones(2)), "each of q's 8 heads"),
        (lambda *all: (*all, "1"), "k_scale must be a number"),
    ],
)
def test_bad_inputs(change, message):
    with pytest.raises(iron.IronError, match=message):
        Attention()(*change(*inputs(3, 9)))


@pytest.mark.parametrize(
    "options",
    [{"window": 0}, {"window": 2.0}, {"scale": 0}, {"scale": "1"}, {"causal": "no"}, {"softcap": 0.5}],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(iron.IronError, match=next(iter(options))):
        Attention(**options)


def test_a_position_before_the_first_token_is_refused():
    q, k, v = inputs(3, 9)
    with pytest.raises(iron.IronError, match="3 tokens, but k and v have only 2"):
        cached(Attention(), k, v)[0](q, -1)


@pytest.mark.parametrize(
    ("layout", "formats", "channels"),
    [
        ((4, 2, 16), {}, None),
        ((15, 5, 24), {"cache": "e4m3", "dtype": "f32"}, 4),
        pytest.param((3, 1, 50), {}, None, marks=pytest.mark.extensive),
        pytest.param((32, 32, 80), {}, None, marks=pytest.mark.extensive),
    ],
)
@pytest.mark.spread(1)
@pytest.mark.first(1)
def test_a_token_of_any_head_size_takes_no_host_step(layout, formats, channels, on):
    q, k, v = inputs(1, 300, layout, **formats)
    for columns in (None, SHARED[on["target"]]):
        attend, fill = cached(op := Attention(num_aie_columns=columns, num_channels=channels, **on), k, v)
        fill(200)
        verdict = op.check(np.asarray(attend(q, 199)), q, k[:200], v[:200])
        assert verdict.ok, verdict
        assert attend.cost(q, 199).host_steps == 0


def in_cuts(op, q, k, v, sizes, **keywords):
    """Attend with the last of the tokens, so many at a time."""
    first = len(k) - sum(sizes)
    ends = first + np.cumsum(sizes)
    parts = [op(q[end - n : end], k[:end], v[:end], **keywords) for n, end in zip(sizes, ends, strict=True)]
    return np.concatenate(parts)


def rising_inputs(positions, layout=SMALL, **formats):
    """Each query's top moves often, and at places of its own."""
    q, k, v = inputs(positions, positions, layout, **formats)
    return q, (wide(k) * np.geomspace(1, 30, positions)[:, None, None]).astype(k.dtype), v


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("is_shared", [False, True], ids=["alone", "shared"])
def test_a_row_of_a_pass_has_the_same_bits_in_any_company(is_shared, window, on):
    op = Attention(window=window, num_aie_columns=SHARED[on["target"]] if is_shared else None, **on)
    for positions in (15, 520):
        arrays = rising_inputs(positions)
        assert_identical(in_cuts(op, *arrays, [8, 5, 2]), in_cuts(op, *arrays, [1, 3, 1, 7, 3]))


@pytest.mark.parametrize("window", [None, 70])
def test_a_block_has_the_same_bits_however_a_prompt_is_cut(window, on):
    op, arrays = Attention(window=window, **on), rising_inputs(200)
    assert_identical(in_cuts(op, *arrays, [90]), in_cuts(op, *arrays, [9, 61, 20]))


@pytest.mark.parametrize(
    ("layout", "formats"),
    [
        (SMALL, {}),
        pytest.param(SMALL, {"dtype": "f32", "cache": "e4m3"}, marks=pytest.mark.extensive),
        pytest.param((4, 1, 256), {}, marks=pytest.mark.extensive),
        pytest.param((32, 8, 128), {}, marks=pytest.mark.extensive),
        pytest.param((8, 2, 40), {}, marks=pytest.mark.extensive),
    ],
    ids=str,
)
@pytest.mark.spread(2)
def test_on_cpu_blocks_and_passes_have_the_same_bits(layout, formats):
    arrays, sinks = rising_inputs(300, layout, **formats), np.linspace(0, 40, layout[0])
    for window, keywords in ((None, {}), (70, {"k_scale": 0.7, "v_scale": 1.3, "sinks": sinks})):
        op = Attention(window=window, backend="cpu")
        whole = assert_right(op, *arrays, **keywords)
        assert_identical(in_cuts(op, *arrays, [1, 8, 3, 100, 1, 40, 5] + [1] * 12 + [130], **keywords), whole)


def test_eight_tokens_read_the_cache_once_on_the_image_of_one():
    op = Attention(target="npu2", num_aie_columns=SHARED["npu2"])
    one, eight = (inputs(tokens, 1024, MODELS["Llama 3.2 1B"]) for tokens in (1, 8))
    assert op.designs(*one)[0].image is op.designs(*eight)[0].image
    assert op.cost(*eight).dram_bytes < 1.05 * op.cost(*one).dram_bytes


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [None, 4])
def test_the_reference_of_sequences_scales_and_sinks_is_torchs(causal, window):
    torch = pytest.importorskip("torch")
    (q, k, v), lengths = inputs(30, 30), [7, 0, 1, 19]
    k_scale, v_scale, sinks = np.array([0.5, 2]), np.array([3, 0.25]), np.arange(8.0) - 3
    expected = np.zeros(q.shape)
    for length, end in zip(lengths, np.cumsum(lengths), strict=True):
        own = slice(end - length, end)
        mask = torch.ones(length, length).tril(0 if causal else (window or 99) - 1).triu(1 - (window or 99))
        # A sink is a further key and value of zeros, whose score is its bias.
        bias = torch.cat(
            [mask.log().expand(8, -1, -1), torch.tensor(sinks).expand(length, 1, 8).permute(2, 0, 1)], 2
        )
        cache = (
            np.pad(wide(x[own]) * n[:, None], ((0, 1), (0, 0), (0, 0)))
            for x, n in ((k, k_scale), (v, v_scale))
        )
        tensors = (torch.from_numpy(x).transpose(0, 1) for x in (wide(q[own]), *cache))
        y = torch.nn.functional.scaled_dot_product_attention(*tensors, bias, enable_gqa=True)
        expected[own] = y.transpose(0, 1).numpy()
    given = Attention(window=window, causal=causal).reference(q, k, v, k_scale, v_scale, lengths, sinks)
    np.testing.assert_allclose(wide(given), expected, rtol=2**-8, atol=1e-12)


@pytest.mark.parametrize(
    ("tokens", "positions", "window"),
    [(70, 70, None), (90, 3, None), (5, 1, None), (3, 200, None), (150, 150, 20), (6, 99, 4)],
)
def test_queries_that_see_both_ways(tokens, positions, window, on):
    (q, _, _), (_, k, v) = inputs(tokens, tokens), inputs(1, positions)
    for columns in (None, 1):
        assert_right(Attention(window=window, causal=False, num_aie_columns=columns, **on), q, k, v)


def test_there_must_be_a_key():
    q, k, v = inputs(3, 9)
    with pytest.raises(iron.IronError, match="no positions"):
        Attention(causal=False)(q, k[:0], v[:0])


@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (False, 9)])
@pytest.mark.parametrize("layout", [SMALL, pytest.param((12, 12, 32), marks=pytest.mark.extensive)], ids=str)
def test_one_plan_serves_every_mix_of_sequences(layout, causal, window, on):
    op = Attention(window=window, causal=causal, **on)

    @iron.Program
    def encode(q, k, v, lengths):
        encode.recordings += 1
        return op(q, k, v, lengths=lengths), op(q, v, k, lengths=lengths)

    encode.recordings = 0
    for mix in ([150, 0, 0, 0], [1, 70, 0, 33], [64, 64, 21, 1], [0, 0, 0, 0]):
        arrays, lengths = inputs(150, 150, layout), np.array(mix, np.int32)
        for x in arrays:
            x[sum(mix) :] = np.nan
        y, _ = encode(*arrays, lengths)
        assert op.check(y, *arrays, lengths=lengths).ok
        assert np.isfinite(wide(y)).all() and not wide(y[sum(mix) :]).any()
    assert encode.recordings == 1
    cost = encode.cost(*arrays, lengths)
    assert (cost.dispatches, cost.host_steps) == (1, 1)
    with pytest.raises(iron.IronError, match="add up to 151"):
        encode(*arrays, np.array([150, 1, 0, 0], np.int32))


@pytest.mark.parametrize(("tokens", "is_shared"), [(1, False), (6, True), (21, False)])
def test_scales_and_sinks_as_data(tokens, is_shared, on):
    op = Attention(num_aie_columns=SHARED[on["target"]] if is_shared else None, **on)
    arrays = inputs(tokens, 90)
    program = iron.Program(lambda k_scale, v_scale, sinks: op(*arrays, k_scale, v_scale, sinks=sinks))
    sinks = np.array([-np.inf, -50, 0, 3, 6, 9, 30, 500], np.float32)
    for k_scale, v_scale in (([0.1, 3], [1000, 0.02]), ([2, 1e-6], [0.7])):
        scales = np.array(k_scale, np.float32), np.array(v_scale, np.float32)
        assert op.check(np.asarray(program(*scales, sinks)), *arrays, *scales, sinks=sinks).ok
    # A program cannot refuse its data, so a bad scale or sink spoils its own heads.
    sinks[5] = np.nan
    y = wide(np.asarray(program(np.array([-1, 1], np.float32), scales[1], sinks)))
    assert np.isnan(y[:, [0, 1, 2, 3, 5]]).all() and np.isfinite(y[:, [4, 6, 7]]).all()


def test_a_new_scale_records_nothing(on):
    op, arrays = Attention(**on), inputs(1, 40)

    @iron.Program
    def attend(q, scale):
        attend.recordings += 1
        return op(q, *arrays[1:], scale, 2 * scale)

    attend.recordings = 0
    for scale in (0.5, 0.03, 7.0):
        assert_identical(attend(arrays[0], scale), assert_right(op, *arrays, scale, 2 * scale))
    assert attend.recordings == 1
    with pytest.raises(iron.IronError, match="k_scale must be from"):
        attend(arrays[0], -1.0)


def test_the_reference_of_a_soft_cap():
    q, k, v = (wide(x) for x in inputs(1, 9, (1, 1, 64)))
    weights = np.exp(2 * np.tanh(k[:, 0] @ q[0, 0] / 2))
    given = Attention(1, softcap=2).reference(*inputs(1, 9, (1, 1, 64)))
    np.testing.assert_allclose(wide(given[0, 0]), weights @ v[:, 0] / weights.sum(), rtol=2**-8)


@pytest.mark.parametrize("tokens", [5, pytest.param(21, marks=pytest.mark.extensive)])
def test_a_soft_cap_from_tiny_scores_to_huge_ones(tokens, on):
    (q, k, v), sinks = inputs(tokens, 300), np.arange(8.0)
    for softcap, k_scale in ((50, 1e-6), (50, 1), (50, 8), (50, 40), (100, 1e6), (1, 1)):
        op = Attention(softcap=softcap, **on)
        y = wide(assert_right(op, q, k, v, k_scale, sinks=sinks))
        expected = wide(op.reference(q, k, v, k_scale, sinks=sinks))
        assert np.linalg.norm(y - expected) < 0.006 * np.linalg.norm(expected)
    k[-1, 1, 5] = np.inf
    spoiled = np.isnan(wide(op(q, k, v, sinks=sinks)))
    assert spoiled[-1, 4:].all() and spoiled.sum() == 4 * 64


def test_calls_with_and_without_sinks_and_a_cap_share_a_unit(on):
    plain, capped, (q, k, v), sinks = (
        Attention(**on),
        Attention(softcap=3, **on),
        inputs(5, 99),
        np.arange(8.0),
    )
    both = iron.Program(lambda q: (plain(q, k, v, sinks=sinks), capped(q, k, v)))
    assert len(both.designs(q)[0].image.workers) == 2 * COLUMNS[on["target"]]
    y, capped_y = both(q)
    assert plain.check(y, q, k, v, sinks=sinks).ok and capped.check(capped_y, q, k, v).ok


@pytest.mark.extensive
@pytest.mark.parametrize(
    ("tokens", "layout", "formats", "options"),
    [
        (1, (32, 2, 100), {"dtype": "f16", "cache": "e4m3"}, {}),
        (64, (32, 2, 100), {"dtype": "f16", "cache": "e4m3"}, {}),
        (1, (16, 8, 256), {}, {"softcap": 50, "num_aie_columns": 1}),
        (64, (16, 8, 256), {}, {"softcap": 50}),
    ],
    ids=str,
)
def test_the_program_fits_a_core_by_the_estimate(tokens, layout, formats, options):
    (design,) = Attention(target="npu1", **options).designs(*inputs(tokens, 64, layout, **formats))
    assert program_bytes(design.image.workers[0], "npu1") <= PROGRAM_BYTES
