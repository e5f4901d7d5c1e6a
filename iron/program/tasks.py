"""What an operator gives a program: the cores that it needs, the work that they do, and how to try them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from iron.backends.schedule import Host, View
from iron.dataflow import Design, Image
from iron.dataflow.patterns.wiring import Grid


class Unit(ABC):
    """One kind of cores, as a frozen dataclass. It knows no shape that varies from call to call."""

    share: ClassVar[float] = 1  # of the cores, against the other units of an image

    @abstractmethod
    def image(self, grid: Grid) -> Image:
        """The same object each time, in coordinates of its own from column 0."""

    @property
    def takes_blocks(self) -> bool:
        """Whether it works on many rows at once, so that the steps around it have many too."""
        return False

    def share_among(self, units: Sequence["Unit"]) -> float:
        return self.share

    def joined(self, other: "Unit") -> "Unit | None":
        """One unit that does the work of both, if there is one."""
        return self if self == other else None


class Task(ABC):
    """One step, as a frozen dataclass with two fields or properties besides its own.

    `unit` is what it runs on, and `grids` are the sizes which that may have, largest first.
    """

    @abstractmethod
    def design(self, unit: Any, grid: Grid) -> Design:
        """On `unit.image(grid)`, where `unit` is its own, perhaps joined with others.

        The arguments are the step's inputs, its outputs, and its commands if it has any.
        """

    def without(self, unused: frozenset[int]) -> "Task":
        """Nobody reads these outputs, so it need not make them."""
        return self

    def host_grid(self, largest: Grid) -> Grid:
        """For `cpu`, where a thread runs many cores in turn, so that work which they repeat costs time."""
        return largest


class Sized(Protocol):
    """A Task, for the type checker, which cannot let a field stand for an abstract property."""

    @property
    def unit(self) -> Unit: ...

    @property
    def grids(self) -> tuple[Grid, ...]: ...

    def design(self, unit: Any, grid: Grid) -> Design: ...

    def without(self, unused: frozenset[int]) -> Any: ...

    def host_grid(self, largest: Grid) -> Grid: ...


class Probe(NamedTuple):
    """A small call, to be recorded. `judge` raises DeviceError if it is given a wrong result."""

    call: Callable[[], Any]
    judge: Callable[[Any], None]


class Origin(Protocol):
    """The operator call that declared a step."""

    @property
    def label(self) -> str: ...

    def kind(self) -> Hashable:
        """Equal for calls that have the same trials."""

    def trials(self) -> list[Probe]:
        """Between them, they reach all the kernels that the call does."""

    def sample(self) -> Callable[[], Any]:
        """A call on ordinary values, from which `sim` learns what the kernels cost."""


class Work(NamedTuple):
    """A recorded step of the cores."""

    task: Sized
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    origin: Origin | None

    @property
    def views(self) -> tuple[View, ...]:
        return self.inputs + self.outputs


Recorded = Work | Host
