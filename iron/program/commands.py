"""The commands of all of a program's steps, as one array that the host writes."""

from collections.abc import Hashable, Sequence

import numpy as np

from iron.backends.schedule import Role, Store, View
from iron.dataflow import Design, Expression
from iron.dataflow.expression import Slots
from iron.dataflow.sequences import WORD, command_words, known
from iron.errors import IronValueError


class Commands:
    def __init__(self) -> None:
        self.store = Store(Role.INPUT, 0)
        self._views: dict[Hashable, View] = {}
        self._words = np.zeros(0, np.int32)
        self._slots, self._varying = Slots(), np.zeros((3, 0), np.int64)

    def add(self, design: Design) -> tuple[View, ...]:
        """The design's last argument, if it has commands. Steps with the same ones share it."""
        if not (words := command_words(design)):
            return ()
        nbytes, start = known(design.sequence.arguments[-1]), self._words.size
        if (key := (nbytes, repr(words))) not in self._views:
            self._views[key] = View.of(self.store, self.store.nbytes, nbytes)
            self.store.nbytes += nbytes
            self._words = np.pad(self._words, (0, nbytes // WORD))
            for offset, word in words.items():
                if isinstance(word, Expression):
                    patch = [[start + offset // WORD], *([n] for n in self._slots.add(word))]
                    self._varying = np.hstack([self._varying, patch])
                else:
                    self._words[start + offset // WORD] = word
        return (self._views[key],)

    def words(self, values: Sequence[int]) -> np.ndarray:
        if not self._varying.size:
            return self._words
        words, (places, constants, slots) = self._words.copy(), self._varying
        words[places] = wide = constants + np.array(self._slots.table(values))[slots]
        if (words[places] != wide).any():
            raise IronValueError(
                f"the int arguments {list(values)} make a command that does not fit an int32"
            )
        return words
