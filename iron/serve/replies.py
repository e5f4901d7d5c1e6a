"""What all replies share. A reply is told of each piece of its answers, and gives the events of a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

from iron.llm.decoding import Generation
from iron.llm.logprobs import TokenLogprob
from iron.llm.reading import Piece
from iron.llm.stream import token_bytes
from iron.llm.tokenizer import Tokenizer
from iron.serve.errors import ApiError
from iron.serve.requests import GenerationRequest, Json

_Request = TypeVar("_Request", bound=GenerationRequest)


@dataclass
class Usage:
    prompt: int = 0
    cached: int = 0
    answer: int = 0
    thinking: int = 0


class Reply(ABC, Generic[_Request]):
    """The answers come one after another, numbered from 0: all `n` to the first prompt, then the next."""

    def __init__(self, request: _Request, model: str, tokenizer: Tokenizer) -> None:
        self.request, self.model, self._tokenizer = request, model, tokenizer
        self.id = uuid.uuid4().hex
        self.created = int(time.time())
        self.usage = Usage()

    @abstractmethod
    def add(self, index: int, piece: Piece) -> list[Json]:
        """Take the next piece of an answer."""

    @abstractmethod
    def finish(self, index: int, answer: Generation) -> list[Json]:
        """Take an answer that has ended."""

    @abstractmethod
    def closing(self) -> list[Json | str]:
        """Give the last events of a stream."""

    @abstractmethod
    def whole(self) -> Json:
        """Give the body for a caller that wants no stream."""

    def failure(self, error: ApiError) -> Json:
        """Give the event that ends a stream which has begun."""
        return error.body

    def count(self, index: int, answer: Generation) -> None:
        if index % self.request.n == 0:  # A prompt counts once, however many answers it gets.
            self.usage.prompt += len(answer.prompt)
            self.usage.cached += answer.cached_tokens
        self.usage.answer += len(answer.ids)
        self.usage.thinking += answer.thinking_tokens

    def spell(self, token: int) -> str:
        return token_bytes(self._tokenizer, token).decode(errors="backslashreplace")

    def characters_begun(self, token: int) -> int:
        """Count the characters whose first byte is in this token."""
        return len([byte for byte in token_bytes(self._tokenizer, token) if not 0x80 <= byte < 0xC0])

    def logprob_entry(self, score: TokenLogprob) -> Json:
        """Give a token's logprobs in the shape of chat completions and of responses."""

        def entry(token: int, logprob: float | None) -> Json:
            data = token_bytes(self._tokenizer, token)
            return {"token": self.spell(token), "logprob": logprob, "bytes": list(data)}

        top = [entry(token, logprob) for token, logprob in score.top.items()]
        return entry(score.token, score.logprob) | {"top_logprobs": top}
