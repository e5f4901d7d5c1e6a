"""What a back end runs: steps of the cores and of the host, in turn, on views of a few stores of bytes."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from iron.backends.buffers import Resident, Variable
from iron.dataflow import Design
from iron.dataflow.expression import Int, evaluate, same
from iron.dataflow.query import written_arguments
from iron.tensors import as_bytes

BYTE = np.dtype(np.uint8)


class Role(enum.Enum):
    INPUT = enum.auto()  # a NumPy array of this call
    OUTPUT = enum.auto()  # the same, but what it holds at first does not matter
    SCRATCH = enum.auto()
    CONSTANT = enum.auto()  # a Resident
    STATE = enum.auto()  # a Variable


@dataclass(eq=False)
class Store:
    """Without a `buffer`, and unless it is scratch, each call brings its own."""

    role: Role
    nbytes: int
    buffer: Resident | Variable | None = None


@dataclass(frozen=True, eq=False)
class View:
    """As a NumPy array is of its memory. The offset and the strides are in bytes."""

    store: Store
    offset: Int
    shape: tuple[Any, ...]  # of Ints, which are nearly always ints
    strides: tuple[int, ...]
    dtype: np.dtype

    @staticmethod
    def of(store: Store, offset: Int = 0, nbytes: Int | None = None) -> "View":
        return View(store, offset, (store.nbytes if nbytes is None else nbytes,), (1,), BYTE)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def span(self) -> Int:
        """From its first byte to just after its last."""
        if same(self.size, 0):
            return 0
        span: Int = self.itemsize + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        return span

    @property
    def is_contiguous(self) -> bool:
        expected: Int = self.itemsize
        for count, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if not same(count, 1) and not same(stride, expected):
                return same(self.size, 0)
            expected = expected * count
        return True

    def bounds(self, values: Sequence[int] = ()) -> tuple[int, int]:
        start = evaluate(self.offset, values)
        return start, start + max(evaluate(self.span, values), 0)

    def over(self, memory: np.ndarray, values: Sequence[int] = (), origin: int = 0) -> np.ndarray:
        """As an array, given its store's bytes from `origin` on."""
        shape = [evaluate(count, values) for count in self.shape]
        if 0 in shape:
            return np.empty(shape, self.dtype)
        offset = evaluate(self.offset, values) - origin
        return np.ndarray(shape, self.dtype, as_bytes(memory), offset, self.strides)


class Cores(NamedTuple):
    """A design, with a contiguous view for each argument. Beyond its view, an argument is padding."""

    design: Design
    views: tuple[View, ...]

    @property
    def outputs(self) -> tuple[View, ...]:
        return tuple(self.views[i] for i in sorted(written_arguments(self.design.sequence)))

    @property
    def inputs(self) -> tuple[View, ...]:
        written = written_arguments(self.design.sequence)
        return tuple(view for i, view in enumerate(self.views) if i not in written)


class Host(NamedTuple):
    """`function(*inputs, *outputs)`, on NumPy arrays. `designs` are those that it dispatches by itself."""

    function: Callable[..., None]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    designs: tuple[Design, ...] = ()

    @property
    def views(self) -> tuple[View, ...]:
        return self.inputs + self.outputs


def copy(source: np.ndarray, to: np.ndarray) -> None:
    """`cpu` has native code for this function of a host step, and for the next."""
    to[...] = source


def take(source: np.ndarray, indices: np.ndarray, to: np.ndarray) -> None:
    """Along the last axis, which is contiguous. A negative index gives zero."""
    to[...] = source[..., indices]
    to[..., indices < 0] = 0


Step = Cores | Host


class Schedule(NamedTuple):
    """`arguments` are the stores that a call brings. Every design has passed `check_step`."""

    arguments: tuple[Store, ...]
    steps: tuple[Step, ...]

    def stores(self) -> list[Store]:
        """The arguments, and then the others."""
        return list(dict.fromkeys([*self.arguments, *(v.store for step in self.steps for v in step.views)]))


def reaches(dispatches: Sequence[Cores]) -> dict[Store, int]:
    """The bytes that each store needs, padding included. The views of a dispatch are whole stores."""
    sizes: dict[Store, int] = {}
    for design, views in dispatches:
        for view, nbytes in zip(views, design.sequence.arguments, strict=True):
            sizes[view.store] = max(sizes.get(view.store, view.store.nbytes), evaluate(nbytes, ()))
    return sizes
