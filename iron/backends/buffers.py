"""The memory that plans read and write: buffers, the stores that stand for them, and views of stores."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from iron.dataflow.expression import Int, evaluate, same
from iron.tensors import as_bytes

BYTE = np.dtype(np.uint8)


class Resident:
    """Bytes that never change, such as packed weights. A device keeps its copy for as long as this lives."""

    __slots__ = ("__weakref__", "data")

    def __init__(self, data: np.ndarray) -> None:
        data.flags.writeable = False
        self.data = data


class DeviceCopy(Protocol):
    """Holds the bytes of a Variable while they are on a device."""

    def pull(self, variable: "Variable", start: int, stop: int) -> None: ...

    def push(self, variable: "Variable", start: int, stop: int) -> None: ...

    def release(self, variable: "Variable") -> None: ...


class Variable:
    """The bytes of an iron.Array. While it has a device, the device's copy is the true one."""

    __slots__ = ("__weakref__", "data", "device")

    def __init__(self, data: np.ndarray) -> None:
        self.data = data
        self.device: DeviceCopy | None = None

    def pull(self, start: int, stop: int) -> np.ndarray:
        """Bring these bytes of `data` up to date, and return all of it."""
        if (device := self.device) is not None and start < stop:
            device.pull(self, start, stop)
        return self.data

    def push(self, start: int, stop: int) -> None:
        """Send these bytes of `data`, which the host has changed, to the device."""
        if (device := self.device) is not None and start < stop:
            device.push(self, start, stop)

    def take_back(self) -> np.ndarray:
        """Fetch and free the device's copy, so that `data` is the only one."""
        if (device := self.device) is not None:
            self.pull(0, self.data.nbytes)
            device.release(self)
        return self.data


HostBuffer = np.ndarray | Resident | Variable


def on_host(buffer: HostBuffer) -> np.ndarray:
    if isinstance(buffer, np.ndarray):
        return buffer
    return buffer.data if isinstance(buffer, Resident) else buffer.take_back()


class Role(enum.Enum):
    """Says who fills a store, and how long it lasts."""

    INPUT = enum.auto()  # a NumPy array of this call
    OUTPUT = enum.auto()  # the same, but what it holds at first does not matter
    SCRATCH = enum.auto()
    CONSTANT = enum.auto()  # a Resident
    STATE = enum.auto()  # a Variable


@dataclass(eq=False)
class Store:
    """The bytes of one array of a plan. Unless it has a `buffer` or is scratch, each call brings them."""

    role: Role
    nbytes: int
    buffer: Resident | Variable | None = None


@dataclass(frozen=True, eq=False)
class View:
    """A strided part of a store. The offset and the strides are in bytes."""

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
        """Count the bytes from its first to just after its last."""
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
        """Make it a NumPy array, given its store's bytes from `origin` on."""
        shape = [evaluate(count, values) for count in self.shape]
        if 0 in shape:
            return np.empty(shape, self.dtype)
        offset = evaluate(self.offset, values) - origin
        return np.ndarray(shape, self.dtype, as_bytes(memory), offset, self.strides)
