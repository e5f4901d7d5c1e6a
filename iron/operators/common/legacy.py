"""The adapter for operators that have `_run(run, ...)`, which executes, in place of `_plan`, which declares.

Alone, one runs as it always did. In a program it is a step of the host, which makes its own dispatches.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from iron.backends import HostBuffer, get_backend
from iron.dataflow import Design
from iron.operators.common.arrays import as_tuple, check_arguments, like
from iron.operators.common.run import Run
from iron.operators.common.trials import advising, run_trials
from iron.program import Array, Plan
from iron.program.array import recording


def is_legacy(op: Any) -> bool:
    return hasattr(op, "_run")


def call(op: Any, inputs: Sequence[Any], out: Any, keywords: dict[str, Any]) -> Any:
    def trial() -> None:
        launch = get_backend(op._backend_name, op.target).run
        run_trials(op, op.trials(*inputs, **keywords), partial(op._run, Run(launch)))

    def launch(design: Design, buffers: Sequence[HostBuffer]) -> None:
        backend = get_backend(op._backend_name, op.target)
        with advising(op, inputs, keywords):
            backend.certify(design.image, trial)
            backend.run(design, buffers)

    given = (*inputs, *keywords.values())
    run = Run(launch, out, given)
    try:
        result = op._run(run, *inputs, **keywords)
    except TypeError:
        check_arguments(op, partial(op._run, run), inputs, keywords)
        raise
    if out is None:
        return like(given, result)
    run.deliver()
    return tuple(out) if isinstance(result, tuple) else out


def declare(op: Any, plan: Plan, inputs: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if not is_legacy(op):
        raise NotImplementedError(f"{type(op).__name__} must have a `_plan`")
    given = [*inputs, *keywords.values()]
    arrays = [each for each in given if isinstance(each, Array)]

    def arguments(values: Sequence[np.ndarray]) -> tuple[list[Any], dict[str, Any]]:
        left = iter(values)
        filled = [next(left) if isinstance(each, Array) else each for each in given]
        return filled[: len(inputs)], dict(zip(keywords, filled[len(inputs) :], strict=True))

    def step(*values: np.ndarray) -> None:
        (positional, named), out = arguments(values), values[len(arrays) :]
        call(op, positional, out if isinstance(result, tuple) else out[0], named)

    designs, result = _dry_run(op, *arguments([np.zeros(each.shape, each.dtype) for each in arrays]))
    outputs = plan.outputs(*((each.shape, each.dtype) for each in as_tuple(result)))
    result, step.__name__ = () if isinstance(result, tuple) else None, type(op).__name__
    plan.host(step, arrays, outputs, designs)
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def all_designs(op: Any, inputs: Sequence[Any], keywords: dict[str, Any]) -> list[Design]:
    calls = [(inputs, keywords), *((trial.inputs, {}) for trial in op.trials(*inputs, **keywords))]
    return list(
        dict.fromkeys(design for each in calls for design in _dry_run(op, *each, every_design=True)[0])
    )


def _dry_run(
    op: Any, inputs: Sequence[Any], keywords: dict[str, Any], every_design: bool = False
) -> tuple[list[Design], Any]:
    designs: list[Design] = []
    run = Run(lambda design, _: designs.append(design), every_design=every_design)
    token = recording.set(None)  # operators that it calls must run, and not be recorded
    try:
        return designs, op._run(run, *inputs, **keywords)
    finally:
        recording.reset(token)
