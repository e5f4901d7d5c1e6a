"""A whole model in this process: the time of each kind of step on `cpu`, or as modelled for the NPU."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from iron.bench.llm.trials import DECODE, Feeder, Trial
from iron.llm.model import Model
from iron.llm.state import BLOCKS
from iron.program import Profile
from iron.program.cost import StepCost

# No modelled figure is called met: it leaves out the host's time, and no chip has confirmed it.
MISSED, REACHED, UNDECIDED = "MISSED", "reached in the model", "undecided"


def profiled(model: Model, trial: Trial, rounds: int) -> dict[str, Any]:
    """The fastest of the rounds."""
    feeder, profiles = Feeder(model.new_state(), trial, model.config.vocabulary, BLOCKS[model.backend]), []
    for _ in range(rounds):
        feeder.rewind()
        with Profile() as profile:
            feeder.run()
        profiles.append(profile)
    best = min(profiles, key=lambda profile: profile.seconds)
    steps = [asdict(step) for step in best.steps]
    return {"name": trial.label, **asdict(trial), "seconds": best.seconds, "steps": steps}


def modelled(model: Model, trial: Trial, targets: Mapping[str, float]) -> dict[str, Any]:
    """Decode is of one token."""
    tokens = 1 if trial.kind == DECODE else trial.tokens
    cost, target = model.cost(tokens, trial.depth), targets.get(trial.label)
    rate = tokens / cost.seconds
    alike: dict[tuple[str, str], list[StepCost]] = defaultdict(list)
    for step in cost.steps:
        alike[step.operator, step.limit].append(step)
    steps: list[dict[str, Any]] = [
        {"operator": operator, "limit": limit, "count": len(each), "seconds": sum(s.seconds for s in each)}
        for (operator, limit), each in alike.items()
    ]
    return {
        "name": trial.label,
        "tokens": tokens,
        "seconds": cost.seconds,
        "tokens_per_second": rate,
        **{
            name: getattr(cost, name) for name in ("dram_bytes", "dispatches", "image_switches", "host_steps")
        },
        "target": target,
        "verdict": verdict(rate, target, cost.host_steps),
        "steps": sorted(steps, key=lambda step: step["seconds"], reverse=True),
    }


def verdict(rate: float, target: float | None, host_steps: int) -> str | None:
    """Steps of the host count as no time, so with any, the time is only a lower bound."""
    if target is None:
        return None
    return MISSED if rate < target else UNDECIDED if host_steps else REACHED
