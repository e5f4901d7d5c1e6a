"""The tokens so far, and their KV cache."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from iron.checkpoints.tables import Table
from iron.errors import DeviceError, IronValueError, NonFiniteError
from iron.formats.checks import integer
from iron.formats.dtypes import F32
from iron.llm.cache import CacheInput, DecoderCache
from iron.llm.decoder import Decoder
from iron.llm.passes import BLOCKS, MOST_SHORT, Feed, PassSize, cut_passes
from iron.llm.routing import RoutedProgram
from iron.llm.tokens import as_ids, context_error
from iron.program import Array, Program

_SAMPLE_TOKENS = 17  # They make the smallest block, and a single token.
# A template may drop the last few tokens of a prompt, such as "<think>", from the next turn on. A recurrent
# state cannot be cut back, so its snapshot is taken so many tokens before the end.
_PROMPT_TAIL = 8


class ForwardPass(NamedTuple):
    """One call of one of the decoder's programs, which appends `ids` to the cache."""

    program: Program | RoutedProgram
    inputs: tuple[Any, ...]
    ids: list[int]
    is_block: bool
    skipped: int = 0  # So many of `ids` were only in the block before it, and get no logits.


class State:
    """The tokens so far, with their keys and values. One thread may use it at a time."""

    def __init__(self, decoder: Decoder, embedding: Table, context: int, backend: str) -> None:
        self.ids: list[int] = []
        self.context = context
        self.decoder = decoder
        self.progress: Callable[[int, int], None] | None = None  # It is told (done, total) of a long prompt.
        self._embedding, self._config, self._backend = embedding, decoder.config, backend
        self._rope_length = 0  # LongRoPE chose the cached keys' factors for a sequence of this length.
        self._in_blocks = 0  # So many tokens at the start of the cache were fed in blocks.
        self._drop_cache()

    @property
    def nbytes(self) -> int:
        """The size of the cache, with the positions that are still free."""
        return self._cache.nbytes

    @property
    def reusable(self) -> int:
        """How many of its tokens a new prompt may build on: those whose keys are as a prompt's would be."""
        return self._cache.length if self._backend == "cpu" else min(self._in_blocks, self._cache.length)

    @property
    def draft_room(self) -> int:
        """How many guesses may go with the next token, with no change to the logits of any."""
        length = len(self.ids) + 1
        # A recurrent state cannot take a guess back, and each guess would read experts of its own.
        if self._turns_keys_anew(length) or self._cache.is_recurrent or self.decoder.network.routed:
            return 0
        limits = [self.context, length + MOST_SHORT - 1]
        # When a sequence becomes long, LongRoPE turns all its keys anew, so no guess may make it so.
        limits += [
            rope.long_after for rope in self.decoder.ropes if rope.long_after and not rope.is_long(length)
        ]
        return min(limits) - length

    def feed(self, ids: Sequence[int]) -> np.ndarray:
        """Append the tokens, and return the logits after the last, f32 [vocabulary]."""
        return self._run(ids, "last")[0]

    def feed_all(self, ids: Sequence[int]) -> np.ndarray:
        """Append the tokens, and return the logits after each, f32 [T, vocabulary].

        Up to 8 tokens are one pass over the weights, and get the very logits that they would one at a time.
        """
        return self._run(ids, "all")

    def feed_prompt(self, ids: Sequence[int]) -> np.ndarray:
        """Feed the part of a prompt that the cache lacks. The logits do not depend on where that begins."""
        logits = self._run(ids, "prompt")[0]
        if not self._cache.is_recurrent:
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
        twin._cache, twin._in_blocks = self._cache.copy(length), self._in_blocks
        return twin

    def __copy__(self) -> "State":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "State":
        return self.copy()

    def passes(
        self, ids: list[int], position: int, feed: Feed = "last", narrow: bool = True
    ) -> Iterator[ForwardPass]:
        """Plan how to append tokens at `position`. Without `narrow`, every block is cut as a long one is."""
        length, decoder = position + len(ids), self.decoder
        self._cache.reserve(length)
        for cut in self._cuts(len(ids), position, feed, narrow):
            tokens, ids = ids[: cut.tokens], ids[cut.tokens :]
            program = decoder.logits if cut.has_logits else decoder.prefill
            if cut.is_narrow and decoder.narrow_prefill:
                program = decoder.narrow_prefill
            x, angles = self._padded(tokens, cut.rows), self._angles(position, cut.rows, length)
            cache = self._cache.inputs(position, cut.rows, cut.tokens)
            out = self._logits if cut.rows == 1 else None
            if decoder.finish and not cut.has_logits:
                out = self._stream
            position += cut.tokens
            # Tokens count as appended only once the last of them has its logits.
            yield ForwardPass(
                program, (x, angles, cache, out), [] if cut.is_finished else tokens, cut.is_block
            )
            if cut.is_finished:
                yield self._finishing_pass(tokens, cache, position, length)

    def _finishing_pass(self, ids: list[int], cache: CacheInput, end: int, length: int) -> ForwardPass:
        decoder = self.decoder
        assert decoder.finish is not None
        inputs = (
            self._embedded(ids[-1:]),
            self._angles(end - 1, 1, length),
            cache.last_token(),
            self._logits,
        )
        if self._backend != "cpu":
            decoder.finish_on_decodings_image(*inputs)
        return ForwardPass(decoder.finish, (*inputs, self._stream), ids, is_block=False, skipped=len(ids) - 1)

    def _cuts(self, tokens: int, position: int, feed: Feed, narrow: bool = True) -> Iterator[PassSize]:
        tail = _PROMPT_TAIL if feed == "prompt" and self._cache.is_recurrent else 0
        decoder, target = self.decoder, self.decoder.rope.target
        start = position if narrow and decoder.narrow_prefill else None
        abilities = decoder.shares_cores, decoder.finish is not None
        return cut_passes(tokens, feed, self._config, self._backend, target, tail, start, *abilities)

    def _run(self, ids: Sequence[int], feed: Feed) -> np.ndarray:
        tokens = self._checked_tokens(ids)
        self._verify_once(len(tokens), feed)
        self._check_weights_once(tokens, feed)
        length = len(self.ids) + len(tokens)
        if self._turns_keys_anew(length):
            self._cache.cut(0)
        self._rope_length = length
        sound = self._cache.length
        try:
            return self._fill(self.ids + tokens, feed, wanted=len(tokens) if feed == "all" else 1)
        except NonFiniteError:
            self._cache.cut(sound)  # A NaN can spoil even the tokens before it in its block.
            raise
        except DeviceError:
            self._drop_cache()  # It may have gone with the device.
            raise

    def _verify_once(self, tokens: int, feed: Feed) -> None:
        """Before the first feed of each kind on the NPU, check a short one against cpu, in another state."""
        if self.decoder.backend != "npu":
            return
        cuts = self._cuts(tokens, self._cache.length, feed)
        narrow = all(cut.is_narrow or cut.has_logits for cut in cuts)
        if feed != "all" or tokens == 1:
            self._verify(_SAMPLE_TOKENS, "prompt", narrow)
        if feed != "prompt" and tokens > 1:  # These may be passes of several rows, each with its logits.
            self._verify(_SAMPLE_TOKENS - 1 if feed == "all" and tokens > MOST_SHORT else 2, "all", True)

    def _verify(self, count: int, kind: Feed, narrow: bool) -> None:
        if (count, kind, narrow) in self.decoder.verified or self.decoder.backend != "npu":
            return
        ids = np.linspace(0, self._config.vocabulary - 1, min(count, self.context), dtype=int).tolist()
        other = State(self.decoder, self._embedding, self.context, "npu")
        passes = other.passes(ids, 0, kind, narrow)
        if kind == "prompt":  # A decoded token follows it.
            passes = chain(other.passes(ids[:-1], 0, kind, narrow), other.passes(ids[-1:], len(ids) - 1))
        for forward in passes:
            if forward.program.verify(*forward.inputs):
                forward.program(*forward.inputs)
            other._cache.advance(len(forward.ids))
        if self.decoder.backend == "npu":
            self.decoder.verified.add((count, kind, narrow))

    def _turns_keys_anew(self, length: int) -> bool:
        return any(rope.is_long(length) != rope.is_long(self._rope_length) for rope in self.decoder.ropes)

    def _fill(self, sequence: list[int], feed: Feed, wanted: int) -> np.ndarray:
        """Bring the cache up to `sequence`, and return the logits after its last `wanted` tokens."""
        start, first_wanted = self._cache.length, len(sequence) - wanted
        logits = np.empty((wanted, self._config.vocabulary), F32)
        self._in_blocks = min(self._in_blocks, start)
        tail_start = max(len(sequence) - _PROMPT_TAIL, start)
        if feed == "all" and wanted == 1:
            feed = "last"  # Tokens that are fed once more need no logits.
        for forward in self.passes(sequence[start:], start, feed):
            if (
                feed == "prompt"
                and self._cache.is_recurrent
                and self._cache.length == tail_start
                and not forward.skipped
            ):
                self._cache.take_snapshot()
            result = forward.program(*forward.inputs)
            if not forward.ids:  # It is a block whose last token is yet to be finished.
                continue
            position, end = self._cache.length, self._cache.length + len(forward.ids)
            if end > first_wanted:
                first, row_zero = max(position, first_wanted), position + forward.skipped
                rows = logits[first - first_wanted : end - first_wanted]
                rows[...] = result[first - row_zero : end - row_zero].numpy()
                _check_finite(rows)
            self.ids += sequence[len(self.ids) : end]
            self._cache.advance(len(forward.ids))
            if self._in_blocks == position:
                self._in_blocks = end if forward.is_block else position + forward.skipped
            if self.progress and len(sequence) - start > BLOCKS[self._backend]:
                self.progress(end - start, len(sequence) - start)
        return logits

    def _check_weights_once(self, tokens: list[int], feed: Feed) -> None:
        """Block floats saturate what is not finite. So damaged weights would show only in a decoded token."""
        if not self.decoder.may_hide_damage or self._backend == "cpu":
            return
        if next(self._cuts(len(tokens), self._cache.length, feed)).is_block:
            State(self.decoder, self._embedding, self.context, self._backend).feed(tokens[-1:])
            self.decoder.may_hide_damage = False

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

    def _padded(self, ids: list[int], rows: int) -> np.ndarray:
        embedded = self._embedded(ids)
        x = np.zeros((rows, embedded.shape[1]), F32)
        x[: len(ids)] = embedded
        return x

    def _angles(self, position: int, rows: int, length: int) -> list[Any]:
        return [rope.rows(np.arange(position, position + rows), length) for rope in self.decoder.ropes]

    def _drop_cache(self) -> None:
        # The cache may hold only the first of `ids`. The next feed computes the others anew.
        self._cache = DecoderCache(self.decoder.layout, self.context, BLOCKS[self._backend])
        # Every token's logits go here, so that none needs a new buffer on the device.
        self._logits = Array.zeros((1, self._config.vocabulary), "f32")
        self._stream = Array.zeros((1, self._config.hidden), "f32")  # A block leaves its last token's here.


def _check_finite(logits: np.ndarray) -> None:
    if not np.isfinite(logits).all():
        raise NonFiniteError("the logits are not finite: the weights may be damaged, or a value overflowed")
