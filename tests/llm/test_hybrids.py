"""Models with a recurrent state, convolutions or experts: cutting back, padding, long texts and failures."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import decoders
from support.decoders import NEWER, assert_close, judged, random_model, rewrite_gguf

import iron.llm
from iron.errors import NonFiniteError

IDS = np.random.default_rng(0).integers(10, 380, 3000).tolist()
QWEN, LFM = NEWER / "qwen35moe-q4_1.gguf", NEWER / "lfm3-q4_0.gguf"


@pytest.fixture(scope="module")
def qwen():
    """It has a recurrent layer, a convolution, attention and experts."""
    return iron.llm.load(QWEN)


def test_golden_logits_whole_and_token_by_token(qwen):
    expected = decoders.expected(QWEN)
    decoders.assert_follows(qwen, expected["input_ids"].tolist(), expected["logits"])


def test_padding_and_cuts_between_passes_leave_no_trace(qwen):
    whole, pieces = qwen.new_state(), qwen.new_state()
    for piece in (IDS[:13], IDS[13:16], IDS[16:17]):
        pieces.feed(piece)
    assert_array_equal(pieces.feed(IDS[17:28]), whole.feed(IDS[:28]))


@pytest.mark.parametrize("by_copy", [False, True])
@pytest.mark.parametrize(("length", "reusable"), [(30, 30), (29, 12), (12, 12), (11, 0)])
def test_a_recurrent_state_keeps_exactly_the_tokens_asked_for(qwen, by_copy, length, reusable):
    state = original = qwen.new_state()
    state.feed_prompt(IDS[:20])
    state.feed(IDS[20:30])
    if by_copy:
        state = state.copy(length)
        original.feed(IDS[30:32])
    else:
        state.truncate(length)
    assert (state.ids, state.reusable) == (IDS[:length], reusable)
    assert_array_equal(state.feed([5]), qwen.new_state().feed([*IDS[:length], 5]))


def test_a_turn_that_drops_the_last_thought_feeds_only_from_there(qwen):
    """The prompt ends by opening a thought, which the template leaves out from the next turn on."""
    state, first = qwen.new_state(), IDS[:60]
    list(qwen.generate([*first, 7, 8], state=state, max_tokens=4, temperature=0))
    answer, fresh = (
        qwen.generate([*first, *IDS[60:70], 7, 8], state=each, max_tokens=4, temperature=0)
        for each in (state, None)
    )
    assert list(answer) == list(fresh) and answer.ids == fresh.ids
    assert answer.cached_tokens == 54


def test_a_router_that_is_not_finite_is_an_error_and_the_state_heals(qwen):
    state = qwen.new_state()
    state.feed_prompt(IDS[:12])
    embedded = state._embedded
    state._embedded = lambda ids: np.where(np.equal(ids, 7)[:, None], np.nan, embedded(ids))
    with pytest.raises(NonFiniteError):
        state.feed([*IDS[12:20], 7, *IDS[20:24]])
    state.truncate(12)
    assert_array_equal(state.feed([5]), qwen.new_state().feed([*IDS[:12], 5]))


@pytest.mark.extensive
def test_a_convolutions_history_slides_and_goes_back_to_zeros(tmp_path):
    model = iron.llm.load(rewrite_gguf(LFM, tmp_path / "m.gguf", {"lfm3.context_length": 1024}))
    state = model.new_state()
    expected = state.feed_all(IDS[:640])
    state.truncate(400)
    assert_array_equal([state.feed([token]) for token in IDS[400:640]], expected[400:])
    for length in (630, 300, 1):
        state.truncate(length)
        assert_array_equal(state.feed([IDS[length]]), expected[length])


@pytest.mark.extensive
@pytest.mark.parametrize("family", ["qwen3_5", "lfm3", "gemma4"])
def test_thousands_of_tokens_against_transformers(family, tmp_path):
    config = json.loads((NEWER / family / "config.json").read_bytes())
    changes = {"max_position_embeddings": 4096}
    if "text_config" in config:
        changes = {"text_config": config["text_config"] | changes}
    folder, judge = random_model(NEWER / family, tmp_path, **changes)
    if family == "qwen3_5":  # Most heads should remember for hundreds of tokens.
        from safetensors.torch import load_file, save_file

        tensors = load_file(folder / "model.safetensors")
        for name, parameter in judge.named_parameters():
            if name.endswith("A_log"):
                parameter.data[1:] -= 6
                tensors[name] = parameter.data
        save_file(tensors, folder / "slow.safetensors")
        (folder / "slow.safetensors").replace(folder / "model.safetensors")
    # In bf16, no error of int8 can hide a drift of the state.
    expected, state = judged(judge, IDS), iron.llm.load(folder, quantize="bf16").new_state()
    state.feed(IDS[:2700])
    assert_close(np.array([state.feed([token]) for token in IDS[2700:]]), expected[2700:])
    state.truncate(2500)
    assert 2048 <= state.reusable <= 2500
    assert_close(state.feed_all(IDS[2500:2564]), expected[2500:2564])
