"""What a caller may ask for. A field is honoured, or changes nothing, or is refused by name."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from iron.checkpoints.files import brief
from iron.limits import MAX_STOP_LENGTH, MAX_STOPS
from iron.serve.errors import ApiError


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    # What we do not implement, with the values that ask for nothing. Clients send those unasked.
    idle: ClassVar[dict[str, list[Any]]] = {}
    # What has no bearing on the answer.
    ignored: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _without_idle(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if value is not None and name not in cls.ignored and value not in cls.idle.get(name, ())
        }


class _TextPart(_Fields):
    type: Literal["text"]
    text: str


class _Message(_Fields):
    idle = {"tool_calls": [[]], "annotations": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: list[_TextPart]
    name: Annotated[str, Field(pattern=r"^[\w .-]{1,64}$")] | None = None  # too plain for a special token

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("it must be text, or a list of text parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _StreamOptions(_Fields):
    idle = {"include_obfuscation": [False]}

    include_usage: bool = False


class _TemplateVariables(_Fields):
    enable_thinking: bool | None = None


class Ask(_Fields):
    """What both endpoints take."""

    idle = {
        **{name: [0] for name in ("frequency_penalty", "presence_penalty", "top_logprobs")},
        **{name: [1] for name in ("n", "best_of")},
        **{name: [[]] for name in ("tools", "functions")},
        **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
        **{name: [False] for name in ("echo", "store")},
        "logit_bias": [{}],
        "suffix": [""],
        "modalities": [["text"]],
        "response_format": [{"type": "text"}],
    }
    ignored = (
        *("user", "safety_identifier", "metadata", "service_tier", "parallel_tool_calls"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    source: ClassVar[str]  # the field that holds the prompt
    default_limit: ClassVar[int | None] = None

    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] = Field([], max_length=MAX_STOPS)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            given = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise ApiError(400, f"the body must be a JSON object, but is {brief(given)}")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            # A call of a tool has no content, but it is the call that is refused.
            raise _refusal(min(error.errors(), key=lambda each: each["type"] == "missing")) from None

    def arguments(self) -> dict[str, Any]:
        """For `Generator.generate`."""
        limits = filter(None, (self.max_tokens, self.max_completion_tokens))
        names = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "stop"}
        return self.model_dump(include=names) | {"max_tokens": min(limits, default=self.default_limit)}


class ChatAsk(Ask):
    idle = Ask.idle | {"logprobs": [False]}
    source = "messages"

    messages: list[_Message] = Field(min_length=1)
    chat_template_kwargs: _TemplateVariables = _TemplateVariables()

    def arguments(self) -> dict[str, Any]:
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        for message in messages:
            if message["role"] == "developer":  # OpenAI's newer name, which templates do not know
                message["role"] = "system"
        variables = self.chat_template_kwargs.model_dump(exclude_none=True)
        return super().arguments() | {"prompt": messages, "variables": variables}


class TextAsk(Ask):
    source = "prompt"
    default_limit = 16  # OpenAI's

    prompt: str | list[int]

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(x) is int for x in prompt)):
            return prompt
        raise ValueError("it must be one text or one list of tokens, and not a batch")

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"prompt": self.prompt}


def _refusal(problem: Any) -> ApiError:
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in problem["loc"])[1:]
    value = brief(problem["input"])
    if problem["type"] == "missing":
        return ApiError(400, f"{name} is required", name, "missing_required_parameter")
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"{name} is not supported, but is {value}", name, "unsupported_parameter")
    why = "it must be an object" if problem["type"] == "model_type" else problem["msg"]
    why = why.removeprefix("Value error, ").replace("Input should", "it must")
    return ApiError(400, f"{name} cannot be {value}: {why}", name or None, "invalid_value")
