"""Matching a config's regular expressions against layer names, in bounded time.

A mixture of experts may have a rule for each of thousands of layers, so each rule is tried only on the names
that hold its literal text.
"""

import functools
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence

import regex

from iron.checkpoints.files import brief
from iron.checkpoints.settings import Settings
from iron.limits import MAX_PATTERN_REPEATS, MAX_PATTERN_SECONDS

_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{[0-9,]*\}|.", re.DOTALL)
_NOT_LITERAL = re.compile(r"\(\?[^:=!<P]|\\[0-9xuUN]")  # flags, comments and escapes that run on
_PLAIN = re.compile(r"[^(|?{]*")  # with two repeats at most, it is quadratic at worst
_ONE_MATCH_SECONDS = 1.0


def first_matches(
    settings: Settings, patterns: Sequence[str], names: Sequence[str], anywhere: bool = False
) -> dict[str, int]:
    """For each name that any pattern matches, from its start or `anywhere`, the first that does."""
    deadline = time.thread_time() + MAX_PATTERN_SECONDS
    short = all(len(name) <= 256 for name in names)

    @functools.cache
    def holding(word: str) -> int:
        return int("0" + "".join("01"[word in name] for name in reversed(names)), 2)

    found, unmatched = {}, (1 << len(names)) - 1  # a bit for each name
    for index, text in enumerate(patterns):
        try:
            candidates = functools.reduce(int.__and__, map(holding, _required_words(text)), unmatched)
            matches = _matcher(settings, text, anywhere, short)
            for place in _bits(candidates):
                if matches(names[place]):
                    found[names[place]] = index
                    unmatched ^= 1 << place
                if time.thread_time() > deadline:
                    raise TimeoutError
        except (TimeoutError, MemoryError):
            settings.refuse(
                f"its regular expressions take too long to match, and {brief(text)} was the last tried; "
                "simplify it, or list the layers by name"
            )
    return found


def _matcher(settings: Settings, text: str, anywhere: bool, short_names: bool) -> Callable[[str], object]:
    """Only `regex` can be stopped. But it compiles slowly, and unrolls counted repeats as it does."""
    plain = settings.pattern(text)
    if short_names and _PLAIN.fullmatch(text) and text.count("*") + text.count("+") + anywhere <= 2:
        return plain.search if anywhere else plain.match
    if math.prod(max(int(count), 1) for count in re.findall(r"\{([0-9]{1,18})", text)) > MAX_PATTERN_REPEATS:
        settings.refuse(f"the counted repeats of {brief(text)} multiply to over {MAX_PATTERN_REPEATS:,}")
    try:
        timed = regex.compile(text, cache_pattern=False)
    except (regex.error, RecursionError) as error:
        settings.refuse(f"{brief(text)} is not a valid regular expression: {error}")
    return functools.partial(timed.search if anywhere else timed.match, timeout=_ONE_MATCH_SECONDS)


def _required_words(pattern: str) -> list[str]:
    """Pieces of text that every match contains. They are short, so that rules share them."""
    if _NOT_LITERAL.search(pattern):
        return []
    text, depth = "", 0
    for token in _TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            return []
        if token[0] in "*?{":
            text = text[:-1]
        is_literal = not depth and (token.isalnum() or token in ("_", r"\."))
        text += token[-1] if is_literal else " "
    return re.findall(r"(?=(\.\w+\.?|(?<![\w.])\w+\.?))", text)


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (place := mask.bit_length() - 1)
        mask ^= 1 << place
