"""What the official client gets from the server, and what it is refused."""

import json

import numpy as np
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support import decoders
from support.numpy_decoder import Decoder, State
from support.serving import TINY, Parrot, call, serving, tiny_text, user

from iron import load_weights
from iron.llm.generation import Generator

CHAT = "/v1/chat/completions"
WORDS = "café 5 € \u2028 data: [DONE]\n\nthe end"
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def token(text):
    return tiny_text().tokenizer.token_id(text)


@pytest.fixture(scope="module")
def state():
    return Parrot()


@pytest.fixture(scope="module")
def client(state):
    with serving(state) as client:
        yield client


def ask(client, prompt, stream=False, **fields):
    """The text, the finish reason and the usage. Messages go to the chat endpoint."""
    chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
    create = client.chat.completions.create if chat else client.completions.create
    fields |= {"model": "tiny", "messages" if chat else "prompt": prompt}
    if not stream:
        whole = create(**fields)
        (ChatCompletion if chat else Completion).model_validate(whole.to_dict())
        (choice,) = whole.choices
        return choice.message.content if chat else choice.text, choice.finish_reason, whole.usage
    *chunks, last = create(**fields, stream=True, stream_options={"include_usage": True})
    assert not last.choices and len({chunk.id for chunk in [*chunks, last]}) == 1
    choices = [chunk.choices[0] for chunk in chunks]
    assert not any(choice.finish_reason for choice in choices[:-1])
    if chat:
        assert all(ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in [*chunks, last])
        assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    text = "".join((choice.delta.content or "") if chat else choice.text for choice in choices)
    return text, choices[-1].finish_reason, last.usage


def test_models_and_health(client):
    (model,) = client.models.list()
    assert (model.id, model.object, model.max_model_len) == ("tiny", "model", 512)
    assert client.models.retrieve("org/tiny") == model
    assert call(client, "GET", "/health") == (200, '{"status":"ok","requests":0}')


@both_ways
def test_a_chat(client, stream):
    text, reason, usage = ask(client, user(WORDS), stream)
    assert (text, reason) == (WORDS, "stop")
    encode = tiny_text().tokenizer.encode
    assert usage.prompt_tokens == len(encode(f"<|im_start|>user\n{WORDS}<|im_end|>\n<|im_start|>assistant\n"))
    assert usage.completion_tokens == len(encode(WORDS)) + 1
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


@both_ways
def test_an_empty_answer(client, stream):
    assert ask(client, user(""), stream)[:2] == ("", "stop")


@both_ways
@pytest.mark.parametrize("prompt", ["a 3", ["a 3"], [64, 18], [[64, 18]]])
def test_a_completion_has_16_tokens_by_default(client, stream, prompt):
    assert ask(client, prompt, stream)[:2] == ("4567890123456789", "length")


@both_ways
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"max_tokens": 3}, ("012", "length")),
        ({"max_completion_tokens": 4}, ("0123", "length")),
        ({"max_tokens": 2, "max_completion_tokens": 4}, ("01", "length")),
        ({"stop": "345"}, ("012", "stop")),
        ({"stop": ["13", "56"]}, ("01234", "stop")),
    ],
)
def test_where_an_answer_ends(client, stream, fields, expected):
    assert ask(client, user("count"), stream, **fields)[:2] == expected


@both_ways
def test_an_answer_ends_with_the_context(client, stream):
    _, reason, usage = ask(client, [64] * 500, stream, max_tokens=10**30)
    assert (reason, usage.total_tokens) == ("length", 512)


def test_a_stream_on_the_wire(client):
    status, body = call(client, "POST", CHAT, json.dumps({"messages": user("a"), "stream": True}))
    *events, done, nothing = body.split("\n\n")
    assert (status, done, nothing) == (200, "data: [DONE]", "")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert deltas == [{"role": "assistant", "content": ""}, {"content": "a"}, {}]
    assert not any("usage" in chunk for chunk in chunks)


def test_parts_and_the_developer_role(client, state):
    parts = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
    assert ask(client, [{"role": "developer", "content": parts[1:]}, *user(parts)])[0] == "one two"
    assert tiny_text().tokenizer.decode(state.held).startswith("<|im_start|>system\ntwo<|im_end|>")


def test_a_second_turn_feeds_only_what_is_new(client, state):
    with client.chat.completions.stream(model="tiny", messages=user("the first")) as stream:
        said = stream.get_final_completion().choices[0].message
    held = len(state.held)
    state.fed.clear()
    text, _, usage = ask(client, [*user("the first"), said.model_dump(), *user("the second")])
    assert text == "the second"
    assert usage.prompt_tokens_details.cached_tokens == held
    assert len(state.fed[0]) == usage.prompt_tokens - held


