"""A state belongs to one model, copies whole, and outlives a failed feed."""

import copy

import numpy as np
import pytest
from support import decoders

import iron.llm
from iron.errors import DeviceError, IronError, NonFiniteError
from iron.llm.passes import BLOCKS

MODEL = "gemma3-iq4_nl"
IDS = np.random.default_rng(0).integers(10, 400, 48).tolist()
BAD = 7


@pytest.fixture(scope="module")
def model():
    return iron.llm.load(decoders.locate(MODEL))


def after(model, *feeds):
    state = model.new_state()
    return [state.feed(ids) for ids in feeds][-1]


def test_another_models_state_is_refused(model):
    other = iron.llm.load(decoders.locate(MODEL))
    with pytest.raises(IronError, match="another model"):
        model.generate("a", state=other.new_state())
    with pytest.raises(IronError, match="new_state"):
        model.generate("a", state=[])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, iron.llm.State.copy])
def test_a_copy_has_a_cache_of_its_own(model, duplicate):
    state = model.new_state()
    state.feed(IDS[:9])
    twin = duplicate(state)
    state.truncate(2)
    state.feed(IDS[20:29])
    assert twin.ids == IDS[:9]
    np.testing.assert_array_equal(twin.feed(IDS[9:10]), after(model, IDS[:9], IDS[9:10]))
    assert model.generate("a", state=twin).state is twin


def test_a_length_must_be_an_integer(model):
    state = model.new_state()
    state.feed(IDS[:2])
    with pytest.raises(IronError, match="length must be an integer"):
        state.truncate(1.5)


def test_truncating_to_before_a_bad_token_heals_the_state(model, monkeypatch):
    for backend in BLOCKS:
        monkeypatch.setitem(BLOCKS, backend, 16)
    state = model.new_state()
    embedded = state._embedded
    state._embedded = lambda ids: np.where(np.equal(ids, BAD)[:, None], np.nan, embedded(ids))
    with pytest.raises(NonFiniteError):
        state.feed([*IDS[:8], BAD, *IDS[8:26]])
    state.truncate(8)
    np.testing.assert_array_equal(state.feed(IDS[8:9]), after(model, IDS[:9]))


@pytest.mark.extensive
@pytest.mark.parametrize("name", ["k_proj", "v_proj"])
def test_an_fp8_cache_does_not_hide_an_overflow(name, tmp_path):
    from safetensors.numpy import load_file, save_file

    folder, _ = decoders.random_model("qwen2", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors[f"model.layers.0.self_attn.{name}.bias"][0] = 3.4e38  # It is infinite once rounded to bf16.
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(NonFiniteError):
        iron.llm.load(folder, kv="fp8").new_state().feed(IDS[:2])


def failing_once(monkeypatch, model, program, error):
    def fail(*_):
        monkeypatch.undo()
        raise error

    fail.has_left_npu = False
    monkeypatch.setattr(model.new_state().decoder, program, fail)


def test_a_fault_of_the_device_loses_no_token(model, monkeypatch):
    state = model.new_state()
    state.feed(IDS[:9])
    state._cache._all[0].arrays[0][...] = float("nan")
    failing_once(monkeypatch, model, "logits", DeviceError("timed out"))
    with pytest.raises(DeviceError):
        state.feed(IDS[9:10])
    assert state.ids == IDS[:9]
    np.testing.assert_array_equal(state.feed(IDS[9:10]), after(model, IDS[:10]))


def test_an_interruption_while_longrope_feeds_again_loses_no_token(monkeypatch, tmp_path):
    changes = {"phi3.rope.scaling.original_context_length": 9}
    model = iron.llm.load(decoders.rewrite_gguf("phi3-q5_1", tmp_path / "m.gguf", changes))
    state = model.new_state()
    state.feed(IDS[:9])
    failing_once(monkeypatch, model, "prefill", KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        state.feed(IDS[9:10])
    assert state.ids == IDS[:9]
    np.testing.assert_array_equal(state.feed(IDS[9:10]), after(model, IDS[:10]))


def test_a_model_says_what_its_weights_are(model, tmp_path):
    assert model.weights.startswith("iq4_nl") and "loading" not in model.weights
    assert iron.llm.load(decoders.locate(MODEL), head="int8").weights.endswith("to int8 on loading")
    folder, _ = decoders.random_model("qwen2", tmp_path)
    assert "int8, quantized from f32 on loading" in repr(iron.llm.load(folder))
    assert iron.llm.load(folder, quantize="bf16").weights == "bf16, rounded from f32 on loading"
    coarse = iron.llm.load(folder, quantize="int4")
    assert coarse.weights == "int4, quantized from f32 on loading, with the head as int8"


@pytest.mark.extensive
def test_a_prompt_builds_only_on_keys_that_a_prompt_would_have_made():
    model = iron.llm.load(decoders.locate(MODEL), backend="sim")
    state = model.new_state()
    first = model.generate(IDS[:6], state=state, max_tokens=3, draft=None)
    list(first)
    second = model.generate([*IDS[:6], *first.ids, 9], state=state, max_tokens=1)
    list(second)
    assert (second.cached_tokens, state.reusable) == (5, 9)
    state.truncate(2)
    state.feed(IDS[:1])
    assert state.reusable == state.copy().reusable == 2
