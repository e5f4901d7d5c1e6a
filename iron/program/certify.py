"""Trials: small calls of a plan's operators on the plan's own images, before those are trusted."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from iron.backends import Backend
from iron.dataflow import Design
from iron.errors import DeviceError, IronWarning
from iron.program.array import Array
from iron.program.dispatch import designs, join_steps
from iron.program.lower import lower
from iron.program.optimize import optimize
from iron.program.place import place
from iron.program.plan import Plan
from iron.program.run import Executable
from iron.program.steps import Origin, Placement
from iron.program.trace import trace, unflatten


def certify(plan: Plan, backend: Backend) -> None:
    """Have each image of a placed plan pass its operators' trials, if the back end asks for that."""
    for placement, origins in _origins(plan).items():
        backend.certify(placement.image, partial(_run_trials, placement, origins, backend))


def trial_designs(plan: Plan) -> Iterator[Design]:
    for placement, origins in _origins(plan).items():
        for trial, _ in _trials(placement, origins):
            yield from designs(trial, ())


def plan_on(placement: Placement, call: Callable[[], Any]) -> Plan | None:
    """Trace and lower a call, with each step on this placement that can be. Return None if none can."""
    plan = optimize(trace(partial(_call_with_forms, call)))
    if plan.offers and not all(placement.unit_for(step.task) for step in plan.core_steps):
        # The image has no code for some form, so nobody here asks for it.
        plan = optimize(trace(lambda plan, _: (call(), [])))
    plan = place(plan, preferred=placement)
    if not any(step.placement is placement for step in plan.core_steps):
        return None
    return join_steps(lower(plan))


def run_once(plan: Plan, backend: Backend) -> Any:
    """Run what `plan_on` made, check the forms that it offers, and return the call's result."""
    executable = Executable(plan, backend)
    result, forms = unflatten(plan.structure, iter(executable([], [])))
    for offer, (made, original) in zip(plan.offers.values(), forms, strict=False):
        if not offer.form.check(made, original):
            raise DeviceError(f"an array's form {offer.form} differs from its reference")
    return result


def _call_with_forms(call: Callable[[], Any], plan: Plan, _: list[Any]) -> Any:
    """Return also each form that the call offers, beside the Array that it is a form of."""
    result = call()
    return result, [(offer.array, Array.of(offer.of)) for offer in plan.offers.values()]


def _origins(plan: Plan) -> dict[Placement, list[Origin]]:
    found: dict[Placement, list[Origin]] = {}
    for step in plan.core_steps:
        if step.placement and step.origin:
            found.setdefault(step.placement, []).append(step.origin)
    return found


def _trials(placement: Placement, origins: list[Origin]) -> Iterator[tuple[Plan, Callable[[Any], None]]]:
    distinct = {origin.kind(): origin for origin in origins}
    for origin in distinct.values():
        for call, judge in origin.trials():
            if plan := plan_on(placement, call):
                yield plan, judge


def _run_trials(placement: Placement, origins: list[Origin], backend: Backend) -> None:
    untried = set(placement.units)
    for plan, judge in _trials(placement, origins):
        judge(run_once(plan, backend))
        untried -= {placement.unit_for(step.task) for step in plan.core_steps}
    for unit, grid in untried:
        advice = "make the operator's `example` need the same kernels"
        warnings.warn(f"no trial reaches {unit.image(grid).name}; {advice}", IronWarning, stacklevel=2)
