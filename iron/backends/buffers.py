"""The memory that outlives a call: bytes that never change, and bytes that programs write."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from iron.dataflow import Design
from iron.dataflow.query import known, written_arguments
from iron.errors import IronTypeError, IronValueError


class Resident:
    """Bytes that never change, such as packed weights. A device keeps its copy for as long as this lives."""

    __slots__ = ("__weakref__", "data")

    def __init__(self, data: np.ndarray) -> None:
        data.flags.writeable = False
        self.data = data


class Device(Protocol):
    """Where a Variable is, when it is not on the host."""

    def pull(self, variable: "Variable", start: int, stop: int) -> None: ...

    def push(self, variable: "Variable", start: int, stop: int) -> None: ...

    def release(self, variable: "Variable") -> None: ...


class Variable:
    """The bytes of an iron.Array. While it has a device, the device's copy is the true one."""

    __slots__ = ("__weakref__", "data", "device")

    def __init__(self, data: np.ndarray) -> None:
        self.data = data
        self.device: Device | None = None

    def pull(self, start: int, stop: int) -> np.ndarray:
        """`data`, with these bytes up to date."""
        if (device := self.device) is not None and start < stop:
            device.pull(self, start, stop)
        return self.data

    def push(self, start: int, stop: int) -> None:
        """After changing these bytes of `data`."""
        if (device := self.device) is not None and start < stop:
            device.push(self, start, stop)

    def take_back(self) -> np.ndarray:
        """`data`, as the only copy."""
        if (device := self.device) is not None:
            self.pull(0, self.data.nbytes)
            device.release(self)
        return self.data


HostBuffer = np.ndarray | Resident | Variable


def on_host(buffer: HostBuffer) -> np.ndarray:
    if isinstance(buffer, np.ndarray):
        return buffer
    return buffer.data if isinstance(buffer, Resident) else buffer.take_back()


def check_buffers(design: Design, buffers: Sequence[object]) -> None:
    name, sizes, written = design.image.name, design.sequence.arguments, written_arguments(design.sequence)
    if len(buffers) != len(sizes):
        raise IronValueError(f"{name}: expected {len(sizes)} buffers, got {len(buffers)}")
    for i, (buffer, size) in enumerate(zip(buffers, sizes, strict=True)):
        array = buffer.data if isinstance(buffer, Resident | Variable) else buffer
        expected = f"{name}: expected buffer {i} to be"
        if not isinstance(array, np.ndarray):
            raise IronTypeError(f"{expected} a NumPy array, got {type(array).__name__}")
        if not array.flags.c_contiguous:
            raise IronValueError(f"{expected} C-contiguous, got shape {array.shape}, strides {array.strides}")
        if array.nbytes > known(size):
            raise IronValueError(f"{expected} at most {size} bytes, got {array.nbytes}")
        if i in written and not array.flags.writeable:
            raise IronValueError(f"{expected} writable, got a read-only array")
