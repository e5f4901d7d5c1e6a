"""The decoder on the operators, against the logits of public tools."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import decoders, golden
from support.decoders import assert_close, assert_follows, random_model, rewrite_gguf
from support.numpy_decoder import Decoder

import iron.llm
from iron import QuantizedWeight
from iron.errors import ContextError, IronError, IronWarning, NonFiniteError
from iron.formats.quantize import quantize_int8_groups
from iron.llm import cache
from iron.llm import state as states

IDS = np.random.default_rng(0).integers(0, 400, 48).tolist()
ORIGINAL = "original_max_position_embeddings"
FACTORS = {"short_factor": np.linspace(1, 2, 12).tolist(), "long_factor": np.linspace(1, 30, 12).tolist()}
FIRST = "gemma3-iq4_nl"


def load(name=FIRST, **options):
    return iron.llm.load(decoders.locate(name), **options)


def judged(model, ids=IDS):
    return decoders.judged(model, ids)


@pytest.mark.first(1)
@pytest.mark.parametrize("name", [FIRST, *(m for m in decoders.GGUFS if m != FIRST), *decoders.full_set()])
def test_golden_models(name):
    expected = decoders.expected(name)
    assert_follows(load(name), expected["input_ids"].tolist(), expected["logits"])


@pytest.mark.first(0)
@pytest.mark.parametrize("name", golden.CHECKPOINTS)
def test_golden_quantized_folders(name):
    expected, model = golden.expected(name), iron.llm.load(golden.checkpoint(name))
    for ids, logits in zip(expected["input_ids"], expected["logits"], strict=True):
        assert_follows(model, ids.tolist(), logits)


@pytest.mark.extensive
@pytest.mark.parametrize("name", [FIRST, "qwen2-q4_k_m-fallback"])
@pytest.mark.spread(2)
def test_on_every_back_end(name, anywhere):
    expected, model = decoders.expected(name), load(name, context=64, **anywhere)
    ids, state = expected["input_ids"].tolist(), model.new_state()
    logits = [state.feed(ids[:-2]), state.feed(ids[-2:-1]), state.feed(ids[-1:])]
    assert_close(np.array(logits), expected["logits"][-3:])


@pytest.mark.parametrize("name", [*decoders.GGUFS, *decoders.full_set()])
def test_a_token_is_one_dispatch_with_no_host_step(name, target):
    """With experts, the host reads each router's choice between two dispatches."""
    model = load(name, target=target)
    cost, routers = model.cost(position=40), len(model.new_state().decoder.network.routed)
    assert (cost.dispatches, cost.image_switches, cost.host_steps) == (1 + routers, 0, 0)


@pytest.mark.extensive
def test_on_the_chip_a_token_is_one_run_that_makes_no_buffer(chip):
    state = load(backend="npu", context=64).new_state()
    state.feed(IDS[:9])
    before = chip.counts.copy()
    for token in IDS[9:12]:
        logits = state.feed([token])
    more = chip.counts - before
    assert (more["runs"], more["bytes fetched"]) == (3, 3 * logits.nbytes)
    assert more["host_only buffers"] == more["cacheable buffers"] == more["contexts"] == 0


@pytest.mark.extensive
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 16}}),
        (
            "llama",
            {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 3.0}},
        ),
        ("mistral", {"sliding_window": 5}),
    ],
)
def test_settings_against_transformers(family, changes, tmp_path):
    folder, judge = random_model(family, tmp_path, **changes)
    assert_follows(iron.llm.load(folder), IDS, judged(judge))


@pytest.mark.extensive
def test_longrope_turns_all_keys_anew_when_a_sequence_becomes_long(tmp_path):
    settings = {ORIGINAL: 32, "max_position_embeddings": 256, "rope_scaling": {"type": "longrope", **FACTORS}}
    folder, judge = random_model("phi3", tmp_path, drop=["rope_parameters"], **settings)
    short, long, state = judged(judge, IDS[:32]), judged(judge), iron.llm.load(folder).new_state()
    assert np.linalg.norm(short - long[:32]) > 0.2 * np.linalg.norm(short)
    assert_close(state.feed_all(IDS[:32]), short)
    assert_close(state.feed_all(IDS[32:]), long[32:])
    state.truncate(20)
    assert_close(state.feed_all(IDS[20:32]), short[20:])
    assert state.ids == IDS[:32]


def test_a_long_prompt_goes_in_blocks_and_the_cache_grows(monkeypatch):
    for backend in states.BLOCKS:
        monkeypatch.setitem(states.BLOCKS, backend, 16)
    monkeypatch.setattr(cache, "_FIRST_CAPACITY", 16)
    monkeypatch.setattr(cache, "_ARRAY_BYTES", 1)
    expected, state, told = decoders.expected(FIRST), load().new_state(), []
    ids, state.progress = expected["input_ids"].tolist(), lambda *counts: told.append(counts)
    state.feed(ids[:7])
    assert_close(state.feed_prompt(ids[7:]), expected["logits"][-1])
    assert told == [(16, 41), (32, 41), (41, 41)]


