"""Drafts: guesses at the next tokens, which one pass over the weights checks all at once.

Every position is still sampled as it would be without drafts, and a guess stands only if it is the token that
was sampled. So nothing here can change the text, only the time that it takes.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from iron.llm.passes import SHORT_ROWS, short_rows
from iron.llm.protocols import DecoderState, shared_length
from iron.program import running_seconds

_LONGEST_MATCH = 16
# Before an answer has shown otherwise, a match of 1, 2, 3... tokens goes on with these chances.
_FIRST_CHANCES = (0.15, 0.3, 0.4, 0.5, 0.6, 0.65, 0.7, 0.7, *[0.8] * 7, 0.9)
_FIRST_MODEL_CHANCE = 0.75
_FIRST_ROW_COST, _DEAREST_ROW = 0.12, 0.45  # These are shares of the time of a pass of one token.
# The first pass of each size must be traced, which takes as long as dozens of tokens. Only a draft with this
# chance is worth that, so an answer in prose never pays for it.
_SURE = 0.75
_LEAST_RETURN = 2  # Chances are rough, so a draft must promise to save twice what it costs.
_MEMORY = 0.1  # Each new outcome has this share in a chance.


class PassCosts(Protocol):
    def relative(self, guesses: int) -> float:
        """Give the time of a pass with so many guesses, over that of a pass with none."""

    def is_ready(self, guesses: int) -> bool:
        """Say whether a pass of that size has run before."""


class PassTimes:
    """The costs of passes, by the latest ones' times. They differ with the back end, model and cores."""

    def __init__(self) -> None:
        self.single_seconds = math.inf
        self._singles: deque[float] = deque(maxlen=9)
        self._ready: set[int] = set()
        self._ratios = {rows: deque([_first_cost(rows)] * 2, maxlen=9) for rows in SHORT_ROWS[1:]}
        self._costs = {rows: _first_cost(rows) for rows in SHORT_ROWS}

    def relative(self, guesses: int) -> float:
        return self._costs[short_rows(1 + guesses)]

    def is_ready(self, guesses: int) -> bool:
        return short_rows(1 + guesses) in self._ready

    def record(self, guesses: int, seconds: float) -> None:
        rows = short_rows(1 + guesses)
        if rows not in self._ready:
            self._ready.add(rows)  # This one's time includes its tracing.
        elif rows == 1:
            self._singles.append(seconds)
            self.single_seconds = statistics.median(tuple(self._singles))
        elif self._singles:
            self._ratios[rows].append(seconds / self.single_seconds)
            # Under the cap a very likely draft is still tried, so a spell of noise cannot end drafting.
            cap = 1 + _DEAREST_ROW * (rows - 1)
            self._costs[rows] = min(max(statistics.median(tuple(self._ratios[rows])), 1), cap)


def _first_cost(rows: int) -> float:
    return 1 + _FIRST_ROW_COST * (rows - 1)


class Drafter(Protocol):
    def add(self, token: int) -> None:
        """Note the answer's next token."""

    def propose(self, most: int) -> list[int]:
        """Guess up to `most` tokens, or as many as are worth their rows."""


def best_length(chances: Sequence[float], costs: PassCosts, guess_cost: float = 0) -> int:
    """Choose how many guesses give the most tokens for the time. Each chance assumes the ones before it."""
    best, best_rate = 0, 1.0
    reached = tokens = 1.0
    for length, chance in enumerate(chances, 1):
        reached *= chance
        tokens += reached
        if not (costs.is_ready(length) or chances[0] >= _SURE):
            continue
        extra = costs.relative(length) - 1 + length * guess_cost
        if tokens - 1 > _LEAST_RETURN * extra and (rate := tokens / (1 + extra)) > best_rate:
            best, best_rate = length, rate
    return best


class LookupDrafter:
    """Guesses that the text goes on as it did after the longest earlier match with its end."""

    def __init__(self, prompt: Sequence[int], costs: PassCosts) -> None:
        self._costs = costs
        self._chances = [0.0, *_FIRST_CHANCES]
        self._tokens = np.array(prompt[:-_LONGEST_MATCH], np.int32)
        # Before each position, so many tokens are the same as those at the end.
        self._matches = np.zeros(len(self._tokens), np.int8)
        for token in prompt[-_LONGEST_MATCH:]:
            self._extend(token)

    def add(self, token: int) -> None:
        # Whether the guess was right is known even if it was not tried, so the chances stay current for free.
        position, length = self._best_match()
        if length:
            outcome = 1.0 if self._tokens[position] == token else 0.0
            self._chances[length] += _MEMORY * (outcome - self._chances[length])
        self._extend(token)

    def propose(self, most: int) -> list[int]:
        position, length = self._best_match()
        if not length:
            return []
        chances = [self._chances[min(length + ahead, _LONGEST_MATCH)] for ahead in range(most)]
        # A match that runs into the end is a loop, and `resize` goes round it again.
        return np.resize(self._tokens[position : position + most], best_length(chances, self._costs)).tolist()

    def _extend(self, token: int) -> None:
        longer = np.minimum(self._matches + 1, _LONGEST_MATCH)
        self._matches = np.append(np.int8(0), np.where(self._tokens == token, longer, 0))
        self._tokens = np.append(self._tokens, np.int32(token))

    def _best_match(self) -> tuple[int, int]:
        """Find the latest of the longest matches. Return the position after it, and its length."""
        position = len(self._matches) - 1 - int(self._matches[::-1].argmax())
        return position, int(self._matches[position])


class ModelDrafter:
    """Guesses the likeliest tokens of a smaller model, which may pad its vocabulary to another size."""

    def __init__(self, state: DecoderState, prompt: Sequence[int], vocabulary: int, times: PassTimes) -> None:
        self._state, self._vocabulary, self._times = state, vocabulary, times
        self._tokens = [min(token, vocabulary - 1) for token in prompt]
        self._guesses: deque[int] = deque()
        self._chance = _FIRST_MODEL_CHANCE
        self._seconds: deque[float] = deque([0.0], maxlen=9)  # Its latest guesses took this long.

    def add(self, token: int) -> None:
        self._tokens.append(min(token, self._vocabulary - 1))
        if not self._guesses:
            self._chance += _MEMORY / 10 * (_FIRST_MODEL_CHANCE - self._chance)  # In time it tries again.
        elif self._guesses.popleft() == token:
            self._chance += _MEMORY * (1 - self._chance)
        else:
            self._chance -= _MEMORY * self._chance
            self._guesses.clear()

    def propose(self, most: int) -> list[int]:
        most = min(most, self._state.context - len(self._tokens))
        own_share = statistics.median(self._seconds) / self._times.single_seconds
        length = best_length([self._chance] * most, self._times, own_share)
        # The user chose this model, so it is used for as long as it guesses well.
        if most > 0 and self._chance >= 0.5:
            length = max(length, 1)
        guesses: list[int] = []
        while len(guesses) < length:
            start = running_seconds()
            logits = self._state.feed_all(guesses[-1:])[0] if guesses else self._catch_up()
            guesses.append(int(logits[: self._vocabulary].argmax()))
            self._seconds.append(running_seconds() - start)
        self._guesses = deque(guesses)
        return guesses

    def _catch_up(self) -> np.ndarray:
        state = self._state
        state.truncate(shared_length(state.ids, self._tokens[:-1]))
        unseen = self._tokens[len(state.ids) :]
        return state.feed_all(unseen)[-1] if len(unseen) <= 2 else state.feed_prompt(unseen)
