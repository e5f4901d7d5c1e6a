"""Trials: small calls of a plan's operators on the plan's own images, before those are trusted."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from iron.backends import Backend
from iron.backends.npu import RunError, WrongImageError
from iron.backends.npu.concessions import Concessions, Rung
from iron.backends.npu.ladder import Suspect
from iron.backends.npu.runtime import require_device
from iron.backends.parallel import reporter
from iron.dataflow import Design
from iron.errors import DeviceError, IronWarning
from iron.program.array import Array
from iron.program.blame import Called, called_by, suspects
from iron.program.dispatch import designs, join_steps
from iron.program.fallback import place_despite_faults
from iron.program.fuse import fuse
from iron.program.lower import lower
from iron.program.optimize import optimize
from iron.program.plan import Plan
from iron.program.run import Executable
from iron.program.steps import Origin, Placement, SizedUnit
from iron.program.trace import trace, unflatten

if TYPE_CHECKING:
    from iron.backends.npu.backend import NpuBackend


class SuspectsError(WrongImageError):
    """Some kernels gave wrong results on the NPU, or none."""

    def __init__(self, found: list[Suspect]) -> None:
        super().__init__(found[0].fault)
        self.suspects = found

    @property
    def from_runs(self) -> bool:
        return all(isinstance(each.fault, RunError) for each in self.suspects)


def certify(plan: Plan, backend: "NpuBackend") -> None:
    """Have each image of a placed plan pass its operators' trials.

    After one has failed, the others on its image still run, since those that pass clear their kernels.
    """
    for placement, origins in _origins(plan).items():
        used = {placement.unit_for(step.task) for step in plan.core_steps if step.placement is placement}
        _certify_image(placement, origins, used, backend)


def _certify_image(
    placement: Placement, origins: dict[str, Origin], used: set[SizedUnit | None], backend: "NpuBackend"
) -> None:
    faults: dict[str, Exception] = {}
    reached: dict[str, set[SizedUnit | None]] = {}
    report = reporter(f"Trying the image {placement.image.name}")
    # A trial runs on cpu the steps that are not trusted, so it is another trial once there are more.
    distrusted = sorted(each.subject for each in backend.concessions.of(Rung.DISTRUST))

    def trial(number: int, kind: str) -> None:
        report(number, len(origins))
        reached[kind] = _run_trials(placement, origins[kind], backend)

    for number, kind in enumerate(origins):
        try:
            backend.certify(placement.image, partial(trial, number, kind), f"{kind} {distrusted}")
        except (WrongImageError, RunError) as fault:
            faults[kind] = fault
            if require_device(None).seems_dead:
                break
    if faults:
        called = {kind: _called(placement, origin, backend) for kind, origin in origins.items()}
        failed = [(called.pop(kind), fault) for kind, fault in faults.items()]
        raise SuspectsError(suspects(failed, called.values()))
    if len(reached) == len(origins):
        _warn_of_untried(used.difference(*reached.values()))


def trial_designs(plan: Plan, concessions: Concessions) -> Iterator[Design]:
    for placement, origins in _origins(plan).items():
        for origin in origins.values():
            for trial, _ in _trials(placement, origin, concessions):
                yield from designs(trial, ())


def plan_on(
    placement: Placement, call: Callable[[], Any], concessions: Concessions | None = None
) -> Plan | None:
    """Trace and lower a call, with each step on this placement that can be. Return None if none can."""
    # What only a trial gives up is no loss to its program, so it is noted in a copy.
    concessions = Concessions(concessions.made if concessions else ())
    plan = _fused_for(placement, optimize(trace(partial(_call_with_forms, call))), concessions)
    if plan.offers and not _runs_all(placement, plan):
        # The image has no code for some form, so nobody here asks for it.
        plan = _fused_for(placement, optimize(trace(lambda plan, _: (call(), []))), concessions)
    plan = place_despite_faults(plan, concessions, preferred=placement)
    if not any(step.placement is placement for step in plan.core_steps):
        return None
    return join_steps(lower(plan))


def _fused_for(placement: Placement, plan: Plan, concessions: Concessions) -> Plan:
    """Fuse the steps only if the image has the cores for those that are new."""
    fused = fuse(plan, concessions)
    new = set(fused.core_steps) - set(plan.core_steps)
    return fused if any(placement.unit_for(step.task) for step in new) else plan


def _runs_all(placement: Placement, plan: Plan) -> bool:
    return all(placement.unit_for(step.task) for step in plan.core_steps)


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


def _origins(plan: Plan) -> dict[Placement, dict[str, Origin]]:
    """Find one operator call of each kind on each placement."""
    found: dict[Placement, dict[str, Origin]] = {}
    for step in plan.core_steps:
        if step.placement and step.origin:
            found.setdefault(step.placement, {})[step.origin.trials_name()] = step.origin
    return found


def _trials(
    placement: Placement, origin: Origin, concessions: Concessions
) -> Iterator[tuple[Plan, Callable[[Any], None]]]:
    for call, judge in origin.trials():
        if plan := plan_on(placement, call, concessions):
            yield plan, judge


def _run_trials(placement: Placement, origin: Origin, backend: "NpuBackend") -> set[SizedUnit | None]:
    """Return the units that they reach."""
    reached = set()
    for plan, judge in _trials(placement, origin, backend.concessions):
        backend.build_images({step.placement.image for step in plan.core_steps if step.placement})
        judge(run_once(plan, backend))
        reached |= {placement.unit_for(step.task) for step in plan.core_steps}
    return reached


def _called(placement: Placement, origin: Origin, backend: "NpuBackend") -> Called:
    trials = _trials(placement, origin, backend.concessions)
    return called_by(step for plan, _ in trials for step in plan.core_steps)


def _warn_of_untried(units: set[SizedUnit | None]) -> None:
    for unit, grid in filter(None, units):
        advice = "make the operator's `example` need the same kernels"
        warnings.warn(f"no trial reaches {unit.image(grid).name}; {advice}", IronWarning, stacklevel=2)
