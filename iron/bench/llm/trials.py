"""The tokens that an engine is fed, and which of them are timed."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

PREFILL, DECODE = "prefill", "decode"


class Engine(Protocol):
    def feed(self, ids: Sequence[int]) -> np.ndarray: ...

    def truncate(self, length: int) -> None: ...


@dataclass(frozen=True)
class Trial:
    """Prefill feeds its tokens at once, and decode one at a time."""

    kind: str
    tokens: int
    depth: int = 0  # tokens that the context holds already

    @property
    def label(self) -> str:
        if self.kind == PREFILL:
            return f"Prefill of {self.tokens} tokens"
        return f"Decode after {self.depth} tokens" if self.depth else "Decode"

    @property
    def context(self) -> int:
        return self.depth + self.tokens


class Feeder:
    """Runs one trial on an engine, with random tokens that are the same for every engine."""

    def __init__(self, engine: Engine, trial: Trial, vocabulary: int, block: int) -> None:
        """Fills the context, and warms up. A prompt of whole `block`s more runs no other code."""
        ids = random.Random(0).choices(range(vocabulary), k=trial.context)
        self._engine, self._depth, timed = engine, trial.depth, ids[trial.depth :]
        self._calls = [timed] if trial.kind == PREFILL else [[token] for token in timed]
        engine.truncate(0)
        if trial.depth:
            engine.feed(ids[: trial.depth])
        engine.feed(self._calls[0][: block + (len(timed) - 1) % block + 1])

    def rewind(self) -> None:
        self._engine.truncate(self._depth)

    def run(self) -> np.ndarray:
        """The last logits."""
        for ids in self._calls:
            logits = self._engine.feed(ids)
        return logits