def test_sampling_equals_the_librarys():
    logits = Decoder(decoders.locate(TINY)).logits
    fields = {"temperature": 1.5, "top_p": 0.9, "max_tokens": 8}
    extra = {"top_k": 100, "min_p": 0.001, "repetition_penalty": 1.3}
    with serving(State(logits)) as client:
        texts = [
            ask(client, user("a"), seed > 0, seed=seed, extra_body=extra, **fields)[0] for seed in (-2, 7)
        ]
    for seed, text in zip((-2, 7), texts, strict=True):
        assert text == "".join(tiny_text().generate(State(logits), user("a"), seed=seed, **fields, **extra))
    assert texts[0] != texts[1]


def test_fields_that_ask_for_nothing_are_taken(client):
    idle = {"n": 1, "frequency_penalty": 0.0, "presence_penalty": 0, "logprobs": False, "logit_bias": {}}
    idle |= {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "user": "me"}
    assert ask(client, user("a"), **idle, stop=None, seed=None, audio=None, store=False)[0] == "a"


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": -1, "max_tokens": -1, "cache_prompt": True, "repeat_penalty": 1.0, "mirostat": 0},
        {"max_tokens": 4.0, "verbosity": "low", "store": True, "cache_control": {"type": "ephemeral"}},
        {"messages": [*user("b"), {"role": "assistant", "content": None, "refusal": None}, *user("a")]},
        {"messages": [user([{"type": "text", "text": "a", "cache_control": {"a": 1}}])[0] | {"id": "7"}]},
    ],
)
def test_what_other_servers_take_is_taken(client, fields):
    assert ask(client, user("a"), extra_body=fields)[0] == "a"


def test_a_seed_of_minus_one_is_no_seed():
    digits = {token(digit): 100 for digit in "0123456789"}
    with serving(State(lambda _: np.zeros((1, 448)))) as client:
        texts = {ask(client, "a", seed=-1, temperature=1, logit_bias=digits)[0] for _ in range(2)}
    assert len(texts) == 2 and all(map(str.isdigit, texts))


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_penalty_ends_a_repetition(penalty):
    logits = np.eye(1, 448, token("1")) * 3 + np.eye(1, 448, token("2")) * 2
    with serving(State(lambda _: logits)) as client:
        assert ask(client, "1", max_tokens=2)[0] == "11"
        assert ask(client, "1", max_tokens=2, **{penalty: 1.5})[0] == "12"


def test_several_answers_to_several_prompts(client):
    fields = {"model": "tiny", "prompt": ["1", "a 5"], "n": 2, "max_tokens": 2, "echo": True}
    whole, streamed = client.completions.create(**fields), [""] * 4
    for chunk in client.completions.create(**fields, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in whole.choices] == streamed == ["123", "123", "a 567", "a 567"]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (4, 8)


def test_each_of_n_seeded_answers_is_its_own_and_repeats():
    fields = {"model": "tiny", "messages": user("a"), "n": 3, "seed": 1, "temperature": 1, "max_tokens": 8}
    with serving(State(lambda _: np.zeros((1, 448)))) as client:
        first, again = (client.chat.completions.create(**fields).choices for _ in range(2))
    assert first == again and len({choice.message.content for choice in first}) == 3


def test_logprobs_are_those_of_the_model():
    logits, prompt = Decoder(decoders.locate(TINY)).logits, [64, 65, 66, 67]
    rows = logits(prompt)
    expected = rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))
    with serving(State(logits)) as client:
        fields = {"model": "tiny", "prompt": prompt, "echo": True, "logprobs": 2}
        scored = client.completions.create(**fields, max_tokens=0).choices[0].logprobs
        longer = client.completions.create(**fields, max_tokens=1).choices[0].logprobs
    assert (scored.tokens, scored.text_offset) == (list("abcd"), [0, 1, 2, 3])
    assert scored.token_logprobs[0] is None
    np.testing.assert_allclose(scored.token_logprobs[1:], expected[range(3), prompt[1:]], atol=1e-5)
    np.testing.assert_allclose(list(longer.top_logprobs[4].values()), np.sort(expected[3])[:-3:-1], atol=1e-5)


