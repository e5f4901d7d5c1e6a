"""From tokens, one at a time, to the text that is safe to show."""

import codecs
import re
from collections.abc import Collection, Sequence

from iron.llm.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): b for n, b in enumerate(_UNPRINTABLE)}


def token_bytes(tokenizer: Tokenizer, token: int, first: bool = False) -> bytes:
    """Give the bytes that a token adds to a text, which may be part of a character."""
    # Decoders strip the space from a text's first token, so any other is decoded behind a stand-in.
    before = [] if first else [next(iter(tokenizer.special), 0)]
    text = tokenizer.decode([*before, token])[len(tokenizer.decode(before)) :]
    if "\ufffd" not in text:
        return text.encode()
    spelling = tokenizer.spelling(token)
    if byte := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(byte[1])
    if all(character in _BYTE_OF for character in spelling):
        return bytes(_BYTE_OF[character] for character in spelling)
    return text.encode()


def safe_length(text: str, markers: Collection[str]) -> int:
    """Count the characters before the longest end of `text` that may grow into one of the markers."""
    longest = max(map(len, markers), default=0)
    for start in range(max(len(text) - longest, 0), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)


class TextStream:
    """Holds back the bytes of an unfinished character, and what may turn out to be a stop string.

    With `continues`, the text goes on from other text, so a space at its start is kept. Special tokens have
    no text, except for those in `shown`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str] = (),
        continues: bool = False,
        shown: Collection[int] = (),
    ) -> None:
        self.stopped = False  # A stop string has come. It is not shown.
        self._tokenizer, self._stops, self._shown = tokenizer, stops, shown
        self._at_start = not continues
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def add(self, token: int) -> str:
        if token in self._tokenizer.special and token not in self._shown:
            if self._tokenizer.special[token] not in self._stops:
                return ""
            self.stopped = True
            return self.flush()
        text = self._held + self._utf8.decode(token_bytes(self._tokenizer, token, self._at_start))
        self._at_start = False
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped, self._held = True, ""
            return text[: min(places)]
        safe = safe_length(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Give what was held back, once no token will follow. An unfinished character is dropped."""
        text, self._held = self._held, ""
        return text
