"""What a back end is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from iron.dataflow import Design, Image


class Resident:
    """Bytes that never change, such as packed weights. A device keeps its copy for as long as this lives."""

    __slots__ = ("__weakref__", "data")

    def __init__(self, data: np.ndarray) -> None:
        data.flags.writeable = False
        self.data = data


HostBuffer = np.ndarray | Resident


class Backend(ABC):
    name: str

    @abstractmethod
    def compile(self, design: Design) -> None:
        """Check the design and build all that `run` will need."""

    @abstractmethod
    def run(self, design: Design, buffers: Sequence[HostBuffer]) -> None:
        """One dispatch, compiling first if need be. Safe to call from several threads.

        There is one C-contiguous buffer, of any dtype and alignment, for each argument of the runtime
        sequence. It may be shorter than the argument: the rest is padding, which reads as zeros and is
        dropped when written.
        """

    def certify(self, image: Image, trial: Callable[[], None]) -> None:  # noqa: B027
        """Make sure that `image` computes correctly here. `trial` runs it and raises if it does not.

        Only a back end with an untrusted compiler has anything to do.
        """
