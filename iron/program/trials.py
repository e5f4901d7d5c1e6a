"""Small calls of a program's operators, on the program's own images: to certify them, and to learn costs."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from iron.backends import Backend
from iron.dataflow import Design
from iron.errors import DeviceError, IronWarning
from iron.program import trees
from iron.program.array import Array
from iron.program.linking import Linked
from iron.program.placement import Group
from iron.program.plan import Plan
from iron.program.recording import Recording
from iron.program.runner import Runner
from iron.program.tasks import Origin


def origins(linked: Linked) -> dict[Group, list[Origin]]:
    found: dict[Group, list[Origin]] = {}
    for _, work, group in linked.placed:
        if work and group and work.origin:
            found.setdefault(group, []).append(work.origin)
    return found


class Rehearsal:
    """A call, with all its steps on `group` that can be, and the forms of its inputs and results."""

    def __init__(self, call: Callable[[], Any], group: Group) -> None:
        self._forms: list[Any] = []
        self._recording = Recording(partial(self._record, call, True))
        if self._forms and not all(group.member(step.task) for step in self._recording.work):
            self._recording = Recording(partial(self._record, call, False))
        self.linked = self._recording.on(group)

    def run(self, backend: Backend) -> Any:
        assert self.linked is not None
        runner = Runner(self._recording, self.linked, backend)
        result, pairs = trees.unflatten(runner.structure, iter(runner([], [])))
        for form, (made, of) in zip(self._forms, pairs, strict=True):
            if not form.check(made, of):
                raise DeviceError(f"an array's form {form} differs from its reference")
        return result

    def _record(self, call: Callable[[], Any], with_forms: bool, plan: Plan, _: list[Any]) -> Any:
        result = call()
        offers = list(plan.offers.values()) if with_forms else []
        self._forms = [offer.form for offer in offers]
        return result, [(offer.array, Array.of(offer.of)) for offer in offers]


def _rehearsals(group: Group, calls: list[Origin]) -> Iterator[tuple[Rehearsal, Callable[[Any], None]]]:
    for origin in {origin.kind(): origin for origin in calls}.values():
        for call, judge in origin.trials():
            if (rehearsal := Rehearsal(call, group)).linked:
                yield rehearsal, judge


def trial_designs(linked: Linked) -> Iterator[Design]:
    for group, calls in origins(linked).items():
        for rehearsal, _ in _rehearsals(group, calls):
            yield from rehearsal.linked.dispatches(()) if rehearsal.linked else ()


def certify(linked: Linked, backend: Backend) -> None:
    def run(group: Group, calls: list[Origin]) -> None:
        untried = set(group.members)
        for rehearsal, judge in _rehearsals(group, calls):
            judge(rehearsal.run(backend))
            placed = rehearsal.linked.placed if rehearsal.linked else ()
            untried -= {group.member(each.work.task) for each in placed if each.work}
        for unit, grid in untried:
            advice = "make the operator's `example` need the same kernels"
            warnings.warn(f"no trial reaches {unit.image(grid).name}; {advice}", IronWarning, stacklevel=2)

    for group, calls in origins(linked).items():
        backend.certify(group.image, partial(run, group, calls))


def ready(recording: Recording, backend: Backend) -> Runner:
    """Built, and certified where the back end needs that."""
    linked = recording.linked(backend)
    certify(linked, backend)
    return Runner(recording, linked, backend)
