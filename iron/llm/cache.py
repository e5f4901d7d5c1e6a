"""What a decoder's layers remember of the tokens so far, and how that is cut back.

A layer with a window keeps only its latest positions, which slide to the front when its rows run out, and a
recurrent layer keeps only its latest state. So the cache keeps a few snapshots of such layers.
To go far back it restores one, and the rest is computed anew.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from iron.formats.dtypes import F32
from iron.program import Array

PADDING = 64  # A block is padded by fewer rows than this, and those are written too.
SNAPSHOT_BYTES = 256 << 20  # Only the newest snapshot is kept whatever its size.
_MOST_SNAPSHOTS = 16
_SNAPSHOT_PERIOD = 2048  # This bounds what a cut in the middle of a long text must compute anew.
_FIRST_CAPACITY = 4096  # Each size of cache is traced once, so there are few sizes.
_ARRAY_BYTES = 1 << 30
_SPARE = 64  # A cut of up to so many tokens never needs a snapshot of a window.
_ALIGNMENT = 256  # Attention sums keys in blocks, so a slide by whole blocks changes no bit of its result.
# A convolution's rows are wide and read only briefly. So there is room for a block only while one is fed.
_HISTORY_ROWS, _HISTORY_SPARE = 128, 16


class Track(NamedTuple):
    """A layer keeps this for each position, in an Array [parts, positions, *shape]."""

    parts: int  # Keys and values are 2.
    shape: tuple[int, ...]
    dtype: np.dtype
    reach: int | None  # A token reads so many positions before its own, or else all.
    is_history: bool = False  # A convolution reads zeros before the first token.


class TrackInput(NamedTuple):
    """A program gets this for each Track."""

    arrays: list[Array]  # Each holds some layers.
    start: int  # The first token of the pass goes in this row.


class CacheInput(NamedTuple):
    """A program gets all of this."""

    tracks: list[TrackInput]
    state: Array | None  # This has the recurrent layers' states before the pass.
    next_state: Array | None  # The pass writes them here, so that one that fails spoils nothing.
    tokens: int  # The rows after so many are padding.

    def last_token(self) -> "CacheInput":
        """Give the input of a further pass over the last of these tokens."""
        tracks = [TrackInput(arrays, start + self.tokens - 1) for arrays, start in self.tracks]
        return self._replace(tracks=tracks, tokens=1)


class CacheLayout(NamedTuple):
    tracks: Mapping[Track, int]  # This counts the layers of each.
    state: tuple[int, ...] | None  # This is the shape of all recurrent layers' states, in f32.


class _SavedRows(NamedTuple):
    """This is a copy of some positions of each layer."""

    first: int
    layers: list[np.ndarray]


class _CacheSnapshot(NamedTuple):
    """From this, the cache can go on after any number of tokens from `earliest` to `length`."""

    earliest: int
    length: int
    windows: list[_SavedRows]
    state: np.ndarray | None

    @property
    def nbytes(self) -> int:
        rows = sum(layer.nbytes for held in self.windows for layer in held.layers)
        return rows if self.state is None else rows + self.state.nbytes


class _Rows:
    """These are the Arrays of all layers with one Track. Row 0 holds position `first`."""

    def __init__(self, track: Track, layers: int, context: int, block: int) -> None:
        self.track, self._layers = track, layers
        self.arrays: list[Array] = []
        self._reach = track.reach or 0
        self._zeros = self._reach if track.is_history else 0  # So many rows come before position 0.
        self.first, self._capacity = -self._zeros, 0
        self._spare, self._alignment = (_HISTORY_SPARE, 1) if track.is_history else (_SPARE, _ALIGNMENT)
        self._most = context
        if track.is_history:
            self._most = _HISTORY_ROWS
        elif track.reach is not None:
            self._most = min(context, track.reach + _SPARE + _ALIGNMENT + block)
        self.slides = track.is_history or self._most < context

    def layers(self) -> Iterator[Array]:
        return chain(*self.arrays)

    def reserve(self, length: int, held: int) -> None:
        """Make room for a sequence of `length`, and keep its first `held` tokens."""
        capacity = min(max(_FIRST_CAPACITY, 1 << (length - 1).bit_length()), self._most)
        if capacity <= self._capacity:
            return
        arrays = self._new_arrays(capacity)
        for old, new in zip(self.layers(), chain(*arrays), strict=False):
            new[:, : held - self.first] = old[:, : held - self.first]
        self.arrays, self._capacity = arrays, capacity

    def has_room(self, position: int, count: int) -> bool:
        is_full = position + count - self.first > self._zeros + self._capacity + PADDING
        return not is_full and self._capacity == self._capacity_for(count)

    def make_room(self, count: int, held: _SavedRows) -> None:
        """Keep only what is `held`, at the front, before a pass of `count` rows."""
        if (capacity := self._capacity_for(count)) != self._capacity:
            self.arrays, self._capacity = self._new_arrays(capacity), capacity
        self.restore(held)

    def _capacity_for(self, count: int) -> int:
        return max(count, _HISTORY_ROWS) if self.track.is_history else self._capacity

    def _new_arrays(self, capacity: int) -> list[Array]:
        shape = (self.track.parts, self._zeros + capacity + PADDING, *self.track.shape)
        each = max(_ARRAY_BYTES // (math.prod(shape) * self.track.dtype.itemsize), 1)
        counts = [min(each, self._layers - done) for done in range(0, self._layers, each)]
        return [Array.zeros((count, *shape), self.track.dtype) for count in counts]

    def earliest(self, first: int) -> int:
        """Give the fewest tokens after which rows that begin at position `first` can go on."""
        return first + self._reach if first > -self._zeros else 0

    def first_needed(self, length: int) -> int:
        oldest = length - self._reach - self._spare
        return max(oldest - oldest % self._alignment, self.first)

    def save(self, length: int) -> _SavedRows:
        """Copy what the tokens after `length` others will need."""
        first = self.first_needed(length)
        rows = slice(first - self.first, length - self.first)
        return _SavedRows(
            first, [np.stack([part[rows].numpy() for part in layer]) for layer in self.layers()]
        )

    def before_any_token(self) -> _SavedRows:
        zeros = np.zeros((self.track.parts, self._zeros, *self.track.shape), self.track.dtype)
        return _SavedRows(-self._zeros, [zeros] * self._layers)

    def restore(self, held: _SavedRows) -> None:
        self.first = held.first
        for layer, saved in zip(self.layers(), held.layers, strict=False):
            for part, values in zip(layer, saved, strict=True):
                count = min(len(part), len(values))  # A copy that was cut short may have fewer rows.
                part[:count] = values[:count]


class DecoderCache:
    """It holds `length` tokens. No pass has over `block` rows."""

    def __init__(self, layout: CacheLayout, context: int, block: int) -> None:
        self.length = 0
        self._settings = layout, context, block
        self._all = [_Rows(track, layers, context, block) for track, layers in layout.tracks.items()]
        self._windows = [rows for rows in self._all if rows.slides]
        self._snapshots: list[_CacheSnapshot] = []  # The shortest is first.
        self._states = [Array.zeros(layout.state, F32) for _ in range(2)] if layout.state else []

    @property
    def nbytes(self) -> int:
        arrays = sum(array.nbytes for rows in self._all for array in rows.arrays)
        return (
            arrays + sum(each.nbytes for each in self._states) + sum(each.nbytes for each in self._snapshots)
        )

    @property
    def is_recurrent(self) -> bool:
        return bool(self._states)

    def reserve(self, length: int) -> None:
        for rows in self._all:
            rows.reserve(length, self.length)

    def inputs(self, position: int, count: int, tokens: int) -> CacheInput:
        """Make room for a pass of `count` rows from `position`, which is `length` but for a cost."""
        for rows in self._windows:
            if not rows.has_room(position, count):
                is_real = position == self.length
                held = rows.save(position) if is_real else _SavedRows(rows.first_needed(position), [])
                with self._emptied_on_failure():
                    rows.make_room(count, held)
        state, next_state = self._states or (None, None)
        tracks = [TrackInput(rows.arrays, position - rows.first) for rows in self._all]
        return CacheInput(tracks, state, next_state, tokens)

    def advance(self, count: int) -> None:
        """Count the tokens of a pass that has succeeded."""
        if not count:
            return
        self.length, self._states = self.length + count, self._states[::-1]
        if self.length % _SNAPSHOT_PERIOD < count:
            self.take_snapshot()

    def take_snapshot(self) -> None:
        """Make it cheap to come back to here."""
        if not (self.length and (self._windows or self._states)):
            return
        kept = [snapshot for snapshot in self._snapshots if snapshot.length < self.length]
        kept.append(self._snapshot_at(self.length))
        while len(kept) > 1 and (
            len(kept) > _MOST_SNAPSHOTS or sum(each.nbytes for each in kept) > SNAPSHOT_BYTES
        ):
            # The one that spares the fewest tokens goes.
            gaps = [after - before for before, after in pairwise([0, *(each.length for each in kept[:-1])])]
            del kept[gaps.index(min(gaps))]
        self._snapshots = kept

    def cut(self, length: int) -> None:
        """Hold at most `length` tokens: as many of them as can be had without computing."""
        if length >= self.length:
            return
        self._snapshots = self._snapshots_within(length)
        if self._can_go_on_after(length):
            self.length = length
        else:
            self._go_back_to(self._snapshots[-1] if self._snapshots else None)

    def copy(self, length: int) -> "DecoderCache":
        """Make a cache of its own with what `cut` would leave."""
        length, twin = min(length, self.length), DecoderCache(*self._settings)
        twin._snapshots = self._snapshots_within(length)
        if length and self._can_go_on_after(length):
            source = self._snapshot_at(length)
        elif twin._snapshots:
            source = twin._snapshots[-1]
        else:
            return twin
        twin.reserve(source.length)
        for old, new in zip(self._all, twin._all, strict=True):
            if not old.slides:
                for old_layer, new_layer in zip(old.layers(), new.layers(), strict=True):
                    new_layer[:, : source.length] = old_layer[:, : source.length]
        twin._go_back_to(source)
        return twin

    def _can_go_on_after(self, length: int) -> bool:
        if self._states:
            return length == self.length
        return all(rows.earliest(rows.first) <= length for rows in self._windows)

    def _snapshot_at(self, length: int) -> _CacheSnapshot:
        windows = [rows.save(length) for rows in self._windows]
        if self._states:
            return _CacheSnapshot(length, length, windows, self._states[0].numpy())
        firsts = [rows.earliest(held.first) for rows, held in zip(self._windows, windows, strict=True)]
        return _CacheSnapshot(max(firsts, default=0), length, windows, None)

    def _snapshots_within(self, length: int) -> list[_CacheSnapshot]:
        usable = [snapshot for snapshot in self._snapshots if snapshot.earliest <= length]
        return [snapshot._replace(length=min(snapshot.length, length)) for snapshot in usable]

    def _go_back_to(self, snapshot: _CacheSnapshot | None) -> None:
        with self._emptied_on_failure():
            if snapshot is None:
                self._empty()
                return
            for rows, held in zip(self._windows, snapshot.windows, strict=True):
                rows.restore(held)
            if snapshot.state is not None:
                self._states[0][...] = snapshot.state
            self.length = snapshot.length

    def _empty(self) -> None:
        self.length, self._snapshots = 0, []
        for rows in self._windows:
            rows.restore(rows.before_any_token())
        if self._states:
            self._states[0][...] = 0.0

    @contextmanager
    def _emptied_on_failure(self) -> Iterator[None]:
        """If Ctrl-C leaves rows half moved, all tokens are computed anew."""
        try:
            yield
        except BaseException:
            self._empty()
            raise
