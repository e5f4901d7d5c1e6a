"""The commands of all of a program's steps, as one array that the host writes."""

from collections.abc import Hashable, Sequence

import numpy as np

from iron.backends.schedule import Role, Store, View
from iron.dataflow import Design
from iron.dataflow.device import WORD
from iron.dataflow.expression import Slots
from iron.dataflow.query import command_words, known
from iron.errors import IronValueError


class Commands:
    def __init__(self) -> None:
        self.store = Store(Role.INPUT, 0)
        self._arguments: dict[Design, tuple[View, ...]] = {}
        self._views: dict[Hashable, View] = {}
        self._words = np.zeros(0, np.int32)
        self._slots, self._varying = Slots(), np.zeros((2, 0), np.int64)

    def add(self, design: Design) -> tuple[View, ...]:
        """The design's last argument, if it has commands. Steps with the same ones share it."""
        if design not in self._arguments:
            self._arguments[design] = self._add(design)
        return self._arguments[design]

    def _add(self, design: Design) -> tuple[View, ...]:
        if not (words := command_words(design)):
            return ()
        nbytes, start = known(design.sequence.arguments[-1]), self._words.size
        if (key := (nbytes, repr(words))) not in self._views:
            self._views[key] = View.of(self.store, self.store.nbytes, nbytes)
            self.store.nbytes += nbytes
            self._words = np.pad(self._words, (0, nbytes // WORD))
            patches = []
            for offset, word in words.items():
                self._words[start + offset // WORD], slot = self._slots.add(word)
                patches += [(start + offset // WORD, slot)] * bool(slot)
            self._varying = np.hstack([self._varying, np.array(patches, np.int64).reshape(-1, 2).T])
        return (self._views[key],)

    def words(self, values: Sequence[int]) -> np.ndarray:
        if not self._varying.size:
            return self._words
        words, (places, slots) = self._words.copy(), self._varying
        words[places] = wide = words[places] + np.array(self._slots.table(values))[slots]
        if (words[places] != wide).any():
            raise IronValueError(
                f"the int arguments {list(values)} make a command that does not fit an int32"
            )
        return words
