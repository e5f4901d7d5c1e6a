"""Running a lowered plan: its buffers go in, and its results come out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from iron.backends import Backend
from iron.backends.buffers import BYTE, HostBuffer, Role, Store, Variable, View, on_host
from iron.dataflow.expression import Expression, evaluate
from iron.errors import IronValueError
from iron.program import deferred
from iron.program.array import Array, store_of
from iron.program.parameters import Computed
from iron.program.plan import Plan, check_guards, with_derived
from iron.program.profile import profiling, step_kinds
from iron.program.views import is_whole
from iron.tensors import empty, maker

Replan = Callable[[], Plan]  # This gives the optimized plan of the call again.


class Executable:
    """A plan, prepared on one back end. It keeps no steps, which would keep the traced call's inputs."""

    def __init__(self, plan: Plan, backend: Backend) -> None:
        self.structure = plan.structure
        self.results = plan.results
        self._guards = plan.guards
        self._derived = plan.derived
        self._outputs = plan.output_stores
        self._computed = list(plan.computed.values())
        arguments = (*plan.input_stores, *plan.output_stores, *plan.computed)
        self._numbers = {store: number for number, store in enumerate(arguments)}
        self._takes_arrays = any(store.role is Role.STATE for store in plan.input_stores)
        # Usually each result is all of an output, and is made in its own shape.
        whole_stores = [_whole_store(result) for result in self.results]
        self._is_direct = not self._takes_arrays and whole_stores == self._outputs
        self._makers = [maker(view.shape, view.dtype) for view in self.results] if self._is_direct else []
        buffers = [view.store.buffer for each in plan.dispatches for view in each.views]
        self._closed_over = {buffer for buffer in buffers if isinstance(buffer, Variable)}
        self._step_kinds = step_kinds(plan)
        self._run = backend.prepare(arguments, plan.dispatches)

    def __call__(
        self,
        buffers: list[HostBuffer],
        values: Sequence[int],
        into: list[np.ndarray] | None = None,
        replan: Replan | None = None,
    ) -> list[Any]:
        """Return the leaves of the result. `into` offers contiguous arrays for them, which it may use.

        Only the NPU's executable, in retry.py, uses `replan`.
        """
        if (self._takes_arrays or self._closed_over) and deferred.waiting:
            deferred.before_writing()
        if values:
            values = with_derived(self._derived, values)
            check_guards(self._guards, values)
        outputs: list[Any]
        if self._is_direct:
            outputs = into or [make() for make in self._makers]
        else:
            outputs = self._output_buffers(buffers)
        given = [*map(_contiguous, buffers), *outputs]
        for compute in self._computed:
            given.append(compute(values))
        if profile := profiling.get():
            profile.time_steps(self._run, self._step_kinds, given, values)
        else:
            self._run(given, values)
        return outputs if self._is_direct else [self._result(each, given, values) for each in self.results]

    def _output_buffers(self, inputs: list[HostBuffer]) -> list[Any]:
        if any(isinstance(buffer, Variable) and buffer in self._closed_over for buffer in inputs):
            raise IronValueError("an Array is an argument of a program that also closes over it; do one")
        outputs = [empty((store.nbytes,), BYTE) for store in self._outputs]
        return [Variable(output) for output in outputs] if self._takes_arrays else outputs

    def _result(self, result: Any, given: list[HostBuffer], values: Sequence[int]) -> Any:
        if isinstance(result, Expression):
            return evaluate(result, values)
        if isinstance(result, Computed):
            return result.compute(values)
        if not isinstance(result, View):
            return result
        buffer = result.store.buffer or given[self._numbers[result.store]]
        if isinstance(buffer, Variable):
            shape = tuple(evaluate(count, values) for count in result.shape)
            offset = evaluate(result.offset, values)
            array = Array.of(replace(result, store=store_of(buffer), offset=offset, shape=shape))
            return array if self._takes_arrays else array.numpy()
        data = result.over(on_host(buffer), values)
        if self._takes_arrays:
            return Array(data)
        return data if result.store in self._outputs and data.flags.c_contiguous else data.copy()


def _whole_store(result: Any) -> Store | None:
    """Return the store of which the result is all, if it is."""
    return result.store if isinstance(result, View) and is_whole(result) else None


def _contiguous(buffer: HostBuffer) -> HostBuffer:
    if type(buffer) is np.ndarray and not buffer.flags.c_contiguous:
        return np.ascontiguousarray(buffer)
    return buffer
