"""One call of an operator: steps of the plan that is being traced, or else a program of its own."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from iron.backends.npu import MissingBuildError
from iron.dataflow import Expression
from iron.dataflow.expression import evaluate
from iron.errors import DeviceError, IronError, IronTypeError
from iron.operators.common.arrays import as_tuple, check_arguments, like
from iron.operators.common.out import NumpyOut, check_out, listed
from iron.operators.common.trials import Trial
from iron.program import Array, Plan
from iron.program.compile import PlanCache
from iron.program.optimize import optimize
from iron.program.parameters import as_computed, librarys_turn, pinned, sample, unwrap
from iron.program.plan import current_plan
from iron.program.retry import NpuExecutable
from iron.program.run import Executable
from iron.program.steps import TrialCall
from iron.program.trace import split, stands_for_array, trace
from iron.tensors import as_numpy

CACHE = "_plan_cache"  # An operator keeps its executables in this attribute.
_MAX_PLANS = 256


class OperatorCall(NamedTuple):
    """An operator and what the user gave it. It is the origin of the steps that it declares."""

    op: Any
    inputs: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def label(self) -> str:
        return type(self.op).__name__

    def kind(self) -> Hashable:
        return self.trials_name()

    def trials_name(self) -> str:
        return f"{type(self.op).__module__}.{self.op!r} {self.op._variant(self.inputs, self.keywords)}"

    def trials(self) -> list[TrialCall]:
        trials = self.op.trials(*self.inputs, **self.keywords)
        return [TrialCall(partial(self.op, *each.inputs), partial(_judge, self.op, each)) for each in trials]

    def sample(self) -> Callable[[], Any]:
        return partial(self.op, *self.op.trial_inputs(*self.inputs, **self.keywords))


def _judge(op: Any, trial: Trial, result: Any) -> None:
    if fault := trial.fault(op, result):
        raise DeviceError(f"on {trial.label}, {op!r} differs from its reference {fault}")


def call(op: Any, inputs: tuple[Any, ...], out: Any, keywords: dict[str, Any]) -> Any:
    if plan := current_plan():
        with librarys_turn():
            return _call_in_program(plan, op, inputs, out, keywords)

    operands, names = _operands(op, inputs, keywords)
    # Arrays to write are arguments of the plan, but NumPy arrays are filled from its results.
    writes_arrays = out is not None and any(isinstance(each, Array) for each in listed(out))
    if writes_arrays and any(each is None for each in listed(out)):
        raise IronTypeError("only in a program may `out` have None for a result")
    arguments = split(operands + listed(out) if writes_arrays else operands)
    key = arguments.signature, names, type(out) if writes_arrays else None
    replan = partial(_trace, op, inputs, keywords, operands, names, out if writes_arrays else None)
    try:
        executable = vars(op)[CACHE].executables[key]
    except (KeyError, TypeError):
        executable = _compile(OperatorCall(op, inputs, keywords), key, replan())

    if out is None:
        results = executable(arguments.buffers, arguments.values, None, replan)
        result = tuple(results) if executable.structure else results[0]
        return result if arguments.has_arrays else like((*inputs, *keywords.values()), result)
    if writes_arrays:
        executable(arguments.buffers, arguments.values, None, replan)
    else:
        targets = NumpyOut(out, [(view.shape, view.dtype) for view in executable.results], operands)
        targets.deliver(executable(arguments.buffers, arguments.values, targets.arrays, replan))
    return tuple(out) if executable.structure else out


def _call_in_program(plan: Plan, op: Any, inputs: tuple[Any, ...], out: Any, keywords: dict[str, Any]) -> Any:
    floats = as_computed if op.floats_vary else pinned
    operands, names = _operands(op, *_each(lambda value: floats(unwrap(value)), inputs, keywords))
    for each in [] if out is None else listed(out):
        plan.given(each)
    origin = OperatorCall(
        op, *_each(lambda value: _in_this_call(plan, sample(unwrap(value))), inputs, keywords)
    )
    return _declare(origin, plan, [plan.given(each) for each in operands], names, out)


def _in_this_call(plan: Plan, value: Any) -> Any:
    """Trials and reports need a number in place of each int argument, and any will do."""
    if type(value) in (tuple, list):
        return type(value)(_in_this_call(plan, each) for each in value)
    return evaluate(value, plan.values) if isinstance(value, Expression) else value


def _each(
    function: Callable[[Any], Any], inputs: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return tuple(map(function, inputs)), {name: function(value) for name, value in keywords.items()}


def plan_of(op: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Plan:
    """Trace and optimize a call. This raises for inputs that are not valid."""
    operands, names = _operands(op, inputs, keywords)
    return _trace(op, inputs, keywords, operands, names, None)


def _operands(
    op: Any, inputs: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[list[Any], tuple[str, ...]]:
    """Return what `_plan` is given, and the keywords of the last of them."""
    if op._prepare:
        try:
            return [*map(_operand, op._prepare(*inputs, **keywords))], ()
        except TypeError:
            check_arguments(op, op._prepare, inputs, keywords)
            raise
    return [*map(_operand, inputs), *map(_operand, keywords.values())], tuple(keywords)


def _operand(value: Any) -> Any:
    kind: type = type(value)
    is_ready = value.dtype.isnative if kind is np.ndarray else not _holds_values(kind)
    if is_ready:
        return value
    with suppress(IronError):  # The operator will refuse it, by its name.
        return as_numpy(value, "an input")
    return value


@cache
def _holds_values(kind: type) -> bool:
    """Tell arrays and lists from all else. A tuple does not count, since it may be a shape."""
    return stands_for_array(kind) or (issubclass(kind, Sequence) and not issubclass(kind, tuple))


def _trace(
    op: Any,
    inputs: tuple[Any, ...],
    keywords: dict[str, Any],
    operands: list[Any],
    names: tuple[str, ...],
    out: Any,
) -> Plan:
    origin = OperatorCall(op, inputs, keywords)

    def function(plan: Plan, placeholders: list[Any]) -> Any:
        own, outs = placeholders[: len(operands)], placeholders[len(operands) :]
        return _declare(origin, plan, own, names, outs[0] if isinstance(out, Array) else outs or None)

    return optimize(trace(function, split(operands if out is None else operands + listed(out))))


def _compile(origin: OperatorCall, key: Any, plan: Plan) -> Executable | NpuExecutable:
    plans: PlanCache = vars(origin.op).setdefault(CACHE, PlanCache(_MAX_PLANS))
    try:
        hash(key)
    except TypeError:  # An operand cannot be hashed, so this call's executable is not kept.
        plans, key = PlanCache(1), ()
    try:
        return plans.add_executable(key, plan)
    except MissingBuildError as error:
        raise MissingBuildError(
            f"{error}\nRun this where the toolchain is, and then `iron cache import DIR` here:\n"
            f"  {origin.op.compile_command(*origin.inputs, **origin.keywords)} --output DIR"
        ) from None


def _declare(
    origin: OperatorCall, plan: Plan, operands: Sequence[Any], names: tuple[str, ...], out: Any
) -> Any:
    """Have the operator declare its steps, and deliver its results to `out`, if that is given."""
    op = origin.op
    _refuse_parameters(origin, operands)
    outs = [] if out is None else listed(out)
    if not all(isinstance(each, Array) or each is None for each in outs):
        raise IronTypeError("in a program, or beside an iron.Array, `out` must be of iron.Arrays")
    count = len(operands) - len(names)
    positional = operands[:count]
    named = dict(zip(names, operands[count:], strict=True))
    plan.run_on(op._backend_name, op.target, origin.label)
    try:
        with plan.operator_call(origin, [each for each in operands if isinstance(each, Array)], outs):
            result = op._plan(plan, *positional, **named)
    except TypeError:
        check_arguments(op, partial(op._plan, plan), positional, named)
        raise
    if out is None:
        return result
    results = as_tuple(result)
    if len(outs) == len(results) > 1:  # None leaves a result where the operator has put it.
        out = outs = [result if to is None else to for to, result in zip(outs, results, strict=True)]
    check_out(out, [(each.shape, each.dtype) for each in results])
    for to, source in zip(outs, results, strict=True):
        plan.copy(to, source)
    return tuple(outs) if isinstance(result, tuple) else out


def _refuse_parameters(origin: OperatorCall, operands: Sequence[Any]) -> None:
    for each in operands:
        if origin.op.ints_vary and isinstance(each, Expression):
            continue
        sizes = each.where.shape if isinstance(each, Array) and not origin.op.any_length else (each,)
        if any(isinstance(size, Expression) for size in sizes):
            raise IronTypeError(
                f"{origin.label} cannot take {each}, which depends on a program's int argument"
            )
