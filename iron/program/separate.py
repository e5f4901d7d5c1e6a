"""Before placing: whether some steps are better off in an image of their own.

Units that share an image take cores from each other, and a further image costs two switches. So a few small
steps beside many large matmuls should go apart, but only if the shapes are large. The ways to go apart depend
on no shape, and are few, so that a bundle can hold them all. The cost model chooses among them.
"""

import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from weakref import WeakKeyDictionary

from iron.backends.npu.concessions import Concessions
from iron.dataflow.query import bind
from iron.errors import BuildError, DesignError
from iron.program.cycles import core_cycles
from iron.program.place import join_units, place
from iron.program.plan import Plan
from iron.program.steps import CoreStep, Placement
from iron.program.timing import COMPUTE_FACTOR, NPUS, gap_seconds, moving_seconds

_MOST_VISITS = 3  # A unit that the steps come back to more often would switch too often.
_MOST_APART = 3  # For more units, an image each would make bundles large.
_LEAST_GAIN = 0.02  # For less, one image is simpler.

Parts = tuple[int, ...]  # This has a number for each step of the cores. Unequal ones never share an image.

_chosen: WeakKeyDictionary[Plan, Parts | None] = WeakKeyDictionary()


def separate(plan: Plan) -> Plan:
    """Return the plan, in the parts that the model finds fastest."""
    if plan.is_separated or plan.companions:  # One that shares its images must stay on them.
        return plan
    if plan not in _chosen:
        _chosen[plan] = _fastest(plan)
    parts = _chosen[plan]
    return plan if parts is None else _in_parts(plan, parts)


def separations(plan: Plan) -> list[Plan]:
    """Return the plan in each way that some shape might choose."""
    ways = [] if plan.companions else _ways(plan)
    units = [step.task.unit for step in plan.core_steps]
    if any(unit.share > 1 for unit in units) and not any(unit.takes_blocks for unit in units):
        ways = [parts for parts in ways if _may_gain(plan, parts)]  # A GEMV's rows are few at any shape.
    if not ways:
        return [plan]
    whole = _placements(plan)
    options = [_in_parts(plan, parts) for parts in ways]
    larger = [each for each in options if _grows(plan.core_steps, whole, _placements(each))]
    return [_in_parts(plan, (0,) * len(units)), *larger] if larger else [plan]


def _ways(plan: Plan) -> list[Parts]:
    """List the ways to part the steps. The steps of one operator call stay together."""
    steps = plan.core_steps
    _, units = join_units([step.task for step in steps], Concessions())
    if len(set(units)) < 2:
        return []
    heaviest = max(step.task.unit.share for step in steps)
    main = [index for index, step in enumerate(steps) if step.task.unit.share == heaviest]
    origins = [id(step.origin) for step in steps]
    ways = [
        parts
        for parts in dict.fromkeys([*_without_visitors(units, main), *_halves(units, main)])
        if len(set(zip(origins, parts, strict=True))) == len(set(origins))
    ]
    if len(set(origins)) > 1 and len(set(units)) <= _MOST_APART and _lacks_cores(plan, main):
        ways.append(tuple(units))
    scores = {}
    for parts in ways:
        placements = _placements(_in_parts(plan, parts))
        scores[parts] = [-_switches(placements), *(_cores(steps[i], placements[i]) for i in main)]
    # Leave out each way that another beats, with no more switches and no fewer cores for any main step.
    return [
        parts
        for parts, own in scores.items()
        if not any(other != own and all(map(operator.ge, other, own)) for other in scores.values())
    ]


def _lacks_cores(plan: Plan, main: list[int]) -> bool:
    """Tell whether a GEMM has lost a quarter of its cores. Then each unit may be worth an image."""
    steps, placements = plan.core_steps, _placements(plan)
    gemms = [i for i in main if steps[i].task.unit.takes_blocks]
    return any(_cores(steps[i], placements[i]) <= 0.75 * steps[i].task.grids[0].cores for i in gemms)