def test_a_chats_logprobs_spell_its_text(client):
    fields = {"model": "tiny", "messages": user(WORDS), "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**fields).choices[0].logprobs.content
    chunks = [chunk.choices[0].logprobs for chunk in client.chat.completions.create(**fields, stream=True)]
    assert [entry for chunk in chunks if chunk for entry in chunk.content] == whole
    assert b"".join(bytes(entry.bytes) for entry in whole).decode() == WORDS
    assert all(len(entry.top_logprobs) == 2 for entry in whole)
    assert whole[0].logprob == pytest.approx(1 - np.log(447 + np.e))


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def json_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"temperature": 2.5}, "temperature", "less than or equal to 2"),
        ({"temperature": "1"}, "temperature", "number"),
        ({"top_p": -0.1}, "top_p", "-0.1"),
        ({"max_tokens": 0}, "max_tokens", "greater"),
        ({"max_completion_tokens": True}, "max_completion_tokens", "integer"),
        ({"seed": 2**64}, "seed", "less"),
        ({"stop": ["a"] * 17}, "stop", "16"),
        ({"stop": "a" * 257}, "stop[0]", "256"),
        ({"n": 129}, "n", "128"),
        ({"presence_penalty": 2.5}, "presence_penalty", "2"),
        ({"top_logprobs": 21}, "top_logprobs", "20"),
        ({"logit_bias": {"448": 1}}, "logit_bias", "only 448"),
        ({"logit_bias": {"a": 1}}, "logit_bias", "tokens"),
        ({"tools": [{"type": "web_search"}]}, "tools", "only functions"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "needs it"),
        ({"response_format": json_schema({"uniqueItems": True})}, "response_format", "uniqueItems"),
        ({"response_format": json_schema({"enum": ["a" * 70_000]})}, "response_format", "65,536"),
        ({"audio": {"voice": "alloy"}}, "audio", "not supported"),
        ({"temprature": 0}, "temprature", "not supported"),
        ({"stream_options": {"x": 1}}, "stream_options.x", "not supported"),
        ({"messages": None}, "messages", "required"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": ["hello"]}, "messages[0]", "object"),
        ({"messages": user(5)}, "messages[0].content", "text"),
        ({"messages": user([IMAGE])}, "messages[0].content[0].type", "image_url"),
        ({"messages": [{"role": "judge", "content": "1"}]}, "messages[0].role", "judge"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages", "must have a name"),
    ],
)
def test_a_field_is_refused_by_name(client, fields, param, words):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="tiny", messages=user("a"), stream=True, extra_body=fields)
    error = caught.value
    assert (error.param, error.type) == (param, "invalid_request_error")
    assert param in error.body["message"] and words in error.body["message"]


@pytest.mark.parametrize(
    ("prompt", "fields", "param"),
    [
        (["a"] * 129, {}, "prompt"),
        ("", {}, "prompt"),
        ([448], {}, "prompt"),
        ([-1], {}, "prompt"),
        ("a", {"best_of": 2}, "best_of"),
        ("a", {"max_tokens": 0}, "max_tokens"),
        ("a", {"suffix": "b"}, "suffix"),
    ],
)
def test_a_completion_is_refused_by_name(client, prompt, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(client, prompt, **fields)
    assert caught.value.param == param


@both_ways
def test_a_prompt_beyond_the_context(client, stream):
    with pytest.raises(
        openai.BadRequestError, match=r"maximum context length is 512 tokens.*--context"
    ) as caught:
        ask(client, user("€" * 200), stream)
    assert (caught.value.param, caught.value.code) == ("messages", "context_length_exceeded")


def test_another_model(client):
    with pytest.raises(openai.NotFoundError, match="tiny") as caught:
        client.completions.create(model="large", prompt="a")
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("large")


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", CHAT, b"", 400),
        ("POST", CHAT, b"{", 400),
        ("POST", CHAT, b"[1]", 400),
        ("POST", CHAT, b"\xff\xfe\xfd", 400),
        pytest.param("POST", CHAT, b"[" * 100_000, 400, id="deep"),
        ("POST", CHAT, rb'{"messages": [{"role": "user", "content": "\ud800"}]}', 400),
        ("POST", "/v1/completions", rb'{"prompt": "a", "\ud800": 1}', 400),
        ("POST", "/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("GET", CHAT, None, 405),
        ("POST", "/v1/embeddings", b"{}", 404),
    ],
)
def test_every_error_has_openais_shape(client, method, path, body, status):
    got, text = call(client, method, path, body)
    assert (got, list(json.loads(text)["error"])) == (status, ["message", "type", "param", "code"])
    assert ask(client, user("a"))[0] == "a"


def test_a_body_saved_with_a_byte_order_mark(client):
    status, body = call(client, "POST", CHAT, json.dumps({"messages": user("é")}).encode("utf-8-sig"))
    assert (status, json.loads(body)["choices"][0]["message"]["content"]) == (200, "é")


def with_template(template, tmp_path):
    path = decoders.rewrite_gguf(TINY, tmp_path / "a.gguf", {"tokenizer.chat_template": template})
    return Generator(load_weights(path), 448)


def test_a_model_without_a_template_only_completes(tmp_path):
    with serving(Parrot(), text=with_template(None, tmp_path)) as client:
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            ask(client, user("a"))
        assert ask(client, "1", max_tokens=2)[0] == "23"


def test_what_reaches_the_template(tmp_path):
    text, state = with_template("{{ messages[0].name }} {{ enable_thinking }}", tmp_path), Parrot()
    with serving(state, text=text) as client:
        extra = {"chat_template_kwargs": {"enable_thinking": False}}
        ask(client, [user("a")[0] | {"name": "Ann"}], max_tokens=1, extra_body=extra)
    assert text.tokenizer.decode(state.held) == "Ann False"
