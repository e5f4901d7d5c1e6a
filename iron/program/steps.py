"""The steps of a plan, and what an operator gives for one: the cores that it needs, and their task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from iron.backends.base import Dispatch
from iron.backends.base import HostStep as HostStep
from iron.backends.buffers import View
from iron.dataflow import Design, Image
from iron.dataflow.merge import Merged
from iron.dataflow.patterns.wiring import Grid
from iron.errors import DesignError


class Unit(ABC):
    """One kind of cores, as a frozen dataclass. It knows no shape that varies from call to call."""

    share: ClassVar[float] = 1  # This weighs its claim to cores against the other units of an image.

    @abstractmethod
    def image(self, grid: Grid) -> Image:
        """Return the same object each time, in coordinates of its own from column 0."""

    def images(self, grids: Sequence[Grid]) -> Iterator[Image]:
        """Yield its image at each of these sizes at which it fits the NPU."""
        for grid in grids:
            try:
                image = self.image(grid)
            except DesignError:
                continue
            yield image

    @property
    def takes_blocks(self) -> bool:
        """Say whether it works on many rows at once, so that the steps around it have many too."""
        return False

    def share_among(self, units: Sequence["Unit"]) -> float:
        return self.share

    def joined(self, other: "Unit") -> "Unit | None":
        """Return one unit that does the work of both, if there is one."""
        return self if self == other else None


class Task(ABC):
    """What the cores do in one step, as a frozen dataclass with two fields or properties besides its own.

    `unit` is what it runs on, and `grids` are the sizes which that may have, largest first.
    """

    @property
    def slowdown(self) -> float:
        """Bound the step's time, as a multiple of the time for moving its data. It keeps dispatches short."""
        return 32

    @abstractmethod
    def design(self, unit: Any, grid: Grid) -> Design:
        """Write the step for `unit.image(grid)`, where `unit` is its own, perhaps joined with others.

        The design's arguments are the step's inputs, its outputs, and its commands if it has any.
        """

    def without(self, unused: frozenset[int]) -> "Task":
        """Return a task that need not make these outputs, since nobody reads them."""
        return self

    def plain(self) -> "Task | None":
        """Return a task with the same inputs and outputs on other kernels, for when its own fail."""
        return None

    def portable(self) -> "Task | None":
        """Return a task that does without what only this chip has, for `cpu`, and for when that fails.

        It has the same inputs and outputs, but may keep another form in them. So a plan's all change at once.
        """
        return None

    def sample(self, values: Sequence[int]) -> "Task | None":
        """Return a task that `sim` runs in a moment, on any ordinary values, for the cost model.

        A call of each kernel should cost there what it does here, with these values of the parameters.
        With None, the model takes a trial call of the operator.
        """
        return None

    def most_cycles(self, nbytes: int) -> float:
        """Bound generously the cycles of all its cores together, given the bytes that it moves."""
        return 4 * nbytes

    def host_grid(self, largest: Grid) -> Grid:
        """Choose the grid on `cpu`, where a thread runs many cores in turn, so repeated work costs time."""
        return largest

    def host_design(self: "AnyTask") -> Design:
        """Write the step for `cpu`, where it has its unit to itself."""
        return self.design(self.unit, self.host_grid(self.grids[0]))


class AnyTask(Protocol):
    """A Task as the type checker sees it, since that cannot let a field stand for an abstract property."""

    @property
    def unit(self) -> Unit: ...

    @property
    def grids(self) -> tuple[Grid, ...]: ...

    @property
    def slowdown(self) -> float: ...

    def design(self, unit: Any, grid: Grid) -> Design: ...

    def without(self, unused: frozenset[int]) -> Any: ...

    def plain(self) -> Any: ...

    def portable(self) -> Any: ...

    def sample(self, values: Sequence[int]) -> Any: ...

    def most_cycles(self, nbytes: int) -> float: ...

    def host_grid(self, largest: Grid) -> Grid: ...

    def host_design(self) -> Design: ...


class SizedUnit(NamedTuple):
    unit: Unit
    grid: Grid


class Placement:
    """Units at settled sizes, merged into one image. It raises DesignError if they do not fit."""

    def __init__(self, units: tuple[SizedUnit, ...]) -> None:
        self.units = units
        self._merged = Merged([unit.image(grid) for unit, grid in units])
        self.image: Image = self._merged.image

    def unit_for(self, task: AnyTask) -> SizedUnit | None:
        """Find the unit that can run this task, if the image has one."""
        for each in self.units:
            if each.grid in task.grids and each.unit.joined(task.unit) == each.unit:
                return each
        return None

    def design(self, task: AnyTask) -> Design:
        """Write the task for its unit, and move that to where the unit lies in the image."""
        sized = self.unit_for(task)
        assert sized is not None
        return self._merged.move(task.design(*sized))


class TrialCall(NamedTuple):
    """A small call, to be traced. `judge` raises DeviceError if it is given a wrong result."""

    call: Callable[[], Any]
    judge: Callable[[Any], None]


class Origin(Protocol):
    """The operator call that declared a step."""

    @property
    def label(self) -> str: ...

    def kind(self) -> Hashable:
        """Return a key that is equal for calls whose kernels cost the same."""

    def trials_name(self) -> str:
        """Return a name that is equal, in any process, for calls that have the same trials."""

    def trials(self) -> list[TrialCall]:
        """List calls that between them reach all the kernels that this one does."""

    def sample(self) -> Callable[[], Any]:
        """Return a call on ordinary values, from which `sim` learns what the kernels cost."""


@dataclass(frozen=True, eq=False)
class CoreStep:
    """A task on the cores, with the memory that it reads and writes. Later stages fill in the last fields."""

    task: AnyTask
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    origin: Origin | None
    placement: Placement | None = None  # `place` sets this. On `cpu` it stays None.
    lowered: Dispatch | None = None  # `lower` sets this to the step as a dispatch of its own.
    part: int = 0  # Steps of different parts are placed as if they were different programs.

    @property
    def views(self) -> tuple[View, ...]:
        return self.inputs + self.outputs

    @property
    def label(self) -> str:
        return self.origin.label if self.origin else ""

    @property
    def grid(self) -> Grid:
        """This is the size that its unit has in its placement."""
        sized = self.placement.unit_for(self.task) if self.placement else None
        assert sized is not None
        return sized.grid


Step = CoreStep | HostStep


def lowered(step: Step) -> Dispatch | HostStep:
    """Return a step of a lowered plan as a back end takes it."""
    if isinstance(step, HostStep):
        return step
    assert step.lowered is not None
    return step.lowered
