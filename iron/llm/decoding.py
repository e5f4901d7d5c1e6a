"""The generation loop: one answer, token by token, on any decoder that keeps a state."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, Self

import numpy as np

from iron.errors import ContextError
from iron.llm.sampling import Sampler
from iron.llm.stream import TextStream
from iron.llm.tokens import context_error


class DecoderState(Protocol):
    """What the loop needs of a decoder and its cache. `iron.llm.State` is one, and `iron.nn` has another."""

    ids: list[int]
    context: int
    progress: Callable[[int, int], None] | None

    @property
    def nbytes(self) -> int:
        """The size of the cache."""

    @property
    def reusable(self) -> int:
        """How many of its tokens a new prompt may build on."""

    def feed_prompt(self, ids: Sequence[int]) -> np.ndarray:
        """Append the rest of a prompt, and return the logits after it, f32 [vocabulary]."""

    def feed_all(self, ids: Sequence[int]) -> np.ndarray:
        """Append tokens, and return the logits after each, f32 [T, vocabulary]."""

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens, or fewer if the cache cannot be cut there."""

    def copy(self, length: int | None = None) -> Self:
        """Make a state of its own that holds the first `length` tokens, or fewer if it must."""


class LanguageModel(Protocol):
    """What the commands and the server need of a model, on either engine."""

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


class Generation(Iterator[str]):
    """One answer, as pieces of text, none of them empty. The attributes keep up as it goes."""

    def __init__(
        self,
        state: DecoderState,
        prompt: list[int],
        sampler: Sampler,
        stream: TextStream,
        ends: frozenset[int],
        max_tokens: int | None,
    ) -> None:
        self.state = state
        self.prompt = prompt
        self.cached_tokens = 0  # The state already held so many tokens of the prompt.
        self.ids: list[int] = []  # These are the new tokens, with the one that ended the answer.
        self.finish_reason: str | None = None  # It becomes "stop", "length" or "cancelled".
        self.prefill_seconds = 0.0  # The first new token took this long.
        self.decode_seconds = 0.0  # All the others took this long.
        # When the context fills, this may give a shorter prompt, behind which the answer goes on.
        self.shorter_prompt: Callable[[], list[int] | None] = lambda: None
        self._overflow: ContextError | None = None
        self._sampler, self._stream = sampler, stream
        self._ends, self._max_tokens = ends, max_tokens
        self._ready: deque[str] = deque()

    def cancel(self) -> None:
        """End the answer before its next token. Any thread may call this."""
        self.finish_reason = self.finish_reason or "cancelled"

    def __next__(self) -> str:
        while not self._ready:
            if self.finish_reason:
                overflow, self._overflow = self._overflow, None
                raise overflow or StopIteration
            self._step()
        return self._ready.popleft()

    def _step(self) -> None:
        start = time.perf_counter()
        if not self.ids:
            self._accept(self._read_prompt())
            self.prefill_seconds = time.perf_counter() - start
        else:
            self._decode()
            self.decode_seconds += time.perf_counter() - start

    def _read_prompt(self) -> np.ndarray:
        # The last token is always fed, since the logits after it are not kept.
        shared = shared_length(self.state.ids, self.prompt[:-1])
        self.state.truncate(min(shared, self.state.reusable))
        if not self.ids:
            self.cached_tokens = len(self.state.ids)
        return self.state.feed_prompt(self.prompt[len(self.state.ids) :])

    def _decode(self) -> None:
        if self.state.ids != self.prompt + self.ids[:-1]:
            # Another answer has used the state, or the caller has put a shorter prompt in this one's place.
            self._read_prompt()
            for token in self.ids[:-1]:
                self.state.feed_all([token])
        self._accept(self.state.feed_all(self.ids[-1:])[0])

    def _accept(self, logits: np.ndarray) -> None:
        """Sample a token, and pass its text on."""
        token = self._sampler(logits)
        self.ids.append(token)
        if token not in self._ends:
            self._show(self._stream.add(token))
        if token in self._ends or self._stream.stopped:
            self._finish("stop")
        elif len(self.ids) == self._max_tokens:
            self._finish("length")
        elif len(self.prompt) + len(self.ids) >= self.state.context:
            self._make_room()

    def _make_room(self) -> None:
        if shorter := self.shorter_prompt():
            self.prompt = shorter
            return
        what = f"the answer goes on after {len(self.prompt)} + {len(self.ids)} tokens"
        self._overflow = context_error(what, self.state.context)
        self._finish("length")

    def _finish(self, reason: str) -> None:
        self.finish_reason = reason
        self._show(self._stream.flush())

    def _show(self, text: str) -> None:
        if text:
            self._ready.append(text)
