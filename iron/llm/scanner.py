"""Scanning text that is still arriving.

A parser that uses this is a Python generator. It reads as if it had the whole text, with `yield from` before
each call, and is suspended whenever the text runs out.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from iron.llm.stream import safe_length

_Result = TypeVar("_Result")
Scan = Generator[None, None, _Result]
Write = Callable[[str], None]


class Malformed(Exception):
    """The text does not go on as the parser expects."""


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False

    def peek(self, *markers: str) -> Scan[str | None]:
        """Say which of the markers comes next after any white space, without taking it."""
        while True:
            ahead = self.text[self.position :].lstrip()
            for marker in markers:
                if ahead.startswith(marker):
                    return marker
            if self.ended or not any(marker.startswith(ahead) for marker in markers):
                return None
            yield

    def take(self, *markers: str) -> Scan[str | None]:
        """Pass over white space and one of the markers, if that is what comes next."""
        marker = yield from self.peek(*markers)
        if marker:
            self.position = self.text.index(marker, self.position) + len(marker)
        return marker

    def expect(self, marker: str) -> Scan[None]:
        if marker.strip() and not (yield from self.take(marker.strip())):
            raise Malformed

    def copy(self, write: Write, *markers: str, must_close: bool = False) -> Scan[str | None]:
        """Write the text up to the first of the markers, and take that. At the end of the text, give None.

        With `must_close`, a marker is sure to come, so the beginning of one is never taken for text.
        """
        while True:
            ahead = self.text[self.position :]
            if present := [marker for marker in markers if marker in ahead]:
                marker = min(present, key=ahead.index)
                write(ahead[: ahead.index(marker)])
                self.position += ahead.index(marker) + len(marker)
                return marker
            safe = len(ahead) if self.ended and not must_close else safe_length(ahead, markers)
            write(ahead[:safe])
            self.position += safe
            if self.ended:
                return None
            yield

    def field(self, *ends: str) -> Scan[str]:
        """Return the text up to one of `ends`, and take that too."""
        parts: list[str] = []
        if not (yield from self.copy(parts.append, *ends)):
            raise Malformed
        return "".join(parts)

    def copy_value(self, write: Write, quotes: str = '"') -> Scan[None]:
        """Write one value of JSON or Python as it stands, by counting brackets outside of strings."""
        while (yield from self.next_character()).isspace():
            self.position += 1
        depth, quote, escaped = 0, "", False
        while True:
            character = yield from self.next_character()
            if not depth and not quote and character in ",)]}":
                return
            self.position += 1
            write(character)
            if escaped:
                escaped = False
            elif quote:
                escaped = character == "\\"
                quote = "" if character == quote else quote
            elif character in quotes:
                quote = character
            elif character in "([{":
                depth += 1
            elif character in ")]}":
                depth -= 1
                if not depth:
                    return

    def value(self, quotes: str = '"') -> Scan[str]:
        parts: list[str] = []
        yield from self.copy_value(parts.append, quotes)
        return "".join(parts).strip()

    def next_character(self) -> Scan[str]:
        """Wait for one more character, without taking it."""
        while self.position == len(self.text):
            if self.ended:
                raise Malformed
            yield
        return self.text[self.position]
