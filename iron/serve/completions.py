"""/v1/chat/completions and /v1/completions, whose replies are both lists of choices."""

from abc import abstractmethod
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, field_validator

from iron.limits import MAX_MESSAGES, MAX_TOP_LOGPROBS
from iron.llm.decoding import Generation
from iron.llm.logprobs import TokenLogprob
from iron.llm.reading import Piece, ToolCall
from iron.llm.tokenizer import Tokenizer
from iron.serve.replies import Reply
from iron.serve.requests import (
    Effort,
    GenerationRequest,
    Json,
    JsonObject,
    LenientObject,
    ListOf,
    TemplateVariables,
    TextParts,
    Whole,
    as_batch,
    joined,
    schema_of,
)

_Request = TypeVar("_Request", bound=GenerationRequest)
_TopLogprobs = Annotated[Whole, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class ChatMessage(LenientObject):
    unsupported = ("audio", "function_call", "images")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextParts | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # This is vLLM's and Ollama's name for the same.
    tool_calls: ListOf[Json] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        role = "system" if self.role == "developer" else self.role  # Templates know only the older name.
        message = {
            "role": role,
            "content": None if self.content is None else joined(self.content),
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": self.tool_calls,
            "tool_call_id": self.tool_call_id,
        }
        return {key: value for key, value in message.items() if value is not None}


class NamedSchema(LenientObject):
    definition: Json = Field(alias="schema")


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = Field(default=None, validate_default=True)
    definition: Json | None = Field(default=None, alias="schema")  # It is llama-server's.

    @field_validator("json_schema")
    @classmethod
    def _has_schema(cls, given: NamedSchema | None, info: Any) -> NamedSchema | None:
        if given is None and info.data.get("type") == "json_schema":
            raise ValueError("the type json_schema needs it")
        return given

    def wanted(self) -> Json | None:
        return schema_of(self.type, self.json_schema.definition if self.json_schema else self.definition)


class ChatRequest(GenerationRequest):
    source = "messages"

    messages: ListOf[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: Whole | None = Field(None, ge=1)
    max_completion_tokens: Whole | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: ListOf[Json] = Field(default=[])
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateVariables = TemplateVariables()

    def prompts(self) -> list[Any]:
        return [[message.for_template() for message in self.messages]]

    def settings(self) -> Json:
        return super().settings() | {
            "max_tokens": min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None),
            "logprobs": self.top_logprobs if self.logprobs or self.top_logprobs else None,
            "schema": self.response_format.wanted(),
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning_effort,
            "variables": self.chat_template_kwargs.model_dump(exclude_none=True),
        }


class CompletionRequest(GenerationRequest):
    source = "prompt"
    neutral = GenerationRequest.neutral | {"max_tokens": [], "tool_choice": ["none", "auto"]}

    prompt: list[str | list[int]]
    max_tokens: Whole | None = Field(None, ge=-1)
    max_completion_tokens: Whole | None = Field(None, ge=1)
    logprobs: _TopLogprobs | None = None
    echo: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")

    @field_validator("prompt", mode="plain")
    @classmethod
    def _as_batch(cls, prompt: Any) -> Any:
        return as_batch(prompt)

    @field_validator("logprobs", mode="before")
    @classmethod
    def _as_count(cls, logprobs: Any) -> Any:
        """Clients that share their code with chats send a flag here."""
        return {True: 0, False: None}[logprobs] if isinstance(logprobs, bool) else logprobs

    def prompts(self) -> list[Any]:
        return self.prompt

    def settings(self) -> Json:
        given = [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit is not None]
        limits = [limit for limit in given if limit >= 0] if given else [16]  # That default is OpenAI's.
        return super().settings() | {
            "max_tokens": min(limits, default=None),
            "logprobs": self.logprobs,
            "echo": self.echo,
            "schema": self.response_format.wanted(),
        }


class _ChoicesReply(Reply[_Request]):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, request: _Request, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(request, model, tokenizer)
        self._wants_logprobs = request.settings()["logprobs"] is not None
        self._choices: list[Json] = []
        self._scores: list[TokenLogprob] = []  # These are of the answer that is under way.

    @abstractmethod
    def _logprobs(self, first: int) -> Json:
        """Give the logprobs of the current answer, from its token `first` on."""

    def closing(self) -> list[Json | str]:
        if not self.request.stream_options.include_usage:
            return ["[DONE]"]
        return [self._body(self.chunk_object, []) | {"usage": self._usage()}, "[DONE]"]

    def whole(self) -> Json:
        return self._body(self.whole_object, self._choices) | {"usage": self._usage()}

    def _chunk(self, index: int, said: Json, piece: Piece | None = None, reason: str | None = None) -> Json:
        logprobs = None
        if piece and piece.kind == "text" and self._wants_logprobs:
            first = len(self._scores)
            self._scores += piece.logprobs
            logprobs = self._logprobs(first) if self.request.stream else None
        choice = {"index": index, **said, "logprobs": logprobs, "finish_reason": reason}
        chunk = self._body(self.chunk_object, [choice])
        return chunk | {"usage": None} if self.request.stream_options.include_usage else chunk

    def _keep(self, index: int, said: Json, answer: Generation) -> None:
        logprobs = self._logprobs(0) if self._wants_logprobs and not self.request.stream else None
        self._choices.append(
            {"index": index, **said, "logprobs": logprobs, "finish_reason": answer.finish_reason}
        )
        self._scores = []

    def _body(self, kind: str, choices: list[Json]) -> Json:
        head = {"id": self.id_prefix + self.id, "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": choices}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.usage.prompt,
            "completion_tokens": self.usage.answer,
            "total_tokens": self.usage.prompt + self.usage.answer,
            "prompt_tokens_details": {"cached_tokens": self.usage.cached},
            "completion_tokens_details": {"reasoning_tokens": self.usage.thinking},
        }


