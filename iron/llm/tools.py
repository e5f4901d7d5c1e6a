"""The tools that a model may call, and how they and their results enter a prompt."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from iron.checkpoints.files import brief
from iron.errors import IronTypeError, IronValueError, SchemaError
from iron.limits import MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH, MAX_TOOLS, check_limit
from iron.llm.dialects import RESULT_MARKERS, CallFormat, Dialect
from iron.llm.template import Messages, plain_messages
from iron.llm.tokenizer import as_plain_text

Schema = dict[str, Any]
Message = dict[str, Any]

_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)  # No format has to quote these characters.
_ANNOTATIONS = {"title", "description", "default", "examples"}  # These keywords allow any value.
_RULE = "If a tool can help, answer only with a call of it. Otherwise answer in words."


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: Schema
    strict: bool  # Its arguments must fit `parameters`.

    def parameter(self, name: str) -> Schema:
        properties = self.parameters.get("properties")
        schema = properties.get(name) if isinstance(properties, dict) else None
        return schema if isinstance(schema, dict) else {}

    def declaration(self) -> dict[str, Any]:
        """Give it in the shape that chat templates read."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Toolset:
    """The tools of one answer. The prompt describes those `offered`, and those `allowed` may be called."""

    offered: tuple[Tool, ...] = ()
    allowed: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = True

    def find(self, name: str) -> Tool | None:
        return next((tool for tool in self.allowed if tool.name == name), None)


def is_free_text(schema: Schema) -> bool:
    """Say whether a schema allows every string, and nothing else."""
    return schema.get("type") == "string" and schema.keys() <= {"type", *_ANNOTATIONS}


def check_schema(schema: Schema, owner: str) -> None:
    """Refuse a schema that is too large to constrain an answer, before any work is spent on it."""
    try:
        size = len(json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise SchemaError(owner, f"it is not JSON: {error}") from None
    if size > MAX_SCHEMA_BYTES:
        raise SchemaError(owner, f"it has {size:,} bytes, but the most we take is {MAX_SCHEMA_BYTES:,}")
    # No chain of references is deeper than one that goes through every definition, each from its deepest use.
    deepest = dict(sorted(references(schema)))
    if sum(deepest.values()) > MAX_SCHEMA_DEPTH:
        raise SchemaError(owner, f"the depths of its references add up to over {MAX_SCHEMA_DEPTH}")


def references(schema: Schema) -> Iterator[tuple[str, int]]:
    """Find each `$ref`, and how many objects lie round it."""
    unseen: list[tuple[Any, int]] = [(schema, 1)]
    while unseen:
        part, depth = unseen.pop()
        if isinstance(part, list | tuple):
            unseen += [(item, depth) for item in part]
        elif isinstance(part, dict):
            unseen += [(value, depth + 1) for value in part.values()]
            if isinstance(part.get("$ref"), str):
                yield part["$ref"], depth


def read_toolset(tools: Sequence[Any] | None, choice: Any, parallel: bool) -> Toolset:
    """Check `tools` and `tool_choice`, which have the shapes of either of OpenAI's APIs."""
    if not isinstance(tools, list | tuple | None):
        raise IronTypeError(f"tools must be a list, but is {brief(tools)}")
    check_limit("the number of tools", len(tools or ()), MAX_TOOLS)
    offered = tuple(_read_tool(tool, f"tools[{index}]") for index, tool in enumerate(tools or ()))
    by_name = {tool.name: tool for tool in offered}
    if len(by_name) < len(offered):
        raise IronValueError("tools must have different names, but two are the same")

    def named(reference: Any) -> Tool:
        name = _function(reference, "tool_choice").get("name")
        if not isinstance(name, str) or name not in by_name:
            raise IronValueError(f"tool_choice names {brief(name)}, which is not among the tools")
        return by_name[name]

    allowed = offered
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        subset = choice.get("allowed_tools", choice)
        if not isinstance(subset, Mapping) or not isinstance(subset.get("tools"), list):
            raise IronTypeError(f"tool_choice must list the allowed tools, but is {brief(choice)}")
        names = {named(each).name for each in subset["tools"]}
        allowed, choice = tuple(tool for tool in offered if tool.name in names), subset.get("mode")
    elif isinstance(choice, Mapping):
        return Toolset(offered, (named(choice),), required=True, parallel=False)
    if choice not in (None, "auto", "none", "required"):
        raise IronValueError(
            f'tool_choice must be "auto", "none", "required" or a tool, but is {brief(choice)}'
        )
    if choice == "required" and not allowed:
        raise IronValueError('tool_choice is "required", but there are no tools')
    return Toolset() if choice == "none" else Toolset(offered, allowed, choice == "required", parallel)


def _function(value: Any, where: str) -> Mapping[str, Any]:
    """Unwrap a tool or a call. Chat completions nest its fields under "function", and responses do not."""
    if isinstance(value, Mapping) and value.get("type", "function") != "function":
        raise IronValueError(f"{where} has the type {brief(value['type'])}, but only functions are supported")
    function = value.get("function", value) if isinstance(value, Mapping) else None
    if not isinstance(function, Mapping):
        raise IronTypeError(f"{where} must be an object with a name, but is {brief(value)}")
    return function


def _read_tool(value: Any, where: str) -> Tool:
    function = _function(value, where)
    name, description = function.get("name"), function.get("description") or ""
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise IronValueError(f"{where} must be named with letters, digits, _, - and ., but is {brief(name)}")
    if not isinstance(description, str):
        raise IronTypeError(f"{where} must have text as its description, but has {brief(description)}")
    if not isinstance(parameters, Mapping):
        raise IronTypeError(f"{where} must have a JSON schema as its parameters, but has {brief(parameters)}")
    tool = Tool(name, description, dict(parameters), bool(function.get("strict")))
    if tool.strict:
        check_schema(tool.parameters, "tools")
    return tool


def template_messages(messages: Messages, toolset: Toolset, dialect: Dialect) -> list[Message]:
    """Rewrite messages in OpenAI's shape as this model's template takes them."""
    names: dict[str, str] = {}  # A result may give only the id of its call.
    result = plain_messages([_with_content(message) for message in messages])
    for index, message in enumerate(result):
        if calls := message.pop("tool_calls", None):
            if not isinstance(calls, list | tuple):
                raise IronTypeError(f"messages[{index}].tool_calls must be a list, but is {brief(calls)}")
            calls = [_template_call(call, f"messages[{index}]", dialect.calls) for call in calls]
            names |= {call["id"]: call["function"]["name"] for call in calls}
            if dialect.writes_calls:
                message["tool_calls"] = calls
            else:
                message["content"] += _written_calls(calls, dialect.calls)
        if message["role"] == "tool":
            message["content"] = as_plain_text(message["content"], RESULT_MARKERS)
            message["tool_call_id"] = _call_id(message.get("tool_call_id"), dialect.calls)
            message.setdefault("name", names.get(message["tool_call_id"], ""))
        # gpt-oss's template has another name for a thought, and refuses one beside both text and a call.
        if message.get("reasoning_content") and not (calls and message["content"]):
            message.setdefault("thinking", message["reasoning_content"])
    return result if dialect.knows_tools else _by_convention(result, toolset, dialect.calls)


def _with_content(message: Any) -> Any:
    """An answer that only thought, or only called, has a content of null."""
    if isinstance(message, Mapping) and message.get("role") == "assistant" and message.get("content") is None:
        return {**message, "content": ""}
    return message


def _template_call(call: Any, where: str, form: CallFormat) -> dict[str, Any]:
    function = _function(call, f"a call in {where}")
    name, arguments = function.get("name"), function.get("arguments") or {}
    if not isinstance(name, str):
        raise IronTypeError(f"a call in {where} must have a name, but is {brief(call)}")
    try:
        values = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, Mapping):
        values = {"invalid_json": arguments}  # An agent sends a model's bad call back, with its complaint.
    function = {"name": name, "arguments": values}
    return {"id": _call_id(call.get("id"), form), "type": "function", "function": function}


