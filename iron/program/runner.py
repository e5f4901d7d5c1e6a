"""A recording, made ready to run on one back end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from iron.backends import Backend
from iron.backends.buffers import HostBuffer, Variable, on_host
from iron.backends.schedule import BYTE, Role, Schedule, Store, View
from iron.dataflow.expression import Expression, evaluate, same
from iron.errors import IronValueError
from iron.program.array import Array, store_of
from iron.program.linking import Linked
from iron.program.profile import kinds, profiling
from iron.program.recording import Recording
from iron.tensors import empty, maker


class Runner:
    """It holds nothing of the call that was recorded but the function's constants and state."""

    def __init__(self, recording: Recording, linked: Linked, backend: Backend) -> None:
        self.structure, self.results = recording.structure, recording.results
        self._guards = recording.guards, linked.guards
        self._commands = linked.commands if linked.commands.store.nbytes else None
        stores = (*recording.inputs, *recording.outputs, *([linked.commands.store] if self._commands else ()))
        self._numbers = {store: number for number, store in enumerate(stores)}
        self._outputs = recording.outputs
        self._in_arrays = any(store.role is Role.STATE for store in recording.inputs)
        # Usually each result is all of an output, and is made in its own shape.
        self.is_direct = not self._in_arrays and [*map(_all_of, self.results)] == self._outputs
        self._makers = [maker(view.shape, view.dtype) for view in self.results] if self.is_direct else []
        views = [view for step in linked.steps for view in step.views]
        self._closed = {view.store.buffer for view in views if isinstance(view.store.buffer, Variable)}
        self._execute = backend.prepare(Schedule(stores, linked.steps))
        self._kinds = kinds(linked)

    def __call__(
        self, buffers: list[HostBuffer], values: Sequence[int], into: list[np.ndarray] | None = None
    ) -> list[Any]:
        """The leaves of the result. If `is_direct`, they may be given, as contiguous arrays."""
        if values:
            for guards in self._guards:
                guards.check(values)
        outputs: list[Any]
        if self.is_direct:
            outputs = into or [make() for make in self._makers]
        elif self._in_arrays:
            if any(isinstance(buffer, Variable) and buffer in self._closed for buffer in buffers):
                raise IronValueError("an Array is an argument of a program that also closes over it; do one")
            outputs = [Variable(empty((store.nbytes,), BYTE)) for store in self._outputs]
        else:
            outputs = [empty((store.nbytes,), BYTE) for store in self._outputs]
        given = [*map(_contiguous, buffers), *outputs]
        if self._commands:
            given.append(self._commands.words(values))
        if profile := profiling.get():
            profile.run(self._execute, self._kinds, given, values)
        else:
            self._execute(given, values)
        return outputs if self.is_direct else [self._result(each, given, values) for each in self.results]

    def _result(self, result: Any, given: list[HostBuffer], values: Sequence[int]) -> Any:
        if not isinstance(result, View):
            return evaluate(result, values) if isinstance(result, Expression) else result
        buffer = result.store.buffer or given[self._numbers[result.store]]
        if isinstance(buffer, Variable):
            shape = tuple(evaluate(count, values) for count in result.shape)
            array = Array.of(
                replace(result, store=store_of(buffer), offset=evaluate(result.offset, values), shape=shape)
            )
            return array if self._in_arrays else array.numpy()
        data = result.over(on_host(buffer), values)
        return Array(data) if self._in_arrays else data if result.store in self._outputs else data.copy()


def _all_of(result: Any) -> Store | None:
    is_whole = isinstance(result, View) and result.is_contiguous and same(result.nbytes, result.store.nbytes)
    return result.store if is_whole and same(result.offset, 0) else None


def _contiguous(buffer: HostBuffer) -> HostBuffer:
    return (
        np.ascontiguousarray(buffer)
        if type(buffer) is np.ndarray and not buffer.flags.c_contiguous
        else buffer
    )
