"""Which units share an image, and how many cores each gets. No shape has a say, so images serve them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from iron.dataflow import Design, Image
from iron.dataflow.merge import Merged
from iron.dataflow.patterns.wiring import Grid
from iron.errors import DesignError
from iron.program.tasks import Sized, Unit


@dataclass(frozen=True)
class Kind:
    """A unit, and the sizes that all its tasks allow, largest first."""

    unit: Unit
    grids: tuple[Grid, ...]


class Group:
    """Units at settled sizes, in one image."""

    def __init__(self, members: tuple[tuple[Unit, Grid], ...]) -> None:
        self.members = members
        self._merged = Merged([unit.image(grid) for unit, grid in members])
        self.image: Image = self._merged.image

    def member(self, task: Sized) -> tuple[Unit, Grid] | None:
        """The one that can run this task, if any."""
        able = ((u, grid) for u, grid in self.members if grid in task.grids and u.joined(task.unit) == u)
        return next(able, None)

    def design(self, task: Sized) -> Design:
        member = self.member(task)
        assert member is not None
        return self._merged.move(task.design(*member))


def place(tasks: Sequence[Sized]) -> list[Group]:
    """For each task. Neighbours share an image for as long as it has room."""
    kinds, numbers = _kinds(tasks)
    spans: list[set[int]] = [set()]
    span_of = []
    for number in numbers:
        if spans[-1] and number not in spans[-1] and not _fit(_smallest(kinds, spans[-1] | {number})):
            spans.append(set())
        spans[-1].add(number)
        span_of.append(len(spans) - 1)
    # A span with some of another's units takes that one's image, rather than one more.
    widest = [max((other for other in spans if other >= span), key=len) for span in spans]
    groups = [_grown(tuple(kinds[number] for number in sorted(span))) for span in widest if span]
    return [groups[index] for index in span_of]


def _kinds(tasks: Sequence[Sized]) -> tuple[list[Kind], list[int]]:
    """As few as will do, and each task's."""
    kinds: list[Kind] = []
    numbers: dict[Kind, int] = {}
    for own in dict.fromkeys(Kind(task.unit, task.grids) for task in tasks):
        for number, kind in enumerate(kinds):
            grids = tuple(grid for grid in kind.grids if grid in own.grids)
            if grids and (unit := kind.unit.joined(own.unit)) is not None:
                kinds[number], numbers[own] = Kind(unit, grids), number
                break
        else:
            numbers[own] = len(kinds)
            kinds.append(own)
    return kinds, [numbers[Kind(task.unit, task.grids)] for task in tasks]


def _smallest(kinds: Sequence[Kind], numbers: set[int]) -> tuple[tuple[Unit, Grid], ...]:
    return tuple((kinds[number].unit, kinds[number].grids[-1]) for number in sorted(numbers))


@lru_cache(maxsize=1024)
def _fit(members: tuple[tuple[Unit, Grid], ...]) -> Group | None:
    try:
        return Group(members) if len(set(members)) == len(members) else None
    except DesignError:
        return None


@lru_cache(maxsize=256)
def _grown(kinds: tuple[Kind, ...]) -> Group:
    """From the smallest sizes, the unit that is furthest below its share takes its next, while that fits."""
    if len(kinds) == 1:
        members = ((kinds[0].unit, kinds[0].grids[0]),)
        return _fit(members) or Group(members)  # which raises the reason
    sizes = [kind.grids[-1] for kind in kinds]
    shares = [kind.unit.share_among([other.unit for other in kinds]) for kind in kinds]
    larger = [list(kind.grids[:-1]) for kind in kinds]

    def group(sizes: list[Grid]) -> Group | None:
        return _fit(tuple((kind.unit, grid) for kind, grid in zip(kinds, sizes, strict=True)))

    while growing := [i for i in range(len(kinds)) if larger[i]]:
        i = max(growing, key=lambda i: shares[i] / larger[i][-1].cores)
        if group(grown := [*sizes[:i], larger[i].pop(), *sizes[i + 1 :]]):
            sizes = grown
    best = group(sizes)
    assert best is not None
    return best