def _call_id(given: Any, form: CallFormat) -> str:
    text = str(given or "")
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:9] if form.short_ids else text


def _written_calls(calls: list[dict[str, Any]], form: CallFormat) -> str:
    texts = []
    for call in calls:
        name, values = call["function"]["name"], call["function"]["arguments"]
        if form.arguments == "python":
            arguments = ", ".join(f"{key}={_json(value)}" for key, value in values.items())
        else:
            arguments = _json(values)
        texts.append(form.before_name + name + form.after_name + arguments + form.after_arguments)
    if form.listed:
        return f"{form.start}[{', '.join(texts)}]{form.end}"
    return "\n".join(form.start + text + form.end for text in texts)


def _by_convention(messages: list[Message], toolset: Toolset, form: CallFormat) -> list[Message]:
    """Put the tools and their results into ordinary messages, for a template that has no place for them."""
    result: list[Message] = []
    follows_result = False
    called: set[str] = set()  # These tools have given a result since the user last spoke.
    for message in messages:
        is_result = message["role"] == "tool"
        if message["role"] == "user":
            called.clear()
        if is_result:
            called.add(str(message["name"]))
            message = {"role": "user", "content": _as_result(message["content"])}
        if follows_result and message["role"] == "user":  # Many templates want the roles to alternate.
            result[-1]["content"] += "\n" + message["content"]
        else:
            result.append(message)
        follows_result = is_result
    if not toolset.offered:
        return result
    unused = [tool for tool in toolset.allowed if tool.name not in called]
    if follows_result and toolset.required and unused:
        # A model that must call would otherwise repeat itself, and never reach an agent's final tool.
        result[-1]["content"] += "\n\n" + _with_tools(unused, "Do not repeat a call.")
    # Not every template has a system role, so the tools come with the user's first words.
    first = next((index for index, each in enumerate(result) if each["role"] != "system"), len(result))
    if first == len(result) or result[first]["role"] != "user":
        result.insert(first, {"role": "user", "content": ""})
    result[first]["content"] = _with_tools(toolset.offered, result[first]["content"])
    return [*result[:first], *_demonstration(form), *result[first:]]


def _demonstration(form: CallFormat) -> list[Message]:
    """Show the convention in use. A small model ignores a description of it, but follows an example."""
    parameters = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
    tools = [Tool("find_order", "Look up the status of an order.", parameters, strict=False)]
    call = {"function": {"name": "find_order", "arguments": {"number": 17}}}
    return [
        {"role": "user", "content": f"{_RULE}\n\n{_with_tools(tools, 'Hello')}"},
        {"role": "assistant", "content": "Hello! How can I help?"},
        {"role": "user", "content": _with_tools(tools, "Where is my order 17?")},
        {"role": "assistant", "content": _written_calls([call], form)},
        {"role": "user", "content": _as_result("shipped")},
        {"role": "assistant", "content": "Your order 17 has been shipped."},
    ]


def _with_tools(tools: Sequence[Tool], words: str) -> str:
    lines = "\n".join(_json(tool.declaration()["function"]) for tool in tools)
    return f"Tools:\n{lines}\n\n{words}"


def _as_result(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