@pytest.mark.extensive
@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"kv": "fp8"}, 0.15),
        ({"head": "int4"}, 0.15),
        ({"quantize": "int8"}, 0.07),
        ({"quantize": "fp8"}, 0.15),
        ({"quantize": "bf16"}, 0.015),
    ],
)
def test_options_change_the_logits_a_little(options, most, tmp_path):
    folder, judge = random_model("qwen2", tmp_path)
    plain, logits, expected = (
        iron.llm.load(folder).logits(IDS),
        iron.llm.load(folder, **options).logits(IDS),
        judged(judge),
    )
    assert not np.array_equal(plain, logits)
    assert np.linalg.norm(logits - expected) < most * np.linalg.norm(expected)


@pytest.mark.extensive
def test_a_quantized_head_can_be_quantized_anew():
    plain, coarse, fine, dense = (load(head=head).logits(IDS) for head in (None, "int4", "int8", "bf16"))
    assert 0 < np.linalg.norm(dense - plain) < 0.02 * np.linalg.norm(plain)
    assert 0 < np.linalg.norm(fine - plain) < np.linalg.norm(coarse - plain) < 0.15 * np.linalg.norm(plain)


@pytest.mark.parametrize("width", [96, 50])
def test_dense_weights_keep_half_a_step_in_each_group(width):
    dense = np.random.default_rng(0).normal(size=(9, width)) * 10.0 ** np.arange(-4, 5)[:, None]
    dense[3, :32] = 0
    values = QuantizedWeight.from_int8(*quantize_int8_groups(dense, 32), group_size=32).dequantize()
    for group in (slice(at, at + 32) for at in range(0, width, 32)):
        step = np.abs(dense[:, group]).max(axis=1, keepdims=True) / 127
        assert (np.abs(values - dense)[:, group] <= 0.505 * step).all()


def test_generating_is_greedy_decoding_and_states_are_apart():
    model, judge = load(), Decoder(decoders.locate(FIRST))

    def tokens(seed):
        answer = model.generate(IDS[seed : seed + 9], max_tokens=4, temperature=0)
        return "".join(answer), answer.prompt, answer.ids

    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(tokens, [0, 5] * 4))
    assert answers == answers[:2] * 4
    for _, prompt, ids in answers[:2]:
        logits = judge.logits(prompt + ids)[len(prompt) - 1 : -1]
        assert (logits.max(axis=1) - logits[np.arange(len(ids)), ids] < 0.6).all()
    assert model.decode(model.encode("a b")).strip() == "a b"


def test_bad_input_is_named_and_changes_no_state():
    model = load(context=20)
    state = model.new_state()
    before = state.feed(IDS[:15])
    for ids, message in [
        ([], "at least one"),
        ([1 << 20], "no token"),
        ([-1], "not a token"),
        ("ab", "integers"),
    ]:
        with pytest.raises(IronError, match=message):
            state.feed(ids)
    for use in (lambda: state.feed(IDS[:6]), lambda: model.logits(IDS), lambda: model.cost(position=20)):
        with pytest.raises(ContextError, match=r"holds 20 tokens.*--context \(context="):
            use()
    state.truncate(14)
    np.testing.assert_array_equal(state.feed(IDS[14:15]), before)
    for options, message in [
        ({"kv": "f16"}, "kv must be one of"),
        ({"context": 10**9}, "context must be from 1 to the model's"),
        ({"quantize": "int4"}, "quantized already"),
        ({"head": "q4"}, "head must be one of"),
    ]:
        with pytest.raises(IronError, match=message):
            load(**options)


def test_logits_that_are_not_finite_are_an_error(tmp_path):
    norm = np.full(load().config.hidden, np.nan, np.float32)
    model = iron.llm.load(
        rewrite_gguf(FIRST, tmp_path / "nan.gguf", tensors={"blk.0.attn_norm.weight": norm})
    )
    for use in (model.logits, model.new_state().feed):
        with pytest.raises(NonFiniteError):
            use(IDS[:1])


@pytest.mark.extensive
@pytest.mark.parametrize("name", ["attn_norm", "ffn_norm"])
def test_block_floats_do_not_hide_that_from_a_prompt(name, tmp_path):
    norm = np.ones(load().config.hidden, np.float32)
    norm[3] = np.nan
    path = rewrite_gguf(FIRST, tmp_path / "nan.gguf", tensors={f"blk.0.{name}.weight": norm})
    with pytest.warns(IronWarning, match="NaN"):
        model = iron.llm.load(path, backend="sim", target="npu2")
    for use in (model.logits, model.new_state().feed_prompt):
        with pytest.raises(NonFiniteError):
            use(IDS[:12])


def test_the_cost_of_a_prompt_has_the_head_once():
    model = load()
    one, block = model.cost(), model.cost(tokens=33)
    assert block.dispatches > one.dispatches and block.dram_bytes < 16 * one.dram_bytes
    assert model.cost(position=200).dram_bytes > one.dram_bytes


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_smollm_answers_without_torch(smollm, quantize):
    code = f"""if True:
        import sys
        sys.modules["torch"] = sys.modules["transformers"] = None
        import iron.llm
        model = iron.llm.load({str(smollm)!r}, quantize={quantize!r})
        messages = [{{"role": "user", "content": "What is the capital of France?"}}]
        print("".join(model.generate(messages, max_tokens=12)))
    """
    assert (
        "Paris"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )
