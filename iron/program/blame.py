"""Narrows a fault on the device down to the kernels that are likeliest to have caused it."""

from collections import Counter
from collections.abc import Iterable, Sequence

from iron.backends.npu.ladder import Suspect
from iron.dataflow import Image, KernelSource
from iron.dataflow.merge import before_merging
from iron.dataflow.query import bind, calls
from iron.dataflow.rounds import activity
from iron.program.plan import Plan
from iron.program.steps import CoreStep

Called = dict[KernelSource, Image]  # These are the kernels that some work calls, and the image of each.


def called_by(steps: Iterable[CoreStep], values: Sequence[int] = ()) -> Called:
    """Find the kernels that some lowered steps really call, of all those in their images."""
    called: Called = {}
    for design in {step.lowered.design for step in steps if step.lowered}:
        names = {name for events in activity(bind(design, values)).values() for name in events}
        sources = (call.kernel.source for call in calls(design.image) if call.kernel.name in names)
        called |= dict.fromkeys(sources, design.image)
    return called


def suspects(failed: Sequence[tuple[Called, Exception]], passed: Iterable[Called]) -> list[Suspect]:
    """For each failure, choose the kernels that the fewest successes call, and of those the most failures."""
    successes = Counter(before_merging(source) for called in passed for source in called)
    failures = Counter(before_merging(source) for called, _ in failed for source in called)
    found: dict[frozenset[KernelSource], Suspect] = {}
    for called, fault in failed:
        ranks = {s: (successes[before_merging(s)], -failures[before_merging(s)]) for s in called}
        worst = [source for source, rank in ranks.items() if rank == min(ranks.values())]
        image = called[worst[0]]
        kernels = [source for source in worst if called[source] is image]
        found.setdefault(frozenset(kernels), Suspect(kernels, image, fault))
    return list(found.values())


def step_suspects(plan: Plan, failed: dict[int, Exception], values: Sequence[int]) -> list[Suspect]:
    """Do the same for steps of a linked plan, by their indices. Other operators' steps count as sound."""
    steps = {index: step for index, step in enumerate(plan.steps) if isinstance(step, CoreStep)}
    faults = {steps[index].label: (steps[index], fault) for index, fault in failed.items()}
    others = {step.label for step in steps.values()} - faults.keys()
    return suspects(
        [(called_by([step], values), fault) for step, fault in faults.values()],
        [called_by((step for step in steps.values() if step.label == label), values) for label in others],
    )
