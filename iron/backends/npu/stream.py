"""A dispatch's instructions: encoded once, and patched for each run's buffers and parameters."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from iron.dataflow import Design, Step, Transfer
from iron.dataflow.checks.transfers import check_shape
from iron.dataflow.expression import Slots
from iron.dataflow.instructions import (
    ARGUMENT_WORD,
    DESCRIPTOR_WORD,
    HEADER_WORDS,
    OFFSET_WORD,
    descriptor,
    encode_steps,
    repeats,
    stream,
)
from iron.dataflow.sequences import bind_step, is_fixed, pattern


class Stream:
    def __init__(self, design: Design) -> None:
        self._target, self._slots = design.image.device.target, Slots()
        steps = design.sequence.steps
        encoded = list(encode_steps(design.image, [s if is_fixed(s) else _blank(s) for s in steps]))
        self._words = np.frombuffer(stream(design.image.device, encoded), "<u4")
        transfers = []
        shapes: dict[Transfer, list[tuple[int, int]]] = defaultdict(list)
        first = HEADER_WORDS
        for step, (_, words) in zip(steps, encoded, strict=True):
            if isinstance(step, Transfer):
                transfers.append((first, step.argument, *self._slots.add(step.offset)))
                if not is_fixed(shape := replace(step, argument=0, offset=0, bd=0, command=())):
                    shapes[shape].append((first + DESCRIPTOR_WORD, first + len(words) - 2))
            first += len(words)
        self._transfers = np.array(transfers, np.int64).reshape(-1, 4).T
        self._shapes = {shape: np.array(places).T for shape, places in shapes.items()}

    @property
    def nbytes(self) -> int:
        return self._words.nbytes

    def words(self, places: Sequence[tuple[int, int]], values: Sequence[int]) -> np.ndarray:
        """`places` has the buffer and the offset of each of the design's arguments."""
        words, table = self._words.copy(), np.array(self._slots.table(values))
        firsts, arguments, offsets, slots = self._transfers
        buffers, starts = np.array(places)[arguments].T
        words[firsts + ARGUMENT_WORD] = buffers
        words[firsts + OFFSET_WORD] = starts + offsets + table[slots]
        for shape, (descriptors, pushes) in self._shapes.items():
            bound = bind_step(shape, values)
            assert isinstance(bound, Transfer)
            check_shape(bound)
            sizes, strides = pattern(bound)
            words[descriptors[:, None] + np.arange(8)] = descriptor(self._target, sizes, strides)
            words[pushes] |= repeats(sizes)
        return words


def _blank(step: Step) -> Transfer:
    """With nothing in the words that are patched."""
    assert isinstance(step, Transfer)
    placed = replace(step, offset=0, command=())
    return placed if is_fixed(placed) else replace(placed, length=4, repeat=1, dims=())
