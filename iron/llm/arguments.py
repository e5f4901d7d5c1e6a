"""Reading the arguments of a call in each family's syntax, and writing them out as JSON while they arrive."""

import ast
import json
from collections.abc import Callable
from typing import Any

from iron.llm.dialects import GEMMA_QUOTE
from iron.llm.scanner import Malformed, Scan, Scanner, Write
from iron.llm.tools import Schema, Tool, is_free_text

_NOT_A_VALUE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)


def read_json(scanner: Scanner, write: Write, tool: Tool) -> Scan[None]:
    if not (yield from scanner.peek('"')):
        yield from scanner.copy_value(write)
        return
    try:  # Some models put the whole object in a string, as OpenAI's API does.
        write(json.loads((yield from scanner.value())))
    except ValueError:
        raise Malformed from None


def read_xml(scanner: Scanner, write: Write, tool: Tool) -> Scan[None]:
    """Read `<parameter=KEY>` elements. A string is bare there, so only the schema tells 1 from "1"."""
    ends = ("\n</parameter>", "</parameter>")
    write("{")
    separator = ""
    while (yield from scanner.take("<parameter=")):
        key = yield from scanner.field(">")
        write(f"{separator}{_json(key)}: ")
        separator = ", "
        if (yield from scanner.next_character()) == "\n":
            scanner.position += 1
        if is_free_text(tool.parameter(key)):
            yield from _copy_string(scanner, write, *ends)
        else:
            write(_bare_value((yield from scanner.field(*ends)), tool.parameter(key)))
    if not (yield from scanner.peek("</function>", "</tool_call>")):
        raise Malformed
    write("}")


def read_python(scanner: Scanner, write: Write, tool: Tool) -> Scan[None]:
    """Read keyword arguments. Their values are only ever parsed as literals, and never run."""

    def read_value() -> Scan[None]:
        text = yield from scanner.value(quotes="\"'")
        write(_literal(text) or _json(text))

    yield from _read_members(scanner, write, "=", ")", read_value)


def read_gemma(scanner: Scanner, write: Write, tool: Tool) -> Scan[None]:
    """Read what is like JSON, but has bare keys, and a token of its own for the quote."""

    def read_value() -> Scan[None]:
        opening = yield from scanner.take(GEMMA_QUOTE, "{", "[")
        if opening == GEMMA_QUOTE:
            yield from _copy_string(scanner, write, GEMMA_QUOTE)
        elif opening == "{":
            yield from _read_members(scanner, write, ":", "}", read_value)
            yield from scanner.expect("}")
        elif opening == "[":
            yield from _read_items(scanner, write, read_value)
        else:
            text = yield from scanner.value()
            if not text:
                raise Malformed
            write(_literal(text) or _json(text))

    yield from _read_members(scanner, write, ":", "}", read_value)


READERS = {"json": read_json, "xml": read_xml, "python": read_python, "gemma": read_gemma}


def _read_members(
    scanner: Scanner, write: Write, after_key: str, closing: str, read_value: Callable[[], Scan[None]]
) -> Scan[None]:
    """Read keys and values up to `closing`, which is left in place."""
    write("{")
    separator = ""
    while not (yield from scanner.peek(closing)):
        if (yield from scanner.peek('"')):
            key = yield from _quoted_key(scanner)
            yield from scanner.expect(after_key)
        else:
            key = _json((yield from scanner.field(after_key)).replace(GEMMA_QUOTE, "").strip())
        write(f"{separator}{key}: ")
        separator = ", "
        yield from read_value()
        yield from scanner.take(",")
    write("}")


def _quoted_key(scanner: Scanner) -> Scan[str]:
    yield from scanner.take('"')
    key = '"'
    while True:
        key += (yield from scanner.field('"')) + '"'
        if _literal(key):  # Until then, each quote was an escaped one.
            return key


def _read_items(scanner: Scanner, write: Write, read_value: Callable[[], Scan[None]]) -> Scan[None]:
    write("[")
    separator = ""
    while not (yield from scanner.take("]")):
        write(separator)
        separator = ", "
        yield from read_value()
        yield from scanner.take(",")
    write("]")


def _copy_string(scanner: Scanner, write: Write, *ends: str) -> Scan[None]:
    write('"')
    if not (yield from scanner.copy(lambda text: write(_json(text)[1:-1]), *ends, must_close=True)):
        raise Malformed
    write('"')


def _bare_value(text: str, schema: Schema) -> str:
    """Turn unquoted text into JSON of the type that the schema wants."""
    literal = _literal(text.strip())
    if literal is None or text in string_choices(schema):
        return _json(text)
    if literal.startswith(('"', "'")):
        return literal
    options = schema.get("anyOf") if isinstance(schema.get("anyOf"), list) else [schema]
    types: set[Any] = set()
    for option in options or ():
        kind = option.get("type") if isinstance(option, dict) else None
        types.update(map(str, kind if isinstance(kind, list) else [kind]))
    if literal == "null" and "null" in types:
        return literal
    return _json(text) if types - {"null"} == {"string"} else literal


def string_choices(schema: Schema) -> list[str]:
    """Give the values of an enum of strings, or none for any other schema."""
    choices = schema.get("enum")
    return choices if isinstance(choices, list) and all(isinstance(each, str) for each in choices) else []


def _literal(text: str) -> str | None:
    """Turn a literal of JSON or of Python into JSON, or give None if it is neither."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return _json(parse(text))
        except _NOT_A_VALUE:
            continue
    return None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
