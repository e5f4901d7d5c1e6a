"""A KV cache, and how tokens are cut into the calls that fill it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from iron.errors import IronValueError, NonFiniteError
from iron.formats import QuantizedWeight
from iron.formats.dtypes import DTYPES, F32
from iron.formats.packing import round_up
from iron.llm.decoder import Decoder
from iron.llm.tokens import as_ids, context_error
from iron.llm.weights import Matrix
from iron.program import Array, Program

# Tokens in one call of prefill. The NPU switches images twice a layer, and a processor's caches are small.
BLOCKS = {"npu": 1024, "sim": 1024, "cpu": 256}
_GRANULE = 16  # a block is padded to this, or beyond 64 to four times this, since each size is recorded
_FEW = 3  # up to so many tokens, reading the weights for each costs less than a block
_FIRST_CAPACITY = 4096  # positions. It doubles as needed, and each size is recorded
_ARRAY_BYTES = 1 << 30


class Call(NamedTuple):
    program: Program
    inputs: tuple[Any, ...]
    ids: list[int]


class State:
    """The tokens so far, with their keys and values. One thread may use it at a time."""

    def __init__(self, decoder: Decoder, embedding: Matrix, context: int, backend: str) -> None:
        self.ids: list[int] = []
        self.context = context
        self.progress: Callable[[int, int], None] | None = None  # is told (done, total) of a long prompt
        self._decoder, self._embedding, self._config = decoder, embedding, decoder.config
        self._block = BLOCKS[backend]
        self._cache: list[Array] = []
        self._logits = Array.zeros(
            (1, self._config.vocabulary), "bf16"
        )  # so that no token needs a new buffer
        self._capacity, self._length = 0, 0  # LongRoPE chose its factors for that length

    def feed(self, ids: Sequence[int]) -> np.ndarray:
        """Appends the tokens, and returns the logits after the last, f32 [vocabulary]."""
        *_, last = self._run(ids, every_row=False)
        return last[0]

    def feed_all(self, ids: Sequence[int]) -> np.ndarray:
        """The same, with the logits after each token, f32 [T, vocabulary]."""
        tokens = self._checked(ids)
        logits, done = np.empty((len(tokens), self._config.vocabulary), F32), 0
        for rows in self._run(tokens, every_row=True):
            logits[done : done + len(rows)] = rows
            done += len(rows)
        return logits

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        if not 0 <= length <= len(self.ids):
            raise IronValueError(f"length must be from 0 to {len(self.ids)}, but is {length}")
        del self.ids[length:]

    def calls(self, ids: list[int], position: int, every_row: bool = False) -> Iterator[Call]:
        """Those that append these tokens at `position`. Unless `every_row`, only the last gives logits."""
        decoder, length = self._decoder, position + len(ids)
        self._reserve(length)
        while ids:
            count = min(self._block, len(ids) - (not every_row))
            count, rows = (
                (1, 1) if count <= _FEW else (count, round_up(count, _GRANULE * (4 if count > 64 else 1)))
            )
            x = np.zeros((rows, self._config.hidden), F32)
            x[:count] = self._embedded(ids[:count])
            angles = [rope.rows(np.arange(position, position + rows), length) for rope in decoder.ropes]
            program = decoder.logits if every_row or count == 1 else decoder.prefill
            yield Call(
                program, (x, position, angles, self._cache, self._logits if count == 1 else None), ids[:count]
            )
            ids, position = ids[count:], position + count

    def _checked(self, ids: Sequence[int]) -> list[int]:
        if not (tokens := as_ids(ids)):
            raise IronValueError("there must be at least one token")
        if max(tokens) >= self._config.vocabulary:
            raise IronValueError(f"there is no token {max(tokens)}: the model has {self._config.vocabulary}")
        if len(self.ids) + len(tokens) > self.context:
            raise context_error(f"there would be {len(self.ids) + len(tokens)} tokens", self.context)
        return tokens

    def _run(self, ids: Sequence[int], every_row: bool) -> Iterator[np.ndarray]:
        tokens = self._checked(ids)
        length, stale = len(self.ids) + len(tokens), []
        if any(rope.is_long(length) != rope.is_long(self._length) for rope in self._decoder.ropes):
            stale, self.ids = self.ids, []  # their keys were turned by the other factors
        self._length, start = length, len(self.ids)
        for program, inputs, taken in self.calls(stale + tokens, start, every_row):
            result = program(*inputs)
            old = max(len(stale) - len(self.ids), 0)
            if result is not None and (every_row or len(self.ids) + len(taken) == length):
                yield _finite(result[min(old, len(taken)) : len(taken)].numpy().astype(F32))
            self.ids += taken
            if self.progress and length - start > self._block:
                self.progress(len(self.ids) - start, length - start)

    def _embedded(self, ids: list[int]) -> np.ndarray:
        table = self._embedding
        rows = (
            table.take_rows(np.array(ids)).dequantize(F32)
            if isinstance(table, QuantizedWeight)
            else table[ids]
        )
        return np.multiply(rows, self._config.embedding_scale, dtype=F32)

    def _reserve(self, length: int) -> None:
        if length <= self._capacity:
            return
        c, dtype = self._config, DTYPES[self._decoder.kv]
        capacity = min(max(_FIRST_CAPACITY, 1 << (length - 1).bit_length()), self.context)
        shape = (2, capacity + 4 * _GRANULE, c.kv_heads, c.head_size)  # with room for a block's padding
        step = max(_ARRAY_BYTES // (int(np.prod(shape)) * dtype.itemsize), 1)
        cache = [Array.zeros((min(step, c.layers - at), *shape), dtype) for at in range(0, c.layers, step)]
        held = slice(len(self.ids))
        for old, new in zip(_layers(self._cache), _layers(cache), strict=False):
            new[:, held] = old[:, held]
        self._cache, self._capacity = cache, capacity


def _layers(cache: list[Array]) -> Iterator[Array]:
    return (layer for array in cache for layer in array)


def _finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise NonFiniteError("the logits are not finite: the weights may be damaged, or a value overflowed")
    return logits
