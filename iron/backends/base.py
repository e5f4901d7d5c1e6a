"""What a back end is, and the two things that it runs: dispatches, and steps of the host between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from iron.backends.buffers import HostBuffer, Store, View
from iron.backends.buffers import Resident as Resident  # Pickles of version 1 look for it here.
from iron.dataflow import Design
from iron.dataflow.query import written_arguments


class Dispatch(NamedTuple):
    """Steps on one image, as one design, with a contiguous view for each argument of its sequence.

    Transfers count from the start of a view. An argument may be longer than its view: the rest is padding.
    """

    design: Design
    views: tuple[View, ...]

    @property
    def outputs(self) -> tuple[View, ...]:
        return tuple(self.views[i] for i in sorted(written_arguments(self.design)))

    @property
    def inputs(self) -> tuple[View, ...]:
        written = written_arguments(self.design)
        return tuple(view for i, view in enumerate(self.views) if i not in written)


class HostStep(NamedTuple):
    """A step that calls `function(*inputs, *outputs)` on NumPy arrays."""

    function: Callable[..., None]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]

    @property
    def views(self) -> tuple[View, ...]:
        return self.inputs + self.outputs

    @property
    def label(self) -> str:
        return getattr(self.function, "__name__", "function")


def copy(source: np.ndarray, to: np.ndarray) -> None:
    """Copy, as a host step. `cpu` has native code for this function and the next."""
    to[...] = source


def take(source: np.ndarray, indices: np.ndarray, to: np.ndarray) -> None:
    """Gather along the last axis, which is contiguous. A negative index gives zero."""
    to[...] = source[..., indices]
    to[..., indices < 0] = 0


Dispatches = Sequence[Dispatch | HostStep]

# Runs prepared dispatches, given a buffer for each argument and the values of the parameters.
Run = Callable[[Sequence[HostBuffer], Sequence[int]], None]


class Backend(ABC):
    name: str
    shares_images = True  # Units share images and steps share dispatches, as on the NPU.

    @abstractmethod
    def compile(self, design: Design) -> None:
        """Check the design, and build all that running it will need."""

    @abstractmethod
    def prepare(self, arguments: Sequence[Store], dispatches: Dispatches) -> Run:
        """Build what is missing, and return the call that runs these in turn. Threads may share it.

        `arguments` are the stores that each call brings. Every design has passed `check_step`.
        """


def all_stores(arguments: Sequence[Store], dispatches: Dispatches) -> list[Store]:
    """List the arguments, and then every other store that the dispatches use."""
    used = [view.store for each in dispatches for view in each.views]
    return list(dict.fromkeys([*arguments, *used]))
