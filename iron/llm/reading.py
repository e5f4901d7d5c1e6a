"""Splitting an answer, while it arrives, into its thinking, its text and its calls of tools."""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from iron.llm.arguments import READERS, read_json
from iron.llm.dialects import CHANNELS, Dialect
from iron.llm.logprobs import TokenLogprob
from iron.llm.scanner import Malformed, Scan, Scanner
from iron.llm.tools import Tool, Toolset

PieceKind = Literal["thinking", "text", "call", "arguments"]


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str = ""  # This is JSON, unless the answer was cut short or the model wrote it badly.

    def as_dict(self) -> dict[str, Any]:
        """Give it as an entry of a message's `tool_calls`."""
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }


@dataclass
class Piece:
    """A part of an answer. A "call" has the tool's name as its text, and its "arguments" follow."""

    kind: PieceKind
    text: str
    call_id: str = ""
    logprobs: tuple[TokenLogprob, ...] = ()  # These are of the tokens since the last piece, if asked for.


class AnswerReader:
    """Takes an answer's text in any cuts, and gives the same pieces whatever they are.

    `thinking` says that the prompt has opened a thought. `is_json` says that any text is one JSON value,
    inside which a marker means nothing.
    """

    def __init__(
        self, dialect: Dialect, toolset: Toolset, thinking: bool = False, is_json: bool = False
    ) -> None:
        self.done = False  # It has all that it wants, so the model may stop.
        self._dialect, self._toolset, self._is_json = dialect, toolset, is_json
        self._scanner = Scanner()
        self._pieces: list[Piece] = []
        self._calls = 0
        # White space next to a thought or a call belongs to the format, so it waits for what comes next.
        self._space = ""
        self._at_edge = False
        self._parser = self._read_channels() if dialect.thoughts is CHANNELS else self._read(thinking)

    def add(self, text: str, last: bool = False) -> list[Piece]:
        self._scanner.text += text
        self._scanner.ended = last
        try:
            next(self._parser)
        except StopIteration:
            self.done = True
        pieces, self._pieces = self._pieces, []
        return pieces

    def _read(self, thinking: bool) -> Scan[None]:
        scanner, thoughts, form = self._scanner, self._dialect.thoughts, self._dialect.calls
        if thoughts and ((yield from scanner.take(thoughts.opening)) or thinking):
            yield from self._read_thought(thoughts.closing)
        if self._toolset.allowed and not form.start and (yield from scanner.peek("{")):
            yield from self._read_calls(scanner.position)
        elif self._toolset.allowed and form.start:
            yield from self._read_text_and_calls()
        if self._calls:
            return
        if self._space:
            self._emit("text", self._space)
            self._space = ""
        yield from scanner.copy(lambda text: self._write("text", text, hold_space=False))

    def _read_thought(self, closing: str) -> Scan[None]:
        self._edge()
        yield from self._scanner.copy(lambda text: self._write("thinking", text), closing, must_close=True)
        self._edge()

    def _read_text_and_calls(self) -> Scan[None]:
        scanner, start = self._scanner, self._dialect.calls.start
        if self._is_json and not (yield from scanner.peek(start)):
            return
        while (yield from scanner.copy(lambda text: self._write("text", text), start)):
            yield from self._read_calls(scanner.position - len(start))
            if self._calls and not self._toolset.parallel:
                return

    def _read_calls(self, begin: int) -> Scan[None]:
        """Read what follows a start marker. If that turns out to be no call, it is text."""
        scanner, form, before = self._scanner, self._dialect.calls, self._calls
        try:
            in_list = yield from scanner.take("[")
            yield from self._read_call()
            while in_list and self._toolset.parallel and (yield from scanner.take(",")):
                yield from self._read_call()
            if in_list and self._toolset.parallel:
                yield from scanner.expect("]")
            if self._toolset.parallel:
                yield from scanner.expect(form.end)
        except Malformed:
            if self._calls == before:
                self._write("text", scanner.text[begin : scanner.position])

    def _read_call(self) -> Scan[None]:
        scanner, form = self._scanner, self._dialect.calls
        if form.is_object:
            yield from self._read_object()
            return
        yield from scanner.expect(form.before_name)
        name = yield from scanner.field(form.after_name.strip())
        tool = self._begin_call(name.partition("[CALL_ID]")[0].strip())
        yield from READERS[form.arguments](scanner, self._write_arguments, tool)
        yield from scanner.take(form.after_arguments.strip())

    def _read_object(self) -> Scan[None]:
        """Read a call that is one JSON object, whose keys may come in any order."""
        scanner, tool, early, has_arguments = self._scanner, None, None, False
        yield from scanner.expect("{")
        while (yield from scanner.take('"')):
            key = yield from scanner.field('"')
            yield from scanner.expect(":")
            if key == "name" and tool is None:
                tool = self._begin_call((yield from scanner.value()).strip('"'))
            elif key in ("arguments", "parameters") and tool:
                has_arguments = True
                yield from read_json(scanner, self._write_arguments, tool)
            elif key in ("arguments", "parameters"):
                early = yield from scanner.value()
            elif key == "type" or self._dialect.calls.start or tool:
                yield from scanner.value()
            else:
                raise Malformed  # With no marker before it, this is an answer that happens to be JSON.
            yield from scanner.take(",")
        if tool is None:
            raise Malformed
        yield from scanner.expect("}")
        if not has_arguments:
            self._write_arguments(early or "{}")

    def _read_channels(self) -> Scan[None]:
        """Read gpt-oss's messages, each of which has a header that says what it is."""
        scanner = self._scanner
        while True:
            parts: list[str] = []
            has_body = yield from scanner.copy(parts.append, "<|message|>")
            header = "".join(parts)
            if not has_body:
                if "<|" not in header:
                    self._write("text", header, hold_space=False)
                return
            recipient = re.search(r"to=(?:functions\.)?([\w.-]+)", header)
            if recipient and self._toolset.allowed:
                with suppress(Malformed):
                    yield from read_json(scanner, self._write_arguments, self._begin_call(recipient[1]))
                yield from scanner.copy(lambda _: None, "<|end|>")
                if not self._toolset.parallel:
                    return
            elif "analysis" in header or recipient:
                yield from self._read_thought("<|end|>")
            else:
                ends = () if self._is_json else ("<|end|>",)
                yield from scanner.copy(lambda text: self._write("text", text, hold_space=False), *ends)
                if "final" in header:
                    return

    def _begin_call(self, name: str) -> Tool:
        """Announce a call. One of an unknown tool is passed on, so that the caller can correct the model."""
        tool = self._toolset.find(name)
        if tool is None and not (self._dialect.calls.start and re.fullmatch(r"[\w.-]+", name)):
            raise Malformed
        self._edge()
        self._calls += 1
        self._pieces.append(Piece("call", name, call_id=f"call_{secrets.token_hex(12)}"))
        return tool or Tool(name, "", {}, strict=False)

    def _write_arguments(self, text: str) -> None:
        self._emit("arguments", text)

    def _edge(self) -> None:
        self._space, self._at_edge = "", True

    def _write(self, kind: PieceKind, text: str, hold_space: bool = True) -> None:
        text = text.lstrip() if self._at_edge else self._space + text
        shown = text.rstrip() if hold_space else text
        self._space = text[len(shown) :]
        if shown:
            self._at_edge = False
            self._emit(kind, shown)

    def _emit(self, kind: PieceKind, text: str) -> None:
        if self._pieces and self._pieces[-1].kind == kind:
            self._pieces[-1].text += text
        elif text:
            self._pieces.append(Piece(kind, text))
