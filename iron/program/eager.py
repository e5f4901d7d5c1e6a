"""Runs the arithmetic that has waited outside a program, as a program."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from iron.backends import backend_name, default_target
from iron.backends.buffers import Variable
from iron.program import deferred
from iron.program.array import Array, store_of
from iron.program.program import Program
from iron.program.views import contiguous, is_whole


@dataclass(frozen=True)
class _Recipe:
    """A chain of NumPy calls, without its values. Chains with the same recipe and shapes share a plan.

    Each call has its name, its dtype and its operands. An operand is the number of an input, or the number of an
    earlier call with the shape in which that is read.
    """

    calls: tuple[tuple[str, np.dtype, tuple[int | tuple[int, tuple[int, ...]], ...]], ...]


def _replay(recipe: _Recipe, inputs: list[Any], out: Array) -> None:
    results: list[Array] = []
    for name, dtype, operands in recipe.calls:
        values = [inputs[x] if isinstance(x, int) else results[x[0]].reshape(x[1]) for x in operands]
        results.append(out._apply(name, *values, dtype=dtype))
    out[...] = results[-1].reshape(out.shape)


@cache
def _replaying(backend: str, target: str) -> Program:
    return Program(_replay, backend=backend, target=target)


def _compute(result: Variable) -> None:
    calls: list[Any] = []
    inputs: list[Any] = []
    numbers: dict[Variable, int] = {}

    def operand(value: Any) -> Any:
        buffer = value.where.store.buffer if isinstance(value, Array) else None
        if isinstance(buffer, Variable) and buffer in deferred.waiting and is_whole(value.where):
            return call(buffer), value.shape
        inputs.append(value)
        return len(inputs) - 1

    def call(variable: Variable) -> int:
        if variable not in numbers:
            name, operands, dtype, _ = deferred.waiting[variable]
            calls.append((name, dtype, tuple(map(operand, operands))))
            numbers[variable] = len(calls) - 1
        return numbers[variable]

    call(result)
    dtype = deferred.waiting[result].dtype
    out = Array.of(contiguous(store_of(result), 0, [result.data.nbytes // dtype.itemsize], dtype))
    recipe = _Recipe(tuple(calls))
    if any(name == "matmul" for name, _, _ in calls):  # Weights must be constants, so this plan is not kept.
        Program(lambda out: _replay(recipe, inputs, out))(out)
    else:
        _replaying(backend_name(), default_target())(recipe, inputs, out)


deferred.compute = _compute
