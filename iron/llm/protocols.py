"""What generating needs of a model. `iron.llm` has one kind, and `iron.nn` wraps torch models as another."""

from collections.abc import Callable, Sequence
from typing import Protocol, Self

import numpy as np


class DecoderState(Protocol):
    """A decoder with its cache."""

    ids: list[int]
    context: int
    progress: Callable[[int, int], None] | None

    @property
    def nbytes(self) -> int:
        """The size of the cache."""

    @property
    def reusable(self) -> int:
        """How many of its tokens a new prompt may build on."""

    @property
    def draft_room(self) -> int:
        """How many guesses the next pass may hold, with no change to any logits, and be cut back after.

        It is 0 for a cache that cannot be cut back, as that of a recurrent layer cannot.
        """

    def feed_prompt(self, ids: Sequence[int]) -> np.ndarray:
        """Append the rest of a prompt, and return the logits after it, f32 [vocabulary]."""

    def feed_all(self, ids: Sequence[int]) -> np.ndarray:
        """Append tokens, and return the logits after each, f32 [T, vocabulary]."""

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens, or fewer if the cache cannot be cut there."""

    def copy(self, length: int | None = None) -> Self:
        """Make a state of its own that holds the first `length` tokens, or fewer if it must."""


class LanguageModel(Protocol):
    """A loaded model, on either engine."""

    context: int
    weights: str

    @property
    def backend(self) -> str:
        """Where its matmuls run."""

    def new_state(self) -> DecoderState:
        """Make an empty state."""

    def warm_up(self) -> None:
        """Build the kernels that generating needs."""


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Count the tokens with which both begin."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
