"""Chat templates, rendered in Jinja's sandbox with what transformers gives them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, sandbox
from jinja2.parser import Parser

from iron.checkpoints.files import brief
from iron.checkpoints.side_files import Template
from iron.errors import CheckpointError, IronTypeError, IronValueError

Messages = Sequence[Mapping[str, Any]]


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: object) -> NoReturn:
    raise IronValueError(f"the model's chat template refuses this conversation: {message}")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Replace Jinja's own filter, which escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class ChatTemplate:
    def __init__(self, template: Template, tokens: Mapping[str, str]) -> None:
        self._file, self._tokens = template.file, tokens
        jinja = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
        )
        jinja.filters["tojson"] = _to_json
        jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            self._template = jinja.from_string(template.text)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = f", at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise CheckpointError(f"{self._file}: the chat template is damaged{line}: {error}") from None

    def render(self, messages: Messages, **variables: Any) -> str:
        """Return the conversation, up to where the assistant's answer begins."""
        given = {"tools": None, "documents": None, "add_generation_prompt": True, **self._tokens, **variables}
        try:
            return self._template.render(given, messages=messages)
        except IronValueError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise IronValueError(
                f"{self._file}: the chat template fails on this conversation: {error}"
            ) from error


def plain_messages(messages: Messages) -> list[dict[str, Any]]:
    """Return a checked copy, in which each content is one string, even if it came as parts."""
    if not isinstance(messages, list | tuple) or not messages:
        raise IronTypeError(f"messages must be a list of at least one message, but are {brief(messages)}")
    return [_plain(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _plain(message: object, name: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise IronTypeError(f"{name} must be a dict with a role and a content, but is {brief(message)}")
    content = message.get("content")
    texts = []
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        kind, text = (part.get("type"), part.get("text")) if isinstance(part, Mapping) else ("text", None)
        if kind != "text":
            raise IronValueError(f"{name} has a part of type {brief(kind)}, but only text is supported")
        if not isinstance(text, str):
            raise IronTypeError(f"{name}'s content must be text, or text parts, but is {brief(content)}")
        texts.append(text)
    return {**message, "content": "".join(texts)}
