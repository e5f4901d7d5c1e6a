"""Matching a config's regular expressions against layer names, in bounded time.

A mixture of experts may have a rule for each of thousands of layers. So a rule that spells out a layer is
tried only on the names that hold its words.
"""

import functools
import math
import re
import time
from collections.abc import Callable, Sequence

import regex

from iron.checkpoints.files import brief
from iron.checkpoints.settings import Settings
from iron.limits import MAX_PATTERN_REPEATS, MAX_PATTERN_SECONDS

# Quantizers write a layer's name with a few gaps in it, such as `.*layers\.3\.mlp\.(gate|up)_proj$`.
_GAP = r"\.[*+]?|\\d[*+]?|\([\w|]+\)|[$^]"
_NAME_WITH_GAPS = re.compile(rf"(?:\w|\\\.|{_GAP})*")
_GAP_OR_WORD = re.compile(rf"{_GAP}|((?:\\\.)?\w+)")
_NO_CHOICES = re.compile(r"[^(|?{]*")
_ONE_MATCH_SECONDS = 1.0


def first_matches(
    settings: Settings, patterns: Sequence[str], names: Sequence[str], anywhere: bool = False
) -> dict[str, int]:
    """Map each name to the index of the first pattern that matches it, from its start or `anywhere`."""
    deadline = time.thread_time() + MAX_PATTERN_SECONDS
    short_names = all(len(name) <= 256 for name in names)

    @functools.cache
    def holding(word: str) -> set[str]:
        return {name for name in names if word in name}

    found: dict[str, int] = {}
    for index, pattern in enumerate(patterns):
        matches = _matcher(settings, pattern, anywhere, short_names)
        rarest_first = sorted(map(holding, _required_words(pattern)), key=len)
        candidates = set.intersection(*rarest_first) if rarest_first else names
        try:
            for name in candidates:
                if name not in found and matches(name):
                    found[name] = index
                if time.thread_time() > deadline:
                    raise TimeoutError
        except (TimeoutError, MemoryError):
            settings.refuse(
                f"its regular expressions take too long to match, and {brief(pattern)} was the last tried; "
                "simplify it, or list the layers by name"
            )
    return found


def _required_words(pattern: str) -> list[str]:
    """Return words that every match contains, or none if the pattern is more than a name with gaps."""
    if not _NAME_WITH_GAPS.fullmatch(pattern):
        return []
    return [word.removeprefix("\\") for word in _GAP_OR_WORD.findall(pattern) if word]


def _matcher(settings: Settings, pattern: str, anywhere: bool, short_names: bool) -> Callable[[str], object]:
    """Compile with `re` what cannot take long, and all else with `regex`, which has a time limit."""
    try:
        plain = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        settings.refuse(f"{brief(pattern)} is not a valid regular expression: {error}")
    # Two repeats are quadratic at worst, and a search counts as one.
    most_repeats = 1 if anywhere else 2
    repeats = pattern.count("*") + pattern.count("+")
    if short_names and _NO_CHOICES.fullmatch(pattern) and repeats <= most_repeats:
        return plain.search if anywhere else plain.match

    # `regex` compiles slowly, and unrolls counted repeats as it does.
    counts = [max(int(count), 1) for count in re.findall(r"\{([0-9]{1,18})", pattern)]
    if math.prod(counts) > MAX_PATTERN_REPEATS:
        settings.refuse(f"the counted repeats of {brief(pattern)} multiply to over {MAX_PATTERN_REPEATS:,}")
    try:
        timed = regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError) as error:
        settings.refuse(f"{brief(pattern)} is not a valid regular expression: {error}")
    return functools.partial(timed.search if anywhere else timed.match, timeout=_ONE_MATCH_SECONDS)
