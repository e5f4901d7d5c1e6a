"""From recorded steps to a back end's: designs, commands, one scratch store, and for the NPU dispatches."""

from collections.abc import Sequence
from typing import NamedTuple

from iron.backends.layout import check_fit, flatten
from iron.backends.schedule import Cores, Host, Step
from iron.dataflow import Design, Expression, check, check_step
from iron.dataflow.query import bind
from iron.errors import DesignError
from iron.program.commands import Commands
from iron.program.dispatches import batches, join
from iron.program.edges import SLACK, exact
from iron.program.guards import Guards
from iron.program.placement import Group
from iron.program.scratch import share_scratch
from iron.program.tasks import Recorded, Work


class Placed(NamedTuple):
    """A step, what it was recorded as, and where it runs."""

    step: Step
    work: Work | None = None
    group: Group | None = None


class Linked:
    """With `groups`, one for each step of the cores, it is for the NPU. Without, each has all it can use."""

    def __init__(
        self, steps: Sequence[Recorded], groups: Sequence[Group] | None, values: Sequence[int]
    ) -> None:
        self.commands, self.guards = Commands(), Guards()
        self._designs: dict[object, Design] = {}
        placed: list[Placed] = []
        remaining = iter(groups or ())
        for work in steps:
            if isinstance(work, Host):
                placed.append(Placed(work))
                continue
            step = self._cores(work, group := next(remaining, None), values)
            for each in exact(step, values) if group else [step]:
                placed.append(Placed(each, work, group) if isinstance(each, Cores) else Placed(each))
        shared = share_scratch([each.step for each in placed])
        self.placed = [each._replace(step=step) for each, step in zip(placed, shared, strict=True)]
        self.batches = [range(i, i + 1) for i in range(len(shared))]
        self.steps = tuple(shared)
        if groups is not None:
            self.batches = list(batches(shared, values))
            self.steps = tuple(_joined([shared[i] for i in batch]) for batch in self.batches)
            check_fit(self.steps)
            for design in self.dispatches(values):
                check(design)

    def dispatches(self, values: Sequence[int]) -> list[Design]:
        """As the NPU gets them."""
        return [flatten(step, values)[0] for step in self.steps if isinstance(step, Cores)]

    def _cores(self, work: Work, group: Group | None, values: Sequence[int]) -> Cores:
        task = work.task
        if (design := self._designs.get((task, group))) is None:
            design = group.design(task) if group else task.design(task.unit, task.host_grid(task.grids[0]))
            check_step(bind(design, values))
            self._designs[task, group] = design
        views, sizes = work.views + self.commands.add(design), design.sequence.arguments
        if len(views) != len(sizes):
            raise DesignError(f"{design.image.name} takes {len(sizes)} arguments, but is given {len(views)}")
        for view, nbytes in zip(views, sizes, strict=True):
            if group and isinstance(beyond := nbytes - view.nbytes, Expression):
                self.guards.add((beyond, SLACK), _too_far)
        return Cores(design, views)


def _joined(steps: list[Step]) -> Step:
    cores = [step for step in steps if isinstance(step, Cores)]
    return join(cores) if cores else steps[0]


def _too_far(beyond: int, most: int) -> Exception:
    return DesignError(f"a step reaches {beyond:,} bytes beyond a slice, but the limit is {most:,}")
