"""The cycles of a step of any size, without simulating it.

A design says how often each kernel is called, and a small call on the same image, on `sim`, what each costs.
"""

from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakKeyDictionary

from iron.backends import get_backend
from iron.backends.host.counts import profile
from iron.dataflow import Design
from iron.dataflow.rounds import activity
from iron.program.linking import Placed
from iron.program.placement import Group
from iron.program.trials import Rehearsal

_costs: WeakKeyDictionary[Group, dict[Hashable, dict[str, float]]] = WeakKeyDictionary()


def busiest_core(placed: Placed, design: Design) -> float:
    """Its cycles, as the issue slots bound them. `design` is the step's, with its parameters filled in."""
    _, work, group = placed
    if not (work and work.origin and group):
        return 0
    known, kind = _costs.setdefault(group, {}), work.origin.kind()
    calls = [
        {k: n for k, n in events.items() if isinstance(k, str) and n} for events in activity(design).values()
    ]
    if kind not in known:
        known[kind] = _measure(work.origin.sample(), group)
    if any(name not in known[kind] for core in calls for name in core):  # a branch that the sample skips
        for trial in work.origin.trials():
            known[kind] = _measure(trial.call, group) | known[kind]
        known[kind] = {name: 0.0 for core in calls for name in core} | known[kind]
    return max(sum(known[kind][name] * count for name, count in core.items()) for core in calls)


def _measure(call: Callable[[], Any], group: Group) -> dict[str, float]:
    """The mean of a call, on the core that makes the most of them: others may have had only padding."""
    with profile() as runs:
        if (rehearsal := Rehearsal(call, group)).linked:
            rehearsal.run(get_backend("sim", group.image.device.target))
    cores = (core for run in runs if run.design.image is group.image for core in run.cores.values())
    tallies = sorted(
        (k.calls, k.cycles, name) for core in cores for name, k in core.kernels.items() if k.calls
    )
    return {name: cycles / calls for calls, cycles, name in tallies}