def _without_visitors(units: list[int], main: list[int]) -> Iterator[Parts]:
    """Set apart the units that seldom come between the main steps, those that do so least first."""
    main_units = {units[index] for index in main}
    visits = {}
    for unit in set(units) - main_units:
        turns = groupby(each for each in units if each == unit or each in main_units)
        visits[unit] = [each for each, _ in turns].count(unit)
    for most in sorted({count for count in visits.values() if count <= _MOST_VISITS}):
        yield tuple(int(unit in visits and visits[unit] <= most) for unit in units)


def _halves(units: list[int], main: list[int]) -> Iterator[Parts]:
    """Cut where a unit is first or last used, if a third of the main steps can then do without it."""
    for unit in dict.fromkeys(units):
        first, end = units.index(unit), len(units) - units[::-1].index(unit)
        before, after = [i for i in main if i < first], [i for i in main if i >= end]
        for cut, freed in ((first, before), (end, after)):
            if 3 * len(freed) >= len(main):
                yield tuple(int(index >= cut) for index in range(len(units)))


def _in_parts(plan: Plan, parts: Parts) -> Plan:
    numbers = iter(parts)
    plan = plan.with_steps(
        [replace(s, part=next(numbers)) if isinstance(s, CoreStep) else s for s in plan.steps]
    )
    plan.is_separated = True
    return plan


def _fastest(plan: Plan) -> Parts | None:
    best = None
    if ways := [parts for parts in _ways(plan) if _may_gain(plan, parts)]:
        with suppress(
            BuildError, DesignError
        ):  # The model needs the host's compiler, and each unit's trials.
            seconds = {parts: _modelled_seconds(_in_parts(plan, parts)) for parts in ways}
            fastest = min(seconds, key=seconds.__getitem__)
            best = fastest if seconds[fastest] < (1 - _LEAST_GAIN) * _modelled_seconds(plan) else None
    return best


def _may_gain(plan: Plan, parts: Parts) -> bool:
    """Bound the gain generously, since the model itself first runs samples on `sim`, which takes a while."""
    npu, whole, apart = NPUS[plan.target], _placements(plan), _placements(_in_parts(plan, parts))
    cycles = 0.0
    for step, before, after in zip(plan.core_steps, whole, apart, strict=True):
        nbytes = sum(
            view.store.nbytes if not isinstance(view.nbytes, int) else view.nbytes for view in step.views
        )
        cycles += step.task.most_cycles(nbytes) * max(1 / _cores(step, before) - 1 / _cores(step, after), 0)
    return cycles / npu.clock_hz > (_switches(apart) - _switches(whole)) * npu.switch_seconds and cycles > 0


def _modelled_seconds(plan: Plan) -> float:
    """Add up what the cost model does, but for prefetching, which is much the same either way."""
    npu, steps = NPUS[plan.target], place(plan).core_steps
    seconds: dict[object, float] = {}  # Steps that are alike are timed once.
    for step in steps:
        if step.placement and (step.task, step.placement) not in seconds:
            design = bind(step.placement.design(step.task), plan.values)
            cycles = max(core_cycles(step, design, plan.values).values(), default=0)
            limits = [*moving_seconds(design, npu).values(), COMPUTE_FACTOR * cycles / npu.clock_hz]
            seconds[step.task, step.placement] = gap_seconds(design, npu) + max(limits)
    switches = _switches(_placements(plan)) * (npu.switch_seconds + npu.dispatch_seconds)
    return switches + sum(seconds[step.task, step.placement] for step in steps)


def _placements(plan: Plan) -> list[Placement]:
    return [step.placement for step in place(plan).core_steps if step.placement]


def _switches(placements: list[Placement]) -> int:
    """When calls repeat, the switch from the last image back to the first counts too."""
    return len([i for i, each in enumerate(placements) if each is not placements[i - 1]])


def _cores(step: CoreStep, placement: Placement) -> int:
    sized = placement.unit_for(step.task)
    assert sized is not None
    return sized.grid.cores


def _grows(steps: Sequence[CoreStep], whole: list[Placement], apart: list[Placement]) -> bool:
    return any(_cores(step, b) > _cores(step, a) for step, a, b in zip(steps, whole, apart, strict=True))
