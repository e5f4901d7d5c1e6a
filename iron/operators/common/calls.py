"""One call of an operator: a step of the program that is being recorded, or else a program of its own."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from iron.backends import Resident, get_backend
from iron.backends.schedule import View
from iron.dataflow import Expression
from iron.errors import IronError, IronTypeError
from iron.operators.common import legacy
from iron.operators.common.arrays import as_tuple, check_arguments, like
from iron.operators.common.out import Out, check_out, listed
from iron.operators.common.trials import advising, probes
from iron.program import Array, Plan
from iron.program.arguments import split, stands_for_array
from iron.program.array import recording
from iron.program.recording import Recording
from iron.program.runner import Runner
from iron.program.tasks import Probe
from iron.program.trials import ready
from iron.tensors import as_numpy

RUNNERS = "_runners"  # the attribute in which an operator keeps them, by the shapes that they are for
_MAX_RUNNERS = 256


class _Origin(NamedTuple):
    op: Any
    inputs: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def label(self) -> str:
        return type(self.op).__name__

    def kind(self) -> Hashable:
        return f"{type(self.op).__module__}.{self.op!r} {self.op._variant(self.inputs, self.keywords)}"

    def trials(self) -> list[Probe]:
        return probes(self.op, self.op.trials(*self.inputs, **self.keywords))

    def sample(self) -> Callable[[], Any]:
        return partial(self.op, *self.op.trial_inputs(*self.inputs, **self.keywords))


def call(op: Any, inputs: tuple[Any, ...], out: Any, keywords: dict[str, Any]) -> Any:
    operands, names = _operands(op, inputs, keywords)
    if plan := recording.get():
        arrays = [
            plan.constant(each) if isinstance(each, np.ndarray | Resident) else each for each in operands
        ]
        return _declare(_Origin(op, inputs, keywords), plan, arrays, names, out)
    outs = listed(out) if out is not None and any(isinstance(each, Array) for each in listed(out)) else []
    shapes, buffers, values, has_arrays = split(operands + outs)
    runners, key = vars(op).setdefault(RUNNERS, {}), (shapes, names, type(out) if outs else None)
    try:
        runner = runners.get(key)
    except TypeError:  # an operand that is not hashable
        runner, runners = None, {}
        key = ()  # type: ignore[assignment]
    if runner is None:
        if not has_arrays and legacy.is_legacy(op):
            return legacy.call(op, inputs, out, keywords)
        runner = runners[key] = _ready(_Origin(op, inputs, keywords), operands, names, out if outs else None)
        for old in list(runners)[:-_MAX_RUNNERS]:
            runners.pop(old, None)
    if out is None:
        results = runner(buffers, values)
        result = tuple(results) if runner.structure else results[0]
        return result if has_arrays else like((*inputs, *keywords.values()), result)
    if outs:
        runner(buffers, values)
    else:
        targets = Out(out, [(view.shape, view.dtype) for view in runner.results], operands)
        targets.deliver(runner(buffers, values, targets.arrays))
    return tuple(out) if runner.structure else out


def record(op: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Recording:
    return _record(_Origin(op, inputs, keywords), *_operands(op, inputs, keywords), None)


def outputs(op: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> list[View]:
    """The shapes and dtypes of the results. It raises for inputs that are not valid."""
    return record(op, inputs, keywords).results


def _operands(
    op: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[list[Any], tuple[str, ...]]:
    """What `_plan` is given, and the keywords of the last of them."""
    if op._prepare:
        try:
            return [*map(_operand, op._prepare(*inputs, **keywords))], ()
        except TypeError:
            check_arguments(op, op._prepare, inputs, keywords)
            raise
    return [*map(_operand, inputs), *map(_operand, keywords.values())], tuple(keywords)


def _operand(value: Any) -> Any:
    kind: type = type(value)
    if value.dtype.isnative if kind is np.ndarray else not _holds_values(kind):
        return value
    with suppress(IronError):  # the operator will refuse it, by its name
        return as_numpy(value, "an input")
    return value


@cache
def _holds_values(kind: type) -> bool:
    """A tuple does not, since it may be a shape."""
    return stands_for_array(kind) or (issubclass(kind, Sequence) and not issubclass(kind, tuple))


def _ready(origin: _Origin, operands: list[Any], names: tuple[str, ...], out: Any) -> Runner:
    recorded = _record(origin, operands, names, out)
    with advising(*origin):
        return ready(recorded, get_backend(origin.op._backend_name, origin.op.target))


def _record(origin: _Origin, operands: list[Any], names: tuple[str, ...], out: Any) -> Recording:
    def function(plan: Plan, leaves: list[Any]) -> Any:
        own, outs = leaves[: len(operands)], leaves[len(operands) :]
        if legacy.is_legacy(origin.op):  # its dry run may look at the values, where there are any
            own = [a if isinstance(given, Array) else given for a, given in zip(own, operands, strict=True)]
        return _declare(
            origin, plan, own, names, None if out is None else outs[0] if isinstance(out, Array) else outs
        )

    return Recording(function, [*operands, *([] if out is None else listed(out))])


def _declare(origin: _Origin, plan: Plan, operands: Sequence[Any], names: tuple[str, ...], out: Any) -> Any:
    op, arrays = origin.op, [each for each in operands if isinstance(each, Array)]
    for each in operands:
        sizes = each.shape if isinstance(each, Array) and not op.any_length else (each,)
        if any(isinstance(size, Expression) for size in sizes):
            raise IronTypeError(
                f"{origin.label} cannot take {each}, which depends on a program's int argument"
            )
    outs = [] if out is None else listed(out)
    if not all(isinstance(each, Array) for each in outs):
        raise IronTypeError("in a program, or beside an iron.Array, `out` must be of iron.Arrays")
    count = len(operands) - len(names)
    positional, named = operands[:count], dict(zip(names, operands[count:], strict=True))
    try:
        declare = partial(op._plan, plan, *positional, **named)
        result = plan.call(origin, (op.backend, op.target), declare, arrays, outs)
    except TypeError:
        check_arguments(op, partial(getattr(op, "_run", op._plan), plan), positional, named)
        raise
    if out is None:
        return result
    results = as_tuple(result)
    check_out(out, [(each.shape, each.dtype) for each in results])
    for to, source in zip(outs, results, strict=True):
        plan.copy(to, source)
    return tuple(outs) if isinstance(result, tuple) else out
