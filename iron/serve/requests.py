"""What all requests share. A field is honoured, or asks for nothing, or is refused by name."""

import difflib
import functools
import json
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from iron.checkpoints.files import brief
from iron.limits import MAX_STOP_LENGTH, MAX_STOPS
from iron.serve.errors import ApiError

Json = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Item = TypeVar("_Item")
_MOST_KEYS = 256

# A list stops at its first bad item. Otherwise a small body could make a million errors.
ListOf = Annotated[list[_Item], Field(fail_fast=True)]
# Some languages write every number with a point.
Whole = Annotated[int, BeforeValidator(lambda x: int(x) if isinstance(x, float) and x.is_integer() else x)]


class JsonObject(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    # These keys have no bearing on the answer. With None, that goes for all but those in `unsupported`.
    ignored: ClassVar[tuple[str, ...] | None] = ()
    unsupported: ClassVar[tuple[str, ...]] = ()
    # Besides null, zero, false and what is empty, these values ask for nothing.
    neutral: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MOST_KEYS:
            raise ValueError(f"it has over {_MOST_KEYS} keys")
        known = _known_keys(cls)
        kept: Json = {}
        for key, value in given.items():
            if value is None or value in cls.neutral.get(key, ()):
                continue
            if key not in known and cls._is_refused(key, value):
                return {**kept, key: value}  # One is enough to report.
            if key in known and (known[key] or value not in ("", [], {})):
                kept[key] = value
        return kept

    @classmethod
    def _is_refused(cls, key: str, value: Any) -> bool:
        if cls.ignored is None:
            return key in cls.unsupported and bool(value)
        if key in cls.ignored:
            return False
        # A zero asks for nothing, unless its key is a field that was mistyped, as in `temprature: 0`.
        is_zero = type(value) in (int, float)
        return bool(value) or (
            is_zero and bool(difflib.get_close_matches(key[:64], _known_keys(cls), 1, 0.85))
        )


@functools.cache
def _known_keys(kind: type[JsonObject]) -> dict[str, bool]:
    """Give the key of each field, and whether an empty value of it means something."""
    return {
        field.alias or name: field.is_required() or name == "content"
        for name, field in kind.model_fields.items()
    }


class LenientObject(JsonObject):
    """A part of a request in which clients keep notes of their own, such as a message."""

    ignored = None


class TextPart(LenientObject):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("it must be text, or a list of text parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


TextParts = Annotated[ListOf[TextPart], BeforeValidator(_as_parts)]


def joined(parts: list[TextPart]) -> str:
    return "".join(part.text for part in parts)


def as_batch(given: Any) -> list[str | list[int]]:
    """Take one text or list of tokens, or a list of them."""

    def is_one(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and all(type(x) is int for x in value))

    if is_one(given):
        return [given]
    if isinstance(given, list) and all(map(is_one, given)):
        return given
    raise ValueError("it must be text or a list of tokens, or a list of those")


class ApiRequest(JsonObject):
    source: ClassVar[str]  # This field holds the prompt.
    schema_field: ClassVar[str] = "response_format"

    model: str = ""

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
            # An unsupported key says more than the required one that it came instead of.
            raise _refusal(min(error.errors(), key=lambda each: each["type"] == "missing")) from None


class StreamOptions(JsonObject):
    ignored = ("include_obfuscation", "continuous_usage_stats")

    include_usage: bool = False


class TemplateVariables(JsonObject):
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None


class GenerationRequest(ApiRequest):
    """What every endpoint that generates takes. A few of the fields are llama-server's and vLLM's."""

    ignored: ClassVar[tuple[str, ...] | None] = (
        *("metadata", "service_tier", "store", "verbosity", "prediction", "cache_control", "cache_prompt"),
        *("prompt_cache_options", "prompt_cache_retention", "keep_alive", "id_slot", "timings_per_token"),
    )
    neutral = {
        **{key: [-1] for key in ("seed", "max_tokens", "max_completion_tokens", "max_output_tokens")},
        **{key: [1] for key in ("best_of", "typical_p", "tfs_z", "length_penalty")},
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "truncation": ["disabled"],
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Whole = Field(1, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: Whole | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: Whole | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    repeat_penalty: float | None = Field(None, ge=0.001, le=1000)
    repeat_last_n: Whole | None = Field(None, ge=-1, lt=2**31)
    logit_bias: dict[int, float] | None = None
    stop: ListOf[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]] = Field([], max_length=MAX_STOPS)
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="plain")
    @classmethod
    def _with_tokens_as_keys(cls, biases: Any) -> Any:
        if not isinstance(biases, dict) or not all(key.isascii() and key.isdigit() for key in biases):
            raise ValueError("it must be an object whose keys are tokens")
        if not all(type(bias) in (int, float) and -100 <= bias <= 100 for bias in biases.values()):
            raise ValueError("its values must be from -100 to 100")
        return {int(key): bias for key, bias in biases.items()}

    @property
    def caller(self) -> tuple[str, ...]:
        """Requests share a cache only if this is the same."""
        return self.user, self.safety_identifier, self.prompt_cache_key

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def settings(self) -> Json:
        """Give the keywords of `Generator.generate`."""
        return {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "seed": self.seed,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "logit_bias": self.logit_bias,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "repetition_penalty": self.repetition_penalty or self.repeat_penalty,
            "penalty_last_n": self.repeat_last_n,
            "stop": self.stop,
        }


def schema_of(kind: str, schema: Json | None) -> Json | None:
    """Turn a format of either API into the schema that the answer must fit, if any."""
    if kind == "text":
        return None
    return {"type": "object"} if schema is None else schema


def _refusal(problem: Any) -> ApiError:
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in problem["loc"])[1:]
    if problem["type"] == "missing":
        return ApiError(400, f"{name} is required", name, "missing_required_parameter")
    value = brief(problem["input"])
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"{name} is not supported, but is {value}", name, "unsupported_parameter")
    why = "it must be an object" if problem["type"] == "model_type" else problem["msg"]
    why = why.removeprefix("Value error, ").replace("Input should", "it must")
    return ApiError(400, f"{name or 'the body'} cannot be {value}: {why}", name or None, "invalid_value")
