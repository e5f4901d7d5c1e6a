"""A schedule, made ready for the NPU: what goes in which buffer, and what is synced when."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from iron.backends.buffers import HostBuffer, Variable
from iron.backends.layout import aligned, by_writer, check_fit
from iron.backends.npu.contexts import INSTRUCTION_BYTES, Binary
from iron.backends.npu.memory import SharedBuffer
from iron.backends.npu.runtime import Runtime, require_device
from iron.backends.schedule import Cores, Host, Role, Schedule, Store, View, reaches
from iron.dataflow import Image
from iron.dataflow.instructions import InstructionTemplate
from iron.limits import check_limit
from iron.tensors import as_bytes

_SENT, _FILLED = range(2)  # the two buffers of a call: by the host, and by the cores


class _Dispatch(NamedTuple):
    name: str
    xclbin: Binary
    stream: InstructionTemplate
    stores: tuple[Store, ...]


class Prepared:
    def __init__(self, schedule: Schedule, xclbin: Callable[[Image], Binary]) -> None:
        self._arguments, self._sizes = (
            schedule.arguments,
            reaches([s for s in schedule.steps if isinstance(s, Cores)]),
        )
        self._steps: list[_Dispatch | Host] = []
        self._target, self._name = None, "a program"
        for step in schedule.steps:
            if isinstance(step, Host):
                self._steps.append(step)
                continue
            image, stream = step.design.image, InstructionTemplate(step.design)
            check_limit(f"the size of the instructions for {image.name}", stream.nbytes, INSTRUCTION_BYTES)
            self._steps.append(
                _Dispatch(image.name, xclbin(image), stream, tuple(v.store for v in step.views))
            )
            self._target, self._name = image.device.target, image.name
        written = {view.store for step in schedule.steps for view in step.outputs if isinstance(step, Cores)}
        self._written = written | {view.store for step in schedule.steps for view in step.outputs}
        sent, filled, state, constants = by_writer(self._sizes, written)
        # Weights that a call brings may outlive the schedule, or die long before it.
        brought, own = ({s: n for s, n in constants.items() if bool(s.buffer) == fixed} for fixed in (0, 1))
        self._lasting = state, brought, own
        self._places: dict[Store, tuple[int, int]] = {}
        self._totals = [0, 0]
        for kind, group in enumerate((sent, filled)):
            for store, nbytes in group.items():
                self._places[store] = kind, self._totals[kind]
                self._totals[kind] += aligned(nbytes)
        check_fit(schedule.steps)

    def __call__(self, buffers: Sequence[HostBuffer], values: Sequence[int]) -> None:
        """NumPy results are written only after the last dispatch has completed."""
        runtime = require_device(self._target)
        given: dict[Store, Any] = dict(zip(self._arguments, buffers, strict=True))
        needs = [{s.buffer or given[s]: n for s, n in group.items()} for group in self._lasting]
        with runtime.call(self._name, self._totals, needs) as frames:
            self._send(frames, given)
            for step in self._steps:
                if isinstance(step, Host):
                    self._on_host(step, frames, given, values)
                else:
                    self._dispatch(step, runtime, frames, given, values)
            with runtime.turn(f"fetch the results of {self._name}"):
                for store, (kind, offset) in self._places.items():
                    if store in given and store in self._written:
                        frames[kind].read(offset, as_bytes(given[store]))

    def _send(self, frames: list[SharedBuffer], given: dict[Store, Any]) -> None:
        with require_device(self._target).turn(f"send the inputs of {self._name}"):
            for store, (kind, offset) in self._places.items():
                if store.role is Role.INPUT:
                    send = frames[kind].put if kind == _SENT else frames[kind].write
                    send(offset, as_bytes(given[store]), self._sizes[store])
            frames[_SENT].flush(0, self._totals[_SENT])

    def _dispatch(
        self,
        step: _Dispatch,
        runtime: Runtime,
        frames: list[SharedBuffer],
        given: dict[Store, Any],
        values: Sequence[int],
    ) -> None:
        tenants = {s: s.buffer or given[s] for s in step.stores if s not in self._places}
        with runtime.turn(f"gather the weights and Arrays of {step.name}"):
            runtime.homes.gather(list(tenants.values()))
        numbers, places = {frames[_SENT]: _SENT, frames[_FILLED]: _FILLED}, []
        for store in step.stores:
            if store in tenants:
                home = runtime.homes[tenants[store]]
                places.append((numbers.setdefault(home.buffer, len(numbers)), home.offset))
            else:
                places.append(self._places[store])
        runtime.dispatch(
            step.name, step.xclbin, step.stream, step.stream.words(places, values), list(numbers)
        )

    def _on_host(
        self, step: Host, frames: list[SharedBuffer], given: dict[Store, Any], values: Sequence[int]
    ) -> None:
        runtime = require_device(self._target)
        with runtime.turn(f"fetch the operands of a host step of {self._name}"):
            parts = [self._fetch(view, frames, given, values) for view in step.views]
        starts = [view.bounds(values)[0] for view in step.views]
        step.function(
            *(v.over(part, values, at) for v, part, at in zip(step.views, parts, starts, strict=True))
        )
        with runtime.turn(f"send the results of a host step of {self._name}"):
            for view, part, start in list(zip(step.views, parts, starts, strict=True))[len(step.inputs) :]:
                if place := self._places.get(view.store):
                    frames[place[0]].write(place[1] + start, part)
                elif isinstance(buffer := given.get(view.store, view.store.buffer), Variable):
                    buffer.push(start, start + part.size)

    def _fetch(
        self, view: View, frames: list[SharedBuffer], given: dict[Store, Any], values: Sequence[int]
    ) -> np.ndarray:
        """The bytes that the view spans."""
        store, (start, stop) = view.store, view.bounds(values)
        if (place := self._places.get(store)) and (store in self._written or store not in given):
            part = np.empty(stop - start, np.uint8)
            frames[place[0]].read(place[1] + start, part)
            return part
        if (buffer := given.get(store, store.buffer)) is None:  # scratch that no core sees
            buffer = given[store] = np.empty(store.nbytes, np.uint8)
        if isinstance(buffer, Variable):
            return buffer.pull(start, stop)[start:stop]
        return as_bytes(buffer if isinstance(buffer, np.ndarray) else buffer.data)[start:stop]