class ChatReply(_ChoicesReply[ChatRequest]):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _opened = -1  # The role has been sent for the answers up to this one.
    _call = -1  # The current answer's latest call has this index.

    def add(self, index: int, piece: Piece) -> list[Json]:
        opening = self._opening(index)
        delta: Json
        if piece.kind == "call":
            self._call += 1
            delta = {"tool_calls": [{"index": self._call, **ToolCall(piece.call_id, piece.text).as_dict()}]}
        elif piece.kind == "arguments":
            delta = {"tool_calls": [{"index": self._call, "function": {"arguments": piece.text}}]}
        elif piece.kind == "thinking":
            delta = {"reasoning_content": piece.text}
        else:
            delta = {"content": piece.text}
        return [*opening, self._chunk(index, {"delta": delta}, piece)]

    def finish(self, index: int, answer: Generation) -> list[Json]:
        message = answer.as_message() | {"refusal": None}
        if answer.calls and not answer.text:
            message["content"] = None
        self._keep(index, {"message": message}, answer)
        return [*self._opening(index), self._chunk(index, {"delta": {}}, reason=answer.finish_reason)]

    def _opening(self, index: int) -> list[Json]:
        if index == self._opened:
            return []
        self._opened, self._call = index, -1
        return [self._chunk(index, {"delta": {"role": "assistant", "content": ""}})]

    def _logprobs(self, first: int) -> Json:
        return {"content": [self.logprob_entry(score) for score in self._scores[first:]], "refusal": None}


class CompletionReply(_ChoicesReply[CompletionRequest]):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    _offset = 0  # The next token begins at this character of the current answer.

    def add(self, index: int, piece: Piece) -> list[Json]:
        return [self._chunk(index, {"text": piece.text}, piece)]

    def finish(self, index: int, answer: Generation) -> list[Json]:
        self._keep(index, {"text": answer.text}, answer)
        self._offset = 0
        return [self._chunk(index, {"text": ""}, reason=answer.finish_reason)]

    def _logprobs(self, first: int) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for score in self._scores[first:]:
            top = None
            if score.logprob is not None:  # The chosen token is always among them.
                likeliest = score.top | {score.token: score.logprob}
                top = {self.spell(token): logprob for token, logprob in likeliest.items()}
            columns["tokens"].append(self.spell(score.token))
            columns["token_logprobs"].append(score.logprob)
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(self._offset)
            self._offset += self.characters_begun(score.token)
        return columns
