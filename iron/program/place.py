"""The third stage: which units share an image, and how many cores each gets.

No shape has a say, so a few images serve them all. Only separate.py, which comes first, looks at shapes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from iron.backends.npu.concessions import Concessions
from iron.dataflow.patterns.wiring import Grid
from iron.errors import DesignError
from iron.program.plan import Plan
from iron.program.steps import AnyTask, CoreStep, Placement, SizedUnit, Unit


@dataclass(frozen=True)
class _Request:
    """A unit, and the sizes that all its tasks allow, largest first."""

    unit: Unit
    grids: tuple[Grid, ...]


class SharedImages:
    """Programs that take turns can run on the same images, so that the NPU need not switch between them.

    Give it to each as `Program(function, images=...)`, and `add` a plan of each before any of them runs.
    """

    def __init__(self) -> None:
        self.tasks: list[AnyTask] = []

    def add(self, plan: Plan) -> None:
        known = {(task.unit, task.grids) for task in self.tasks}
        own = {(step.task.unit, step.task.grids): step.task for step in plan.core_steps}
        self.tasks += [task for request, task in own.items() if request not in known]


def place(plan: Plan, preferred: Placement | None = None, concessions: Concessions | None = None) -> Plan:
    """Give each step of the cores a placement. Those that `preferred` can run get that one."""
    concessions = Concessions() if concessions is None else concessions
    placements: dict[CoreStep, Placement] = {}
    if preferred:
        placements = {step: preferred for step in plan.core_steps if preferred.unit_for(step.task)}
    others = [step for step in plan.core_steps if step not in placements]
    for part in dict.fromkeys(step.part for step in others):
        steps = [step for step in others if step.part == part]
        placed = _place_tasks([*plan.companions, *(step.task for step in steps)], concessions)
        placements.update(zip(steps, placed[len(plan.companions) :], strict=True))
    return plan.with_steps(
        [replace(s, placement=placements[s]) if isinstance(s, CoreStep) else s for s in plan.steps]
    )


def _place_tasks(tasks: Sequence[AnyTask], concessions: Concessions) -> list[Placement]:
    """Let neighbours share an image for as long as it has room."""
    requests, numbers = join_units(tasks, concessions)
    images: list[set[int]] = []  # Each holds the numbers of its requests.
    image_of_task = []
    for number in numbers:
        if not images or not _has_room(requests, images[-1], number, concessions):
            images.append(set())
        images[-1].add(number)
        image_of_task.append(len(images) - 1)
    placements = []
    for image in images:
        # An image with some of another's units is replaced by that one, rather than being one more.
        widest = max((other for other in images if other >= image), key=len)
        placements.append(_share_cores(tuple(requests[number] for number in sorted(widest))))
    return [placements[index] for index in image_of_task]


def join_units(tasks: Sequence[AnyTask], concessions: Concessions) -> tuple[list[_Request], list[int]]:
    """Return as few units as will do, and the number of each task's."""
    requests: list[_Request] = []
    numbers: dict[_Request, int] = {}
    wanted = [_Request(task.unit, task.grids) for task in tasks]
    for own in dict.fromkeys(wanted):
        for number, other in enumerate(requests):
            both = _joined(other, own)
            if both and (both.unit in (other.unit, own.unit) or not _is_refused(both, concessions)):
                requests[number] = both
                numbers[own] = number
                break
        else:
            numbers[own] = len(requests)
            requests.append(own)
    return requests, [numbers[own] for own in wanted]


def _joined(a: _Request, b: _Request) -> _Request | None:
    grids = tuple(grid for grid in a.grids if grid in b.grids)
    unit = a.unit.joined(b.unit) if grids else None
    return None if unit is None else _Request(unit, grids)


def _is_refused(joined: _Request, concessions: Concessions) -> bool:
    return concessions.against_joining(joined.unit.images(joined.grids)) is not None


def _has_room(requests: Sequence[_Request], image: set[int], number: int, concessions: Concessions) -> bool:
    if number in image:
        return True
    together = [requests[each] for each in sorted({*image, number})]
    fitted = _fitted(tuple(SizedUnit(each.unit, each.grids[-1]) for each in together))
    return fitted is not None and not concessions.against_sharing(fitted.image)


@lru_cache(maxsize=1024)
def _fitted(units: tuple[SizedUnit, ...]) -> Placement | None:
    if len(set(units)) < len(units):
        return None
    try:
        return Placement(units)
    except DesignError:
        return None


@lru_cache(maxsize=256)
def _share_cores(requests: tuple[_Request, ...]) -> Placement:
    """Start from the smallest sizes. The unit furthest below its share takes its next, while that fits."""
    if len(requests) == 1:
        sizes = [(SizedUnit(requests[0].unit, grid),) for grid in requests[0].grids]
        return next(filter(None, map(_fitted, sizes)), None) or Placement(sizes[0])  # This raises the reason.
    units = [request.unit for request in requests]
    shares = [unit.share_among(units) for unit in units]
    sized = [SizedUnit(request.unit, request.grids[-1]) for request in requests]
    larger = [list(request.grids[:-1]) for request in requests]
    while growing := [i for i, grids in enumerate(larger) if grids]:
        neediest = max(growing, key=lambda i: shares[i] / larger[i][-1].cores)
        grown = sized.copy()
        grown[neediest] = SizedUnit(units[neediest], larger[neediest].pop())
        if _fitted(tuple(grown)):
            sized = grown
    best = _fitted(tuple(sized))
    assert best is not None
    return best
