"""Each case of an operator, as `.cost()` models it on each NPU."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from iron.operators import OPERATORS, Case
from iron.program import Cost
from iron.program.timing import NPUS


def report(
    names: Sequence[str], shape: tuple[int, int], progress: Callable[[int, int], None]
) -> dict[str, Any]:
    """Model every case of the named operators, for `iron bench --modelled`."""
    chosen = [(name, case, target) for target in NPUS for name in names for case in OPERATORS[name].cases]
    results: list[dict[str, Any]] = []
    for name, case, target in chosen:
        progress(len(results), len(chosen))
        results.append(_model(name, case, target, shape))
    npus = {target: asdict(npu) for target, npu in NPUS.items()}
    return {"modelled": True, "npus": npus, "shape": shape, "operators": results}


def _model(name: str, case: Case, target: str, shape: tuple[int, int]) -> dict[str, Any]:
    op = OPERATORS[name](**case.options, backend="cpu", target=target)
    cost = op.cost(*op.example(shape, **case.variant))
    return {"operator": type(op).__name__, "case": case.label, "target": target, **summary(cost)}


def summary(cost: Cost) -> dict[str, Any]:
    """The totals of a cost. Its `limit` is what holds back the steps that take most of the time."""
    seconds_by_limit: dict[str, float] = defaultdict(float)
    for step in cost.steps:
        seconds_by_limit[step.limit] += step.seconds
    return {
        "seconds": cost.seconds,
        "limit": max(seconds_by_limit, key=seconds_by_limit.__getitem__, default=""),
        "dram_bytes": cost.dram_bytes,
        "dispatches": cost.dispatches,
        "image_switches": cost.image_switches,
        "host_steps": cost.host_steps,
    }
