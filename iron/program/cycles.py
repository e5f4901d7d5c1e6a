"""How many cycles a step's cores need, at any size, without simulating it.

The design says how often each core calls each kernel, and a small run on the same image says what each costs.
That is the task's own sample, or else a trial call of its operator.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from iron.backends import get_backend
from iron.backends.host import CoreCounts, SimBackend, profile
from iron.dataflow import Design, Tile
from iron.dataflow.query import WORD, bind, command_words, known
from iron.dataflow.rounds import activity
from iron.errors import DesignError
from iron.program.certify import plan_on, run_once
from iron.program.steps import CoreStep, Origin, Placement

KernelCycles = dict[str, float]  # of one call of each kernel
Cores = Mapping[Tile, CoreCounts]

_task_runs: WeakKeyDictionary[Placement, dict[Hashable, Cores]] = WeakKeyDictionary()
_operator_means: WeakKeyDictionary[Placement, dict[Hashable, KernelCycles]] = WeakKeyDictionary()


def core_cycles(step: CoreStep, design: Design, values: Sequence[int]) -> dict[Tile, float]:
    """Bound each core's cycles by its issue slots. `design` is the step's, bound to these parameters."""
    calls = {
        tile: {name: count for name, count in events.items() if isinstance(name, str) and count}
        for tile, events in activity(design).items()
    }
    names = {name for own in calls.values() for name in own}
    sampled = _run_sample(step, values)
    each = _means(sampled.values())
    if not names <= each.keys() and step.origin and step.placement:
        each = _of_operator(step.origin, step.placement, names - each.keys()) | each
    if missing := names - each.keys():
        raise DesignError(
            f"the time of {step.label} cannot be modelled, since none of its trials calls "
            f"{', '.join(sorted(missing))}; make the operator's `example` or `trials` need the same kernels"
        )

    def cycles(tile: Tile, name: str, count: int) -> float:
        """Where a core made as many calls in the sample, those say more than the mean of another's."""
        counted = sampled[tile].kernels[name] if sampled else None
        return counted.cycles if counted and counted.calls == count else each[name] * count

    return {tile: sum(cycles(tile, *pair) for pair in own.items()) for tile, own in calls.items()}


def _run_sample(step: CoreStep, values: Sequence[int]) -> Cores:
    sample = step.task.sample(values)
    if sample is None or step.placement is None:
        return {}
    design = bind(step.placement.design(sample), values)
    words = {offset: known(word) for offset, word in command_words(design).items()}
    key, measured = (sample, tuple(words.values())), _task_runs.setdefault(step.placement, {})
    if key not in measured:
        buffers = [_ordinary_values(known(nbytes)) for nbytes in design.sequence.arguments]
        if words:
            buffers[-1].fill(0)
            buffers[-1].view(np.int32)[[offset // WORD for offset in words]] = list(words.values())
        sim = get_backend("sim", design.image.device.target)
        assert isinstance(sim, SimBackend)
        with profile() as runs:
            sim.simulate(design, buffers)
        measured[key] = runs[0].cores
    return measured[key]


def _ordinary_values(nbytes: int) -> np.ndarray:
    """Make bytes that are finite, and neither tiny nor huge, as bf16, f16, f32 or e4m3."""
    halves = np.random.default_rng(0).integers(0, 1 << 16, nbytes // 2 + 1, np.uint16)
    return (halves & 0x83BF | 0x3C00).view(np.uint8)[:nbytes]


def _of_operator(origin: Origin, placement: Placement, names: set[str]) -> KernelCycles:
    key, measured = origin.kind(), _operator_means.setdefault(placement, {})
    if key not in measured:
        measured[key] = _of_call(origin.sample(), placement)
    if not names <= measured[key].keys():  # The sample skips a branch, which a trial should reach.
        for trial in origin.trials():
            measured[key] = _of_call(trial.call, placement) | measured[key]
    return measured[key]


def _of_call(call: Callable[[], Any], placement: Placement) -> KernelCycles:
    with profile() as runs:
        if plan := plan_on(placement, call):
            run_once(plan, get_backend("sim", placement.image.device.target))
    return _means(core for run in runs if run.design.image is placement.image for core in run.cores.values())


def _means(cores: Iterable[CoreCounts]) -> KernelCycles:
    """Take each kernel's mean on the core that gives it the most work. Others may have had only padding."""
    tallies = [(k.cycles, k.calls, name) for core in cores for name, k in core.kernels.items() if k.calls]
    return {name: cycles / calls for cycles, calls, name in sorted(tallies)}
