"""The generation loop and its stream of text."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import decoders
from support.decoders import edit, random_model, rewrite_gguf, text_folder
from support.numpy_decoder import Decoder, State

from iron import IronError, load_weights
from iron.errors import ContextError
from iron.llm.generation import Generator
from iron.llm.stream import TextStream

HELLO = [{"role": "user", "content": "the name"}]


def generator(source):
    return Generator(load_weights(source), 448)


def saying(text, answer, context=256):
    """The state of a model that gives this answer to anything."""
    script = iter(text.tokenizer.encode(answer))
    return State(lambda _: np.eye(1, 512, next(script)), context)


@pytest.fixture(scope="module", params=["llama-iq4_xs", "phi3-q5_1", "gemma3-iq4_nl"])
def any_tokenizer(request):
    return generator(decoders.locate(request.param)).tokenizer


@pytest.fixture(scope="module")
def text():
    return generator(decoders.locate("qwen2-q4_k_m-fallback"))


@pytest.fixture(scope="module")
def decoder():
    return Decoder(decoders.locate("qwen2-q4_k_m-fallback"))


def test_greedy_tokens_equal_transformers(tmp_path):
    folder, model = random_model("qwen2", tmp_path)
    answer = generator(folder).generate(
        State(Decoder(folder).logits), HELLO, max_tokens=12, repetition_penalty=1.5
    )
    assert all(list(answer))
    wanted = model.generate(torch.tensor([answer.prompt]), max_new_tokens=12, repetition_penalty=1.5)
    assert answer.prompt + answer.ids == wanted[0].tolist()
    assert answer.finish_reason == "length"
    assert answer.prefill_seconds > 0 and answer.decode_seconds > 0


def test_only_what_is_new_is_fed(text, decoder):
    def run(state, prompt):
        state.fed.clear()
        answer = text.generate(state, prompt, max_tokens=3, temperature=1, seed=1)
        list(answer)
        return answer

    state = State(decoder.logits)
    first = run(state, [5, 6, 7, 8])
    assert state.fed == [[5, 6, 7, 8], first.ids[:1], first.ids[1:2]]
    longer = [5, 6, 7, 8, *first.ids, 9]
    for prompt, cached in ((longer, 6), (longer, 7), ([5, 6, 1, 8], 2), ([5, 6], 1), ([4], 0)):
        answer = run(state, prompt)
        assert (answer.cached_tokens, state.fed[0]) == (cached, prompt[cached:])
        assert answer.ids == run(State(decoder.logits), prompt).ids


def test_answers_that_take_turns_on_one_state_do_not_mix(text, decoder):
    state, prompts = State(decoder.logits), ("the name", "one two")
    answers = [text.generate(state, prompt, max_tokens=5) for prompt in prompts]
    while any([next(answer, None) for answer in answers]):  # noqa: C419
        pass
    for prompt, answer in zip(prompts, answers, strict=True):
        alone = text.generate(State(decoder.logits), prompt, max_tokens=5)
        list(alone)
        assert answer.ids == alone.ids


@given(
    st.text("ab \né日🙂🦀\ufffd", max_size=20),
    st.lists(st.text("ab\n🙂", min_size=1, max_size=3), max_size=2),
)
def test_a_stream_shows_whole_characters_up_to_the_first_stop(any_tokenizer, written, stops):
    stream, shown, ids = TextStream(any_tokenizer, stops), "", any_tokenizer.encode(written)
    for count, token in enumerate(ids, 1):  # noqa: B007
        shown += stream.add(token)
        if stream.stopped:
            break
    seen = any_tokenizer.decode(ids[:count]) if stream.stopped else written
    found = [seen.index(stop) for stop in stops if stop in seen]
    assert shown + stream.flush() == written[: min(found, default=None)]
    assert stream.stopped == bool(found)


def test_a_stream_holds_back_no_more_than_it_must(any_tokenizer):
    stream = TextStream(any_tokenizer, ["\n\nUser"])
    assert "".join(map(stream.add, any_tokenizer.encode("a\n\nUp 🙂\n\nUs"))) == "a\n\nUp 🙂"
    assert stream.flush() == "\n\nUs"


def test_a_continuation_keeps_its_first_space_and_an_answer_does_not(tmp_path):
    text = generator(text_folder("mistral", tmp_path))
    assert "".join(text.generate(saying(text, "the name</s>"), "is")) == " the name"
    assert "".join(text.generate(saying(text, "the name</s>"), HELLO)) == "the name"


@pytest.mark.parametrize(
    ("said", "options", "shown", "reason"),
    [
        ("one two<|im_end|>x", {}, "one two", "stop"),
        ("one two<|endoftext|>x", {"stop": "two!"}, "one two", "stop"),
        ("one two three", {"stop": ["three", "e t"]}, "on", "stop"),
        ("a<|im_start|>b<think><|im_end|>", {}, "ab<think>", "stop"),
        ("a<|im_start|>b", {"stop": "<|im_start|>"}, "a", "stop"),
        ("a\ufffd<|im_end|>", {}, "a\ufffd", "stop"),
        ("a🦀", {"max_tokens": 2}, "a", "length"),
        ("a<|im_end|>", {"max_tokens": 2}, "a", "stop"),
    ],
)
def test_how_an_answer_ends(text, said, options, shown, reason):
    answer = text.generate(saying(text, said), HELLO, **options)
    assert ("".join(answer), answer.finish_reason) == (shown, reason)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("tokenizer_config.json", {"eos_token": "<think>"}),
        ("special_tokens_map.json", {"eos_token": {"content": "<think>"}}),
        ("config.json", {"eos_token_id": 435}),
        ("generation_config.json", {"eos_token_id": [434, 435]}),
        ("generation_config.json", {"stop_strings": "<thi"}),
    ],
)
def test_each_of_the_models_files_can_end_an_answer(tmp_path, name, values):
    folder = text_folder("qwen2", tmp_path)
    edit(folder / name, **values)
    text = generator(folder)
    assert "".join(text.generate(saying(text, "a<think>b<|im_end|>"), HELLO, stop="z")) == "a"


def test_ggufs_end_of_turn_token(tmp_path, text):
    metadata = {"tokenizer.ggml.eot_token_id": text.tokenizer.token_id("b")}
    text = generator(rewrite_gguf("qwen2-q4_k_m-fallback", tmp_path / "m.gguf", metadata))
    assert "".join(text.generate(saying(text, "1b2<|im_end|>"), HELLO)) == "1"


def test_a_full_context_names_the_option_and_loses_no_text(text):
    with pytest.raises(ContextError, match=r"prompt has 8 tokens, but the context holds 8 .*--context"):
        text.generate(State(None, 8), [5] * 8)
    answer, pieces = text.generate(saying(text, "12345", 8), [5] * 5, stop="34"), []
    with pytest.raises(ContextError, match=r"after 5 \+ 3 tokens.*--context"):
        pieces.extend(answer)
    assert pieces == ["1", "2", "3"]
    answer = text.generate(saying(text, "12345", 8), [5] * 5, max_tokens=100, fit=True)
    assert ("".join(answer), answer.finish_reason) == ("123", "length")


def test_cancel(text):
    answer = text.generate(saying(text, "123"), HELLO)
    assert next(answer) == "1"
    answer.cancel()
    assert (list(answer), answer.finish_reason, len(answer.ids)) == ([], "cancelled", 1)


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "at least one token"),
        ([], {}, "at least one token"),
        (None, {}, "the prompt must be text"),
        (["hello"], {}, "list of integers"),
        ([448], {}, "token 448, but the model has only 448"),
        ("a", {"max_tokens": 0}, "max_tokens must be"),
        ("a", {"stop": 3}, "stop must be"),
        ("a", {"top_p": 2}, "top_p must be"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_token(text, prompt, options, cause):
    with pytest.raises(IronError, match=cause):
        text.generate(State(None), prompt, **options)
