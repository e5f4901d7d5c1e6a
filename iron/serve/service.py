"""What the server does with a request, apart from HTTP: `Generator.generate`, on the caller's cache."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from iron.errors import ContextError, IronTypeError, IronValueError, SchemaError
from iron.limits import MAX_CHOICES
from iron.llm.decoding import Generation
from iron.llm.generation import Generator
from iron.llm.protocols import LanguageModel
from iron.serve.caches import CachePool
from iron.serve.completions import ChatReply, ChatRequest, CompletionReply, CompletionRequest
from iron.serve.errors import ApiError
from iron.serve.replies import Reply
from iron.serve.requests import ApiRequest, GenerationRequest, Json
from iron.serve.responses import ResponseReply, ResponseRequest
from iron.serve.scheduler import Abandoned

_REPLIES: dict[type[ApiRequest], type[Reply]] = {
    ChatRequest: ChatReply,
    CompletionRequest: CompletionReply,
    ResponseRequest: ResponseReply,
}


@dataclass
class PreparedRequest:
    """A request that has passed every check, and waits for the model."""

    # On the model's thread, this yields the events of a stream, or else the one body.
    run: Callable[[threading.Event], Iterator[Json | str]]
    stream: bool = False
    failure: Callable[[ApiError], Json] = lambda error: error.body  # This makes the event of a late error.


class Service(Protocol):
    context: int
    weights: str
    paths: dict[str, type[ApiRequest]]

    def prepare(self, request: Any, name: str) -> PreparedRequest:
        """Check a request for the model of this name. Several threads may do so at once."""


class TextService:
    def __init__(self, text: Generator, model: LanguageModel, cache_bytes: int, draft: Any) -> None:
        self.context, self.weights = model.context, model.weights
        self.paths: dict[str, type[ApiRequest]] = {
            "/v1/chat/completions": ChatRequest,
            "/v1/completions": CompletionRequest,
            "/v1/responses": ResponseRequest,
        }
        self._text, self._draft = text, draft
        self._caches = CachePool(model.new_state, cache_bytes, text.ends | text.tokenizer.special.keys())
        self._no_state = model.new_state()  # An answer holds this while it waits, and after it has ended.

    def prepare(self, request: GenerationRequest, name: str) -> PreparedRequest:
        prompts = request.prompts()
        if len(prompts) * request.n > MAX_CHOICES:
            field = "n" if request.n > 1 else request.source
            raise ApiError(400, f"{field} asks for over {MAX_CHOICES} answers in all", field, "invalid_value")
        firsts = [self._generate(request, prompt, 0) for prompt in prompts]
        reply = _REPLIES[type(request)](request, name, self._text.tokenizer)

        def events(abandoned: threading.Event) -> Iterator[Json]:
            for index in range(len(prompts) * request.n):
                place, choice = divmod(index, request.n)
                answer = self._generate(request, prompts[place], choice) if choice else firsts[place]
                with self._on_cache(request, prompts[place], answer, abandoned):
                    for piece in answer.pieces():
                        yield from reply.add(index, piece)
                reply.count(index, answer)
                yield from reply.finish(index, answer)

        def run(abandoned: threading.Event) -> Iterator[Json | str]:
            if request.stream:
                yield from events(abandoned)
                yield from reply.closing()
            else:
                for _ in events(abandoned):
                    pass
                yield reply.whole()

        return PreparedRequest(run, request.stream, reply.failure)

    def _generate(self, request: GenerationRequest, prompt: Any, choice: int) -> Generation:
        settings = request.settings()
        if request.seed is not None:
            settings["seed"] = (request.seed + choice) % 2**64
        if request.top_k == -1 and not (request.temperature or self._text.sampling.temperature):
            settings["top_k"] = None  # To name no cut must not make a greedy model sample.
        with as_refusal(request, self.context):
            return self._text.generate(self._no_state, prompt, fit=True, draft=self._draft, **settings)

    @contextmanager
    def _on_cache(
        self, request: GenerationRequest, prompt: Any, answer: Generation, abandoned: threading.Event
    ) -> Iterator[None]:
        def check(*_: int) -> None:
            if abandoned.is_set():
                raise Abandoned

        is_chat = not isinstance(request, CompletionRequest)
        has_history = is_chat and any(message["role"] == "assistant" for message in prompt)
        with self._caches.lend(request.caller, answer.prompt, is_chat, has_history) as state:
            answer.state, answer.before_pass, state.progress = state, check, check
            try:
                yield
            except SchemaError as error:
                raise _schema_refusal(request, error) from None
            finally:
                answer.state, state.progress = self._no_state, None


@contextmanager
def as_refusal(request: ApiRequest, context: int) -> Iterator[None]:
    """Blame the caller for what the library finds wrong with its request."""
    try:
        yield
    except ContextError as error:
        # Clients such as LiteLLM know a full context by OpenAI's words for it.
        message = f"This model's maximum context length is {context} tokens. However, {error}"
        raise ApiError(400, message, request.source, "context_length_exceeded") from None
    except SchemaError as error:
        raise _schema_refusal(request, error) from None
    except (IronValueError, IronTypeError) as error:
        # The library's messages begin with the name of the argument, which is mostly the field's too.
        named = (field for field in type(request).model_fields if re.match(rf"{field}\b", str(error)))
        raise ApiError(400, str(error), next(named, request.source), "invalid_value") from None
    except RecursionError:
        raise ApiError(400, "the request is nested too deeply", code="invalid_value") from None


def _schema_refusal(request: ApiRequest, error: SchemaError) -> ApiError:
    field = request.schema_field if error.owner == "schema" else error.owner
    return ApiError(400, f"{field}: {error}", field, "invalid_json_schema")
