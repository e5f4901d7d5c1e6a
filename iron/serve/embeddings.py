"""/v1/embeddings, for a model that is an encoder."""

import base64
import threading
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator

from iron.errors import ContextError, IronValueError
from iron.limits import MAX_EMBEDDING_INPUTS, check_limit
from iron.llm.encoders.encoder import Encoder
from iron.serve.requests import ApiRequest, Json, Whole, as_batch
from iron.serve.scheduler import Abandoned
from iron.serve.service import PreparedRequest, as_refusal

_TEXTS_AT_ONCE = 32  # After so many, the server looks whether the caller still waits.


class EmbeddingRequest(ApiRequest):
    source = "input"
    ignored = ("user", "keep_alive")

    input: list[str | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Whole | None = Field(None, ge=1)
    prompt_name: str | None = None  # This is sentence-transformers' name.
    truncate: bool = False  # This is Ollama's.

    @field_validator("input", mode="plain")
    @classmethod
    def _as_batch(cls, given: Any) -> Any:
        return as_batch(given)


class EmbeddingService:
    def __init__(self, encoder: Encoder) -> None:
        self.context, self.weights = encoder.max_tokens, encoder.weights
        self.paths: dict[str, type[ApiRequest]] = {"/v1/embeddings": EmbeddingRequest}
        self._encoder = encoder
        (self._added_tokens,) = encoder.tokenize([""], overflow="cut")

    def prepare(self, request: EmbeddingRequest, name: str) -> PreparedRequest:
        encoder = self._encoder
        with as_refusal(request, self.context):
            check_limit("input's number of texts", len(request.input), MAX_EMBEDDING_INPUTS)
            check_limit("dimensions", request.dimensions or 0, encoder.dimensions)
            if request.prompt_name is not None and request.prompt_name not in encoder.prompts:
                raise IronValueError(f"prompt_name must be one of the model's, {list(encoder.prompts)}")
            texts = [self._tokens(request, given) for given in request.input]
            prompt_tokens = encoder.prompt_tokens(request.prompt_name)

        def run(abandoned: threading.Event) -> Iterator[Json]:
            vectors: list[np.ndarray] = []
            while len(vectors) < len(texts):
                if abandoned.is_set():
                    raise Abandoned
                vectors += list(encoder.embed_ids(texts[len(vectors) :][:_TEXTS_AT_ONCE], prompt_tokens))
            data = [
                {"object": "embedding", "index": index, "embedding": _encoded(vector, request)}
                for index, vector in enumerate(vectors)
            ]
            tokens = sum(map(len, texts))
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            yield {"object": "list", "model": name, "data": data, "usage": usage}

        return PreparedRequest(run)

    def _tokens(self, request: EmbeddingRequest, given: str | list[int]) -> list[int]:
        if not given:
            raise IronValueError("input must not be empty, nor hold an empty text")
        if isinstance(given, str):
            overflow: Literal["cut", "refuse"] = "cut" if request.truncate else "refuse"
            try:
                return self._encoder.tokenize([given], request.prompt_name, overflow)[0]
            except ContextError as error:
                raise ContextError(f"{error}; shorten it, or send truncate: true") from None
        # LangChain sends the tokens of OpenAI's own models, which would mean other words here.
        is_in_vocabulary = min(given) >= 0 and max(given) < self._encoder.vocabulary
        if not (is_in_vocabulary and set(given).issuperset(self._added_tokens)):
            raise IronValueError(
                "input must be text, or this model's own tokens with those that it adds to each text, "
                f"{self._added_tokens}. In LangChain, set check_embedding_ctx_length=False"
            )
        if len(given) > self.context:
            raise ContextError(f"a text has {len(given)} tokens")
        return given


def _encoded(vector: np.ndarray, request: EmbeddingRequest) -> str | list[float]:
    if request.dimensions and request.dimensions < len(vector):
        vector = vector[: request.dimensions]
        vector = vector / np.maximum(np.linalg.norm(vector), np.float32(1e-12))
    if request.encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return list(vector.tolist())
