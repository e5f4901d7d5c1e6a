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
from iron.program.views import contiguous


@dataclass(frozen=True)
class _ChainShape:
    """A chain of NumPy calls, without its values. Chains with the same recipe and shapes share a plan.

    Each call has its name, its dtype and its operands. An operand is the number of an input, or that of an
    earlier call with the shape in which that is read.
    """

    calls: tuple[tuple[str, np.dtype, tuple[int | tuple[int, tuple[int, ...]], ...]], ...]


def _replay(recipe: _ChainShape, inputs: list[Any], out: Array) -> None:
    results: list[Array] = []
    for name, dtype, operands in recipe.calls:
        values = [inputs[x] if isinstance(x, int) else results[x[0]].reshape(x[1]) for x in operands]
        results.append(out._apply(name, *values, dtype=dtype))
    out[...] = results[-1].reshape(out.shape)


@cache
def _replaying(backend: str, target: str) -> Program:
    return Program(_replay, backend=backend, target=target)


class _Chain:
    """Collects the calls that a result waits for, each after its operands."""

    def __init__(self, result: Variable) -> None:
        self.calls: list[Any] = []
        self.inputs: list[Any] = []
        self._numbers: dict[Variable, int] = {}
        self._call(result)

    def _call(self, variable: Variable) -> int:
        if variable not in self._numbers:
            name, operands, dtype, _ = deferred.waiting[variable]
            self.calls.append((name, dtype, tuple(map(self._operand, operands))))
            self._numbers[variable] = len(self.calls) - 1
        return self._numbers[variable]

    def _operand(self, value: Any) -> Any:
        buffer = value.where.store.buffer if isinstance(value, Array) else None
        if isinstance(buffer, Variable) and buffer in deferred.waiting:
            return self._call(buffer), value.shape
        self.inputs.append(value)
        return len(self.inputs) - 1


def _compute(result: Variable) -> None:
    chain = _Chain(result)
    calls, inputs = chain.calls, chain.inputs
    dtype = deferred.waiting[result].dtype
    out = Array.of(contiguous(store_of(result), 0, [result.data.nbytes // dtype.itemsize], dtype))
    recipe = _ChainShape(tuple(calls))
    if any(name == "matmul" for name, _, _ in calls):  # Weights must be constants, so this plan is not kept.
        Program(lambda out: _replay(recipe, inputs, out))(out)
    else:
        _replaying(backend_name(), default_target())(recipe, inputs, out)


deferred.compute = _compute
