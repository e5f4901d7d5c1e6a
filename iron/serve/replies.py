"""An answer in OpenAI's shapes: whole, or as the chunks of a stream."""

import time
import uuid
from typing import Any

from iron.llm.decoding import Generation
from iron.serve.requests import Ask, ChatAsk

Json = dict[str, Any]


class Reply:
    def __init__(self, ask: Ask, model: str, answer: Generation) -> None:
        self._chat, self._answer = isinstance(ask, ChatAsk), answer
        self._counts = ask.stream_options.include_usage
        kind = "chat.completion.chunk" if ask.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if self._chat else "cmpl-") + uuid.uuid4().hex,
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        } | ({"usage": None} if self._counts else {})

    def whole(self, text: str) -> Json:
        message = {"role": "assistant", "content": text, "refusal": None}
        said = {"message": message} if self._chat else {"text": text}
        return self._choice(said, self._answer.finish_reason) | {"usage": self._usage()}

    def opening(self) -> list[Json]:
        return [self._choice({"delta": {"role": "assistant", "content": ""}})] if self._chat else []

    def chunk(self, text: str) -> Json:
        return self._choice({"delta": {"content": text}} if self._chat else {"text": text})

    def closing(self) -> list[Json]:
        last = self._choice({"delta": {}} if self._chat else {"text": ""}, self._answer.finish_reason)
        return [last, self._head | {"choices": [], "usage": self._usage()}] if self._counts else [last]

    def _choice(self, said: Json, finish_reason: str | None = None) -> Json:
        return self._head | {
            "choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}]
        }

    def _usage(self) -> Json:
        prompt, new = len(self._answer.prompt), len(self._answer.ids)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": self._answer.cached_tokens},
        }
