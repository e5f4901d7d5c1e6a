"""/v1/responses. Nothing is stored, so a caller sends the whole conversation each time."""

import copy
from typing import Any, Literal

from pydantic import Field, field_validator

from iron.limits import MAX_MESSAGES, MAX_TOP_LOGPROBS
from iron.llm.decoding import Generation
from iron.llm.reading import Piece
from iron.llm.tokenizer import Tokenizer
from iron.serve.errors import ApiError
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
    joined,
    schema_of,
)

_ECHOED = (
    "instructions",
    "max_output_tokens",
    "temperature",
    "top_p",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
)


class InputItem(LenientObject):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: TextParts = Field(default=[])
    summary: TextParts = Field(default=[])
    output: TextParts = Field(default=[])
    call_id: str = ""
    name: str = ""
    arguments: str = ""


class TextFormat(LenientObject):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "answer"
    definition: Json | None = Field(default=None, alias="schema")


class TextOptions(JsonObject):
    ignored = ("verbosity",)

    format: TextFormat = TextFormat(type="text")


class ReasoningOptions(LenientObject):
    effort: Effort | None = None


class ResponseRequest(GenerationRequest):
    source = "input"
    schema_field = "text.format"
    ignored = (*(GenerationRequest.ignored or ()), "max_tool_calls")  # That counts only OpenAI's own tools.

    input: ListOf[InputItem] = Field(max_length=MAX_MESSAGES)
    instructions: str | None = None
    previous_response_id: None = None
    conversation: None = None
    n: Literal[1] = 1
    max_output_tokens: Whole | None = Field(None, ge=1)
    include: ListOf[str] = Field(default=[])
    top_logprobs: Whole = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    text: TextOptions = TextOptions()
    tools: ListOf[Json] = Field(default=[])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: TemplateVariables = TemplateVariables()

    @field_validator("input", mode="before")
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"content": given}] if isinstance(given, str) else given

    @field_validator("previous_response_id", "conversation", mode="before")
    @classmethod
    def _refuse_stored_state(cls, _: Any) -> None:
        raise ValueError("this server stores no responses, so send the whole conversation as input")

    def prompts(self) -> list[Any]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            _add_item(messages, item)
        if not messages:
            raise ApiError(400, "input must have at least one item", "input", "invalid_value")
        return [messages]

    def settings(self) -> Json:
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return super().settings() | {
            "max_tokens": self.max_output_tokens,
            "logprobs": self.top_logprobs if wants_logprobs else None,
            "schema": schema_of(self.text.format.type, self.text.format.definition),
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "variables": self.chat_template_kwargs.model_dump(exclude_none=True),
        }


def _add_item(messages: list[Json], item: InputItem) -> None:
    """Add an item to a chat. The thought, text and calls of one answer are items apart, but one message."""
    last: Json = messages[-1] if messages else {"role": None}
    if item.type == "function_call_output":
        messages.append({"role": "tool", "content": joined(item.output), "tool_call_id": item.call_id})
    elif item.type == "message" and item.role == "user":
        messages.append({"role": "user", "content": joined(item.content)})
    elif item.type == "message" and item.role != "assistant":
        if last["role"] == "system":  # Some templates take only one.
            last["content"] += "\n\n" + joined(item.content)
        else:
            messages.append({"role": "system", "content": joined(item.content)})
    else:
        if last["role"] != "assistant":
            messages.append(last := {"role": "assistant", "content": ""})
        if item.type == "reasoning":
            last["reasoning_content"] = joined(item.content or item.summary)
        elif item.type == "function_call":
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            last.setdefault("tool_calls", []).append(call)
        else:
            last["content"] += joined(item.content)


