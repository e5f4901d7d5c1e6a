"""The tokens so far, and how they are cut into the passes that fill their cache."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from iron.checkpoints.tables import Table
from iron.errors import DeviceError, IronValueError, NonFiniteError
from iron.formats.checks import integer
from iron.formats.dtypes import F32
from iron.formats.packing import round_up
from iron.llm.cache import PADDING, Cache
from iron.llm.decoder import Decoder
from iron.llm.tokens import as_ids, context_error
from iron.program import Array, Program

# The most tokens in one pass. The NPU switches images twice a layer, and a processor's caches are small.
BLOCKS = {"npu": 1024, "sim": 1024, "cpu": 256}
# Each size of block is traced once, so there are few sizes.
_SMALL_GRANULE, _LARGE_GRANULE = 16, PADDING
_FEW = 3  # Up to so many tokens, reading the weights for each costs less than a block.
_DRAFT_ROWS = 3  # Passes of up to so many tokens give each the same bits as a pass of one.


class ForwardPass(NamedTuple):
    """One call of one of the decoder's programs, which appends `ids` to the cache."""

    program: Program
    inputs: tuple[Any, ...]
    ids: list[int]


class State:
    """The tokens so far, with their keys and values. One thread may use it at a time."""

    def __init__(self, decoder: Decoder, embedding: Table, context: int, backend: str) -> None:
        self.ids: list[int] = []
        self.context = context
        self.decoder = decoder
        self.progress: Callable[[int, int], None] | None = None  # It is told (done, total) of a long prompt.
        self._embedding, self._config, self._backend = embedding, decoder.config, backend
        self._rope_length = 0  # LongRoPE chose the cached keys' factors for a sequence of this length.
        self._drop_cache()

    @property
    def nbytes(self) -> int:
        """The size of the cache, with the positions that are still free."""
        return self._cache.nbytes

    @property
    def reusable(self) -> int:
        """How many of its tokens a new prompt may build on."""
        return self._cache.length

    @property
    def draft_room(self) -> int:
        """How many guesses may go with the next token, with no change to the logits of any."""
        length = len(self.ids) + 1
        limits = [self.context, length + _DRAFT_ROWS - 1]
        # When a sequence becomes long, LongRoPE turns all its keys anew, so no guess may make it so.
        limits += [
            rope.long_after for rope in self.decoder.ropes if rope.long_after and not rope.is_long(length)
        ]
        return min(limits) - length

    def feed(self, ids: Sequence[int]) -> np.ndarray:
        """Append the tokens, and return the logits after the last, f32 [vocabulary]."""
        return self._run(ids, every_row=False)[0]

    def feed_all(self, ids: Sequence[int]) -> np.ndarray:
        """Append the tokens, and return the logits after each, f32 [T, vocabulary]."""
        return self._run(ids, every_row=True)

    def feed_prompt(self, ids: Sequence[int]) -> np.ndarray:
        """Feed the part of a prompt that the cache lacks."""
        logits = self.feed(ids)
        self._cache.take_snapshot()  # The next prompt is likely to part from this one near its end.
        return logits

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        del self.ids[self._checked_length(length) :]
        self._cache.cut(length)

    def copy(self, length: int | None = None) -> "State":
        """Make a state with a cache of its own, which holds the first `length` tokens, or all."""
        length = len(self.ids) if length is None else self._checked_length(length)
        twin = State(self.decoder, self._embedding, self.context, self._backend)
        twin.ids, twin._rope_length = self.ids[:length], self._rope_length
        twin._cache = self._cache.copy(length)
        return twin

    def __copy__(self) -> "State":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "State":
        return self.copy()

    def passes(self, ids: list[int], position: int, every_row: bool = False) -> Iterator[ForwardPass]:
        """Plan how to append tokens at `position`. Unless `every_row`, only the last token needs logits."""
        length = position + len(ids)
        self._cache.reserve(length)
        while ids:
            # The last token goes alone, so that no block has to run the head.
            count = len(ids) if every_row else len(ids) - 1
            count = 1 if count <= _FEW else min(count, BLOCKS[self._backend])
            program = self.decoder.logits if every_row or count == 1 else self.decoder.prefill
            yield ForwardPass(program, self._inputs(ids[:count], position, length), ids[:count])
            ids, position = ids[count:], position + count

    def _inputs(self, ids: list[int], position: int, length: int) -> tuple[Any, ...]:
        rows = _padded(len(ids))
        x = np.zeros((rows, self._config.hidden), F32)
        x[: len(ids)] = self._embedded(ids)
        positions = np.arange(position, position + rows)
        angles = [rope.rows(positions, length) for rope in self.decoder.ropes]
        out = self._logits if rows == 1 else None
        return x, angles, self._cache.inputs(position, rows), out

    def _run(self, ids: Sequence[int], every_row: bool) -> np.ndarray:
        tokens = self._checked_tokens(ids)
        length = len(self.ids) + len(tokens)
        if any(rope.is_long(length) != rope.is_long(self._rope_length) for rope in self.decoder.ropes):
            self._cache.cut(0)
        self._rope_length = length
        sound = self._cache.length
        try:
            return self._fill(self.ids + tokens, wanted=len(tokens) if every_row else 1)
        except NonFiniteError:
            self._cache.cut(sound)  # A NaN can spoil even the tokens before it in its block.
            raise
        except DeviceError:
            self._drop_cache()  # It may have gone with the device.
            raise

    def _fill(self, sequence: list[int], wanted: int) -> np.ndarray:
        """Bring the cache up to `sequence`, and return the logits after its last `wanted` tokens."""
        start, first_wanted = self._cache.length, len(sequence) - wanted
        logits = np.empty((wanted, self._config.vocabulary), F32)
        for forward in self.passes(sequence[start:], start, every_row=wanted > 1):
            result = forward.program(*forward.inputs)
            position, end = self._cache.length, self._cache.length + len(forward.ids)
            if end > first_wanted:
                first = max(position, first_wanted)
                rows = logits[first - first_wanted : end - first_wanted]
                rows[...] = result[first - position : end - position].numpy()
                _check_finite(rows)
            self.ids += sequence[len(self.ids) : end]
            self._cache.advance(len(forward.ids))
            if self.progress and len(sequence) - start > BLOCKS[self._backend]:
                self.progress(end - start, len(sequence) - start)
        return logits

    def _checked_tokens(self, ids: Sequence[int]) -> list[int]:
        if not (tokens := as_ids(ids)):
            raise IronValueError("there must be at least one token")
        if max(tokens) >= self._config.vocabulary:
            raise IronValueError(f"there is no token {max(tokens)}: the model has {self._config.vocabulary}")
        if len(self.ids) + len(tokens) > self.context:
            raise context_error(f"there would be {len(self.ids) + len(tokens)} tokens", self.context)
        return tokens

    def _checked_length(self, length: int) -> int:
        if not 0 <= integer(length, "length") <= len(self.ids):
            raise IronValueError(f"length must be from 0 to {len(self.ids)}, but is {length}")
        return length

    def _embedded(self, ids: list[int]) -> np.ndarray:
        return np.multiply(self._embedding(ids), self._config.embedding_scale, dtype=F32)

    def _drop_cache(self) -> None:
        # The cache may hold only the first of `ids`. The next feed computes the others anew.
        self._cache = Cache(self.decoder.tracks, self.context, BLOCKS[self._backend])
        # Every token's logits go here, so that none needs a new buffer on the device.
        self._logits = Array.zeros((1, self._config.vocabulary), "bf16")


def _padded(tokens: int) -> int:
    if tokens == 1:
        return 1
    return round_up(tokens, _SMALL_GRANULE if tokens <= _LARGE_GRANULE else _LARGE_GRANULE)


def _check_finite(logits: np.ndarray) -> None:
    if not np.isfinite(logits).all():
        raise NonFiniteError("the logits are not finite: the weights may be damaged, or a value overflowed")
