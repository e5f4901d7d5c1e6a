"""/v1/embeddings gives what the encoder does."""

from pathlib import Path

import numpy as np
import openai
import pytest
from support.serving import serving, user

import iron.llm
from iron.serve.embeddings import EmbeddingService

TEXTS = ["the name", "one two"]
LONG = "one two " * 2000


@pytest.fixture(scope="module")
def encoder():
    return iron.llm.load_encoder(Path(__file__).parents[1] / "data" / "encoders" / "bert-cls")


@pytest.fixture(scope="module")
def client(encoder):
    with serving(None, service=EmbeddingService(encoder)) as client:
        yield client


def embed(client, texts, **fields):
    reply = client.embeddings.create(model="tiny", input=texts, **fields)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data], np.float32)


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float", "user": "me"}], ids=["base64", "float"])
def test_texts_and_tokens(client, encoder, fields):
    expected, tokens = encoder.embed(TEXTS), encoder.tokenize(TEXTS)
    np.testing.assert_array_equal(embed(client, TEXTS, **fields), expected)
    np.testing.assert_array_equal(embed(client, tokens, **fields), expected)
    usage = client.embeddings.create(model="tiny", input=TEXTS[0]).usage
    assert usage.prompt_tokens == usage.total_tokens == len(tokens[0])


def test_many_texts_keep_their_order(client, encoder, monkeypatch):
    monkeypatch.setattr("iron.serve.embeddings._TEXTS_AT_ONCE", 2)
    np.testing.assert_allclose(embed(client, [*TEXTS, TEXTS[0]]), encoder.embed(TEXTS)[[0, 1, 0]], atol=0.02)


def test_fewer_dimensions_are_normalized_again(client, encoder):
    first = encoder.embed(TEXTS)[:, :8]
    expected = first / np.linalg.norm(first, axis=1, keepdims=True)
    np.testing.assert_allclose(embed(client, TEXTS, dimensions=8), expected, rtol=1e-5)


def test_a_long_text_is_cut_only_if_the_caller_asks(client, encoder):
    with pytest.raises(openai.BadRequestError, match=r"maximum context length.*truncate") as caught:
        embed(client, LONG)
    assert caught.value.code == "context_length_exceeded"
    reply = client.embeddings.create(model="tiny", input=LONG, extra_body={"truncate": True})
    assert reply.usage.prompt_tokens == encoder.max_tokens


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": []}, "input", "empty"),
        ({"input": ["a", ""]}, "input", "empty"),
        ({"input": ["a"] * 2049}, "input", "2,048"),
        ({"input": [[40, 41]]}, "input", "check_embedding_ctx_length"),
        ({"dimensions": 100_000}, "dimensions", "the most we take"),
        ({"prompt_name": "poem"}, "prompt_name", "one of the model's"),
    ],
)
def test_a_field_is_refused_by_name(client, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        embed(client, "a", extra_body=fields)
    assert caught.value.param == param


def test_an_encoder_does_not_chat(client):
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        client.chat.completions.create(model="tiny", messages=user("a"))