class ResponseReply(Reply[ResponseRequest]):
    """Each thought, text and call is an item of the output, which a stream opens, fills and closes."""

    def __init__(self, request: ResponseRequest, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(request, model, tokenizer)
        self._status = "in_progress"
        self._output: list[Json] = []
        self._open: Json | None = None
        self._events: list[Json] = []
        self._sequence = 0
        self._event("created", response=self.whole())
        self._event("in_progress", response=self.whole())

    def add(self, index: int, piece: Piece) -> list[Json]:
        if piece.kind == "call":
            self._open_item("function_call", "fc", call_id=piece.call_id, name=piece.text, arguments="")
        elif piece.kind == "arguments":
            self._output[-1]["arguments"] += piece.text
            self._item_event("function_call_arguments.delta", delta=piece.text)
        elif piece.kind == "thinking":
            self._part("reasoning")["text"] += piece.text
            self._item_event("reasoning_text.delta", content_index=0, delta=piece.text)
        else:
            part, logprobs = self._part("message"), [self.logprob_entry(score) for score in piece.logprobs]
            part["text"] += piece.text
            part["logprobs"] += logprobs
            self._item_event("output_text.delta", content_index=0, delta=piece.text, logprobs=logprobs)
        return self._new_events()

    def finish(self, index: int, answer: Generation) -> list[Json]:
        self._status = "incomplete" if answer.finish_reason == "length" else "completed"
        if not answer.text and not answer.calls and self._status == "completed":
            self._part("message")
        self._close_item(self._status)
        return self._new_events()

    def closing(self) -> list[Json | str]:
        self._event(self._status, response=self.whole())
        return [*self._new_events()]

    def failure(self, error: ApiError) -> Json:
        # The official client raises an error for an event with this body, and others read the flat fields.
        return {**error.body["error"], **error.body, "type": "error", "sequence_number": self._sequence}

    def whole(self) -> Json:
        request, wanted = self.request, self.request.text.format
        text_format: Json = {"type": wanted.type}
        if wanted.type == "json_schema":
            text_format |= {"name": wanted.name, "schema": wanted.definition or {}}
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": list(self._output),
            "usage": None if self._status == "in_progress" else self._usage(),
            "store": False,
            "metadata": {},
            "text": {"format": text_format},
            "reasoning": {"effort": request.reasoning.effort, "summary": None},
        } | {name: getattr(request, name) for name in _ECHOED}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.answer,
            "output_tokens_details": {"reasoning_tokens": usage.thinking},
            "total_tokens": usage.prompt + usage.answer,
        }

    def _part(self, kind: Literal["message", "reasoning"]) -> Json:
        """Give the text part of the open item, after opening an item of this kind if need be."""
        if self._open is None or self._open["type"] != kind:
            if kind == "message":
                self._open_item(kind, "msg", role="assistant", content=[])
                part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
            else:
                self._open_item(kind, "rs", summary=[], content=[])
                part = {"type": "reasoning_text", "text": ""}
            self._output[-1]["content"].append(part)
            self._item_event("content_part.added", content_index=0, part=copy.deepcopy(part))
        return self._output[-1]["content"][0]

    def _open_item(self, kind: str, prefix: str, **fields: Any) -> None:
        self._close_item("completed")
        index = len(self._output)
        self._open = {"id": f"{prefix}_{self.id}{index}", "type": kind, "status": "in_progress", **fields}
        self._output.append(self._open)
        self._event("output_item.added", output_index=index, item=copy.deepcopy(self._open))

    def _close_item(self, status: str) -> None:
        if (item := self._open) is None:
            return
        if item["type"] == "function_call":
            self._item_event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        else:
            (part,) = item["content"]
            said = {key: part[key] for key in ("text", "logprobs") if key in part}
            self._item_event(f"{part['type']}.done", content_index=0, **said)
            self._item_event("content_part.done", content_index=0, part=part)
        item["status"] = status
        self._event("output_item.done", output_index=len(self._output) - 1, item=item)
        self._open = None

    def _item_event(self, kind: str, **fields: Any) -> None:
        self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> None:
        self._events.append({"type": f"response.{kind}", "sequence_number": self._sequence, **fields})
        self._sequence += 1

    def _new_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events
