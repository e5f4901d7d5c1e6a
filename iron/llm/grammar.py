"""Constraining an answer to a JSON schema, or to calls of tools.

This file only writes the grammar, in llguidance's dialect of Lark. llguidance turns it into the set of tokens
that may come next.
"""

import json
from collections.abc import Collection
from typing import Any

import numpy as np

from iron.errors import IronValueError, MissingDependencyError, SchemaError
from iron.limits import MAX_GRAMMAR_BYTES, MAX_PARALLEL_CALLS
from iron.llm.arguments import string_choices
from iron.llm.dialects import CHANNELS, GEMMA_QUOTE, CallFormat, Dialect
from iron.llm.stream import token_bytes
from iron.llm.tokenizer import Tokenizer
from iron.llm.tools import Schema, Tool, Toolset, check_schema, is_free_text, references

try:
    import llguidance
except ImportError as error:
    raise MissingDependencyError(
        f"a schema, and a strict or required call of a tool, need llguidance ({error}). Run `pip install "
        'llguidance`, or install the whole extra from the iron-quant checkout: pip install ".[serve]"'
    ) from error

# Between two parts of JSON goes a space, or one line break with its indent. With no such bound, a model that
# would rather not go on fills its answer with white space.
_JSON_OPTIONS = {"whitespace_pattern": r"( |\n[ \t]{0,20})"}
_ANYTHING = "/(?s:.*)/"
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_NOTES = {"title", "description", "default", "examples", "$schema", "$comment"}
_QUIET = llguidance.LLParserLimits(verbose_errors=False)


class _TokenTable:
    """A vocabulary in the shape that `llguidance.TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: list[int], markers: Collection[int]) -> None:
        self.eos_token_id = ends[0]
        self.tokens = [token_bytes(tokenizer, token) for token in range(size)]
        textless = {token for token, data in enumerate(self.tokens) if not data}
        special = {*tokenizer.special, *textless}.difference(markers).union(ends)
        self.special_token_ids = sorted(token for token in special if token < size)
        self._tokenizer = tokenizer

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)


def token_trie(tokenizer: Tokenizer, size: int, ends: Collection[int], markers: Collection[int]) -> Any:
    """Index a vocabulary for llguidance. To a grammar, the `markers` are text like any other."""
    usable_ends = sorted(token for token in ends if token < size)
    if not usable_ends:
        raise IronValueError("the model has no end token, so its answer cannot be constrained")
    table = _TokenTable(tokenizer, size, usable_ends, markers)
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(table), eos_token=usable_ends)


class Constraint:
    """The tokens that keep one answer within its schema, or within the calls that it may make.

    `thinking` says that the prompt has opened a thought, which is free text.
    """

    def __init__(
        self, trie: Any, dialect: Dialect, toolset: Toolset, schema: Schema | None, thinking: bool
    ) -> None:
        self._size = trie.vocab_size
        # A model that was shown only calls and words finds JSON less likely than a call, even when it is done
        # with calling. So unless it would begin a call of its own accord, it has to answer.
        self._words_mean_answer = not dialect.knows_tools
        # JSON and a call may begin alike, which one lexer could not tell apart, so each has its own matcher.
        self._matchers = []
        if toolset.allowed:
            rules = _Rules()
            body = rules.calls(dialect.calls, toolset)
            is_free = schema is None and not toolset.required
            body = rules.text_or(body, dialect) if is_free else f"{_literal(dialect.calls.start)} {body}"
            self._matchers.append(_matcher(trie, rules.grammar(body, dialect, thinking, is_free), "tools"))
        if schema is not None and not toolset.required:
            rules = _Rules()
            opening = dialect.thoughts.answer_opening if dialect.thoughts else ""
            body = f"{_literal(opening)} {rules.json(schema, 'schema')}"
            self._matchers.append(_matcher(trie, rules.grammar(body, dialect, thinking, False), "schema"))

    def allowed(self, logits: np.ndarray) -> np.ndarray:
        """List the tokens that may come next."""
        masks = [np.frombuffer(matcher.compute_bitmask(), np.uint8) for matcher in self._matchers]
        for matcher in self._matchers:
            if matcher.is_error():
                raise SchemaError(
                    "schema", f"it cannot be followed any further: {_reason(matcher.get_error())}"
                )
        if len(masks) == 2 and self._words_mean_answer:
            byte, bit = divmod(int(logits.argmax()), 8)
            if not masks[0][byte] >> bit & 1:
                del masks[0]
        bits = np.unpackbits(np.bitwise_or.reduce(masks), count=self._size, bitorder="little")
        return np.flatnonzero(bits.view(bool))

    def advance(self, token: int) -> None:
        survivors = [matcher for matcher in self._matchers if matcher.consume_token(token)]
        if survivors:  # Otherwise `allowed` reports why they failed.
            self._matchers = survivors


def _matcher(trie: Any, grammar: str, owner: str) -> Any:
    matcher = llguidance.LLMatcher(trie, grammar, log_level=0, limits=_QUIET)
    if matcher.is_error():
        raise SchemaError(owner, _reason(matcher.get_error()))
    return matcher


def _reason(error: str) -> str:
    """Keep the cause from llguidance's message, which goes on to quote the grammar."""
    return error.partition("\n")[0].partition("): ")[2][:300] or error.partition("\n")[0][:300]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


