"""How many cycles a step's cores need, at any size, without simulating it.

The design says how often each core calls each kernel, and a small call on the same image says what each costs.
"""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

from iron.backends import get_backend
from iron.backends.host import profile
from iron.dataflow import Design, Tile
from iron.dataflow.rounds import activity
from iron.errors import DesignError
from iron.program.certify import plan_on, run_once
from iron.program.steps import CoreStep, Placement

# For each placement and sample, this has the cycles of one call of each kernel.
_measured: WeakKeyDictionary[Placement, dict[Hashable, dict[str, float]]] = WeakKeyDictionary()


def core_cycles(step: CoreStep, design: Design) -> dict[Tile, float]:
    """Bound each core's cycles by its issue slots. `design` is the step's, with its parameters bound."""
    calls = {
        tile: {name: count for name, count in events.items() if isinstance(name, str) and count}
        for tile, events in activity(design).items()
    }
    each = _kernel_cycles(step, {name for own in calls.values() for name in own})
    return {tile: sum(each[name] * count for name, count in own.items()) for tile, own in calls.items()}


def _kernel_cycles(step: CoreStep, names: set[str]) -> dict[str, float]:
    origin, placement = step.origin, step.placement
    if not (origin and placement):
        raise DesignError("a step that no operator declared has no sample, so its time cannot be modelled")
    sample, known = origin.sample(), _measured.setdefault(placement, {})
    if sample.key not in known:
        known[sample.key] = _measure(sample.call, placement)
    if not names <= known[sample.key].keys():  # The sample skips a branch, which a trial should reach.
        for trial in origin.trials():
            known[sample.key] = _measure(trial.call, placement) | known[sample.key]
    if missing := names - known[sample.key].keys():
        raise DesignError(
            f"the time of {origin.label} cannot be modelled, since none of its trials calls "
            f"{', '.join(sorted(missing))}; make the operator's `example` or `trials` need the same kernels"
        )
    return known[sample.key]


def _measure(call: Callable[[], Any], placement: Placement) -> dict[str, float]:
    """Run a call on `sim`, and return the mean cycles of each kernel on the core that calls it most.

    Other cores may have had only padding.
    """
    with profile() as runs:
        if plan := plan_on(placement, call):
            run_once(plan, get_backend("sim", placement.image.device.target))
    cores = [core for run in runs if run.design.image is placement.image for core in run.cores.values()]
    tallies = [(k.calls, k.cycles, name) for core in cores for name, k in core.kernels.items() if k.calls]
    return {name: cycles / calls for calls, cycles, name in sorted(tallies)}