class _Rules:
    """A grammar that is being written. Each method adds rules, and returns an expression that uses them."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._size = 0

    def grammar(self, body: str, dialect: Dialect, thinking: bool, is_free: bool) -> str:
        """Put the thought, if the model has one, before the body."""
        start = body = self._add(body)
        if thoughts := dialect.thoughts:
            opening = "" if thinking else _literal(thoughts.opening)
            thought = self._add(f"{opening} {_ANYTHING} {_literal(thoughts.closing)}", lazy=True)
            gap = "" if is_free or thoughts is CHANNELS else "/[ \\n]{1,4}/?"
            start = f"{thought} {gap} {body}" if thinking else f"{thought} {gap} {body} | {body}"
        # Forcing would make the model take our tokenization of fixed text, where it has its own.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])

    def json(self, schema: Schema, owner: str) -> str:
        check_schema(schema, owner)
        return self._add("%json " + json.dumps(schema | {"x-guidance": _JSON_OPTIONS}))

    def text_or(self, calls: str, dialect: Dialect) -> str:
        """Allow free text, in which the start of a call leads to `calls`."""
        form, thoughts = dialect.calls, dialect.thoughts
        if thoughts is CHANNELS:
            return f"{_literal(CHANNELS.answer_opening)} {_ANYTHING} | {_literal(form.start)} {calls}"
        # Text must not look like a thought, in which the start of a call would mean nothing.
        others = [_literal(thoughts.opening)] if thoughts else []
        if not form.start:
            others.append('"{"')
        unlike = "".join(f" & ~(/\\s*/ {other} {_ANYTHING})" for other in others)
        self._lines.append(f"TEXT: {_ANYTHING}{unlike}")
        if not form.start:
            return f"TEXT | /[ \\n]{{1,4}}/? {calls}" if thoughts else f"TEXT | {calls}"
        return f"TEXT | {self._add(f'TEXT {_literal(form.start)}', lazy=True)} {calls}"

    def calls(self, form: CallFormat, toolset: Toolset) -> str:
        """Allow one call or several, from behind the first start marker."""
        call = self._add(" | ".join(self._call(form, tool, toolset.required) for tool in toolset.allowed))
        if not toolset.parallel or form.between is None:
            further = ""
        else:
            between = form.between if form.listed else form.end + form.between + form.start
            further = f"({self._pieces(between, form)} {call}){{0,{MAX_PARALLEL_CALLS - 1}}}"
        if form.listed:
            return f'"[" {call} {further} "]" {_literal(form.end)}'
        return f"{call} {further} {_literal(form.end)}"

    def _pieces(self, between: str, form: CallFormat) -> str:
        """Keep the end marker a lexeme of its own, so that the answer may stop there."""
        if form.listed:
            return _literal(between)
        return f"{_literal(form.end)} {_literal(between.removeprefix(form.end))}"

    def _call(self, form: CallFormat, tool: Tool, required: bool) -> str:
        if not (tool.strict or required or _can_follow(form, tool)):
            tool = Tool(tool.name, "", {"type": "object"}, strict=False)
        head = _literal(form.before_name + tool.name + form.after_name)
        return f"{head} {self.arguments(form, tool)} {_literal(form.after_arguments)}"

    def arguments(self, form: CallFormat, tool: Tool) -> str:
        schema = {"type": "object"} | tool.parameters
        if form.arguments == "json":
            if "properties" in schema and schema.keys() <= _OBJECT_KEYWORDS | _NOTES:
                schema.setdefault("additionalProperties", False)  # A function takes only its parameters.
            return self.json(schema, "tools")
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if unknown := schema.keys() - _OBJECT_KEYWORDS - _NOTES:
            raise SchemaError("tools", f"this model's calls cannot follow {min(unknown)} in {tool.name}")
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise SchemaError(
                "tools", f"{tool.name} must have an object of properties, and list those required"
            )
        if any(not isinstance(key, str) or key not in properties for key in required):
            raise SchemaError("tools", f"{tool.name} requires a parameter that it does not describe")
        # From the last parameter backwards: what may follow an earlier one, and what may stand with none.
        separator = _literal({"xml": "", "gemma": ",", "python": ", "}[form.arguments])
        following = leading = '""'
        for key in reversed(properties):
            member = self._add(self._member(form, tool, key))
            leading = self._add(f"{member} {following}" + ("" if key in required else f" | {leading}"))
            following = self._add(f"({separator} {member}){'' if key in required else '?'} {following}")
        return leading

    def _member(self, form: CallFormat, tool: Tool, key: str) -> str:
        """Allow one argument in a syntax that is not JSON. Their readers all take JSON as a value too."""
        schema = tool.parameter(key)
        targets = [target for target, _ in references(schema)]
        if not all(target.startswith(("#/$defs/", "#/definitions/")) for target in targets):
            raise SchemaError("tools", f"this model's calls can follow a $ref in {tool.name} only to $defs")
        if targets:
            shared = tool.parameters.keys() & {"$defs", "definitions"}
            schema = {name: tool.parameters[name] for name in sorted(shared)} | schema
        if form.arguments == "python":
            return f"{_literal(key + '=')} {self.json(schema, 'tools')}"
        if form.arguments == "xml":
            head, opening, closing, tail = f"<parameter={key}>\n", "", "\n</parameter>", "\n"
        else:
            head, opening, closing, tail = f"{key}:", GEMMA_QUOTE, GEMMA_QUOTE, ""
        if is_free_text(schema):
            value = self._add(f"{_literal(opening)} {_ANYTHING} {_literal(closing.strip())}", lazy=True)
        elif choices := string_choices(schema):
            value = self._add(" | ".join(_literal(opening + choice + closing) for choice in choices))
        else:
            value = f"{self.json(schema, 'tools')} {_literal(closing) if form.arguments == 'xml' else ''}"
        return f"{_literal(head)} {value} {_literal(tail)}"

    def _add(self, expression: str, lazy: bool = False) -> str:
        """Name an expression. A lazy one is a single lexeme, which ends at its first chance."""
        self._size += len(expression)
        if self._size > MAX_GRAMMAR_BYTES:
            raise SchemaError("tools", f"together they make a grammar of over {MAX_GRAMMAR_BYTES:,} bytes")
        name = f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{'[lazy]' if lazy else ''}: {expression}")
        return name


def _can_follow(form: CallFormat, tool: Tool) -> bool:
    rules = _Rules()
    try:
        grammar = rules.grammar(rules.arguments(form, tool), Dialect(), thinking=False, is_free=False)
    except SchemaError:
        return False
    return not llguidance.LLMatcher.validate_grammar_with_warnings(grammar)[0]
