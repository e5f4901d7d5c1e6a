"""Running dispatches on the NPU: what goes in which buffer, and what is synced when."""

import hashlib
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from iron.backends.base import Dispatch, Dispatches, HostStep
from iron.backends.buffers import HostBuffer, Role, Store, Variable, View
from iron.backends.layout import aligned, check_fit, store_sizes
from iron.backends.npu import RunError
from iron.backends.npu.contexts import INSTRUCTION_BYTES, Binary
from iron.backends.npu.memory import SharedBuffer, TenantSizes
from iron.backends.npu.runtime import Runtime, require_device
from iron.dataflow import Design, Image
from iron.dataflow.instructions import InstructionTemplate
from iron.limits import check_limit
from iron.tensors import as_bytes

_SENT, _FILLED = range(2)  # A call has two buffers: the host fills one, and the cores the other.

_seconds: ContextVar[list[float] | None] = ContextVar("seconds", default=None)


@contextmanager
def timing_dispatches() -> Iterator[list[float]]:
    """Collect the seconds of each dispatch that this thread makes."""
    seconds: list[float] = []
    token = _seconds.set(seconds)
    try:
        yield seconds
    finally:
        _seconds.reset(token)


class _ReadyDispatch(NamedTuple):
    """A dispatch with its image built and its instructions encoded."""

    name: str
    xclbin: Binary
    stream: InstructionTemplate
    words: np.ndarray  # Each run patches these, since fresh memory costs more than all the patching.
    views: tuple[View, ...]


class _Homes(NamedTuple):
    """Where a dispatch finds its arguments. It keeps no buffer alive."""

    places: np.ndarray  # Each row has the number of a buffer, and an offset in it.
    lasting: list["weakref.ref[SharedBuffer]"]  # These follow the call's own two buffers.


def _template(design: Design) -> tuple[InstructionTemplate, np.ndarray]:
    stream = InstructionTemplate(design)
    check_limit(f"the size of the instructions for {design.image.name}", stream.nbytes, INSTRUCTION_BYTES)
    return stream, stream.blank_words.copy()


class NpuRun:
    def __init__(
        self, arguments: Sequence[Store], dispatches: Dispatches, xclbins: Mapping[Image, Binary]
    ) -> None:
        self._arguments = arguments
        template = cache(_template)  # A model's layers share designs.
        self._steps: list[_ReadyDispatch | HostStep] = []
        for each in dispatches:
            if isinstance(each, Dispatch):
                image = each.design.image
                self._steps.append(
                    _ReadyDispatch(image.name, xclbins[image], *template(each.design), each.views)
                )
            else:
                self._steps.append(each)
        # Nothing has to be looked up again while a call brings the same Arrays, and none has moved.
        self._settled: object = None
        self._homes: dict[int, _Homes] = {}
        images = [each.design.image for each in dispatches if isinstance(each, Dispatch)]
        self._target = images[-1].device.target if images else None
        self._name = images[-1].name if images else "a program"
        self._written = {view.store for each in dispatches for view in each.outputs}
        sizes = store_sizes(dispatches)
        check_fit(sizes)
        self._sizes = sizes.sent | sizes.filled
        # Weights that a call brings may outlive these dispatches, or die long before them.
        brought = {store: nbytes for store, nbytes in sizes.constants.items() if not store.buffer}
        own = {store: nbytes for store, nbytes in sizes.constants.items() if store.buffer}
        self._lasting = sizes.state, brought, own
        self._brought = [store for group in self._lasting for store in group if not store.buffer]
        self._places: dict[Store, tuple[int, int]] = {}
        self._totals = [0, 0]
        for kind, group in ((_SENT, sizes.sent), (_FILLED, sizes.filled)):
            for store, nbytes in group.items():
                self._places[store] = kind, self._totals[kind]
                self._totals[kind] += aligned(nbytes)

    def digest(self) -> str:
        """Name the binaries and the instructions that it runs."""
        hashed = hashlib.sha256()
        for step in self._steps:
            if isinstance(step, _ReadyDispatch):
                hashed.update(step.xclbin.digest.encode() + step.stream.blank_words.tobytes())
        return hashed.hexdigest()

    def __call__(self, buffers: Sequence[HostBuffer], values: Sequence[int]) -> None:
        """NumPy results are written only after the last dispatch has completed."""
        runtime = require_device(self._target)
        given: dict[Store, Any] = dict(zip(self._arguments, buffers, strict=True))
        with runtime.call(self._name, self._totals, lambda: self._needs(runtime, given)) as frames:
            self._send(frames, given)
            for number, step in enumerate(self._steps):
                if isinstance(step, HostStep):
                    self._on_host(step, frames, given, values)
                    continue
                try:
                    self._dispatch(number, step, runtime, frames, given, values)
                except RunError as error:
                    error.dispatch = number
                    raise
            with runtime.turn(f"fetch the results of {self._name}"):
                for store, (kind, offset) in self._places.items():
                    if store in given and store in self._written:
                        frames[kind].read(offset, as_bytes(given[store]))

    def _state(self, runtime: Runtime, given: dict[Store, Any]) -> object:
        return runtime.homes.version, [id(given[store]) for store in self._brought]

    def _needs(self, runtime: Runtime, given: dict[Store, Any]) -> list[TenantSizes]:
        """List the weights and Arrays that may have to be sent."""
        if self._settled == self._state(runtime, given):
            return []
        return [{s.buffer or given[s]: nbytes for s, nbytes in group.items()} for group in self._lasting]

    def _send(self, frames: list[SharedBuffer], given: dict[Store, Any]) -> None:
        with require_device(self._target).turn(f"send the inputs of {self._name}"):
            for store, (kind, offset) in self._places.items():
                if store.role is Role.INPUT:
                    send = frames[kind].put if kind == _SENT else frames[kind].write
                    send(offset, as_bytes(given[store]), self._sizes[store])
            frames[_SENT].flush(0, self._totals[_SENT])

    def _dispatch(
        self,
        number: int,
        step: _ReadyDispatch,
        runtime: Runtime,
        frames: list[SharedBuffer],
        given: dict[Store, Any],
        values: Sequence[int],
    ) -> None:
        if self._settled != self._state(runtime, given) or number not in self._homes:
            homes = self._find_homes(step, runtime, given)
            if self._settled != (state := self._state(runtime, given)):
                self._settled, self._homes = state, {}
            self._homes[number] = homes
        places, lasting = self._homes[number]
        buffers = [*frames, *filter(None, (buffer() for buffer in lasting))]
        words, start = step.stream.words(places, values, step.words), time.perf_counter()
        runtime.dispatch(step.name, step.xclbin, step.stream, words, buffers)
        if (seconds := _seconds.get()) is not None:
            seconds.append(time.perf_counter() - start)

    def _find_homes(self, step: _ReadyDispatch, runtime: Runtime, given: dict[Store, Any]) -> _Homes:
        stores = [view.store for view in step.views]
        tenants = {store: store.buffer or given[store] for store in stores if store not in self._places}
        with runtime.turn(f"gather the weights and Arrays of {step.name}"):
            runtime.homes.gather(list(tenants.values()))
        numbers: dict[SharedBuffer, int] = {}
        places = []
        for view in step.views:
            if view.store in tenants:
                home = runtime.homes[tenants[view.store]]
                buffer, offset = (
                    numbers.setdefault(home.buffer, len(self._totals) + len(numbers)),
                    home.offset,
                )
            else:
                buffer, offset = self._places[view.store]
            places.append((buffer, offset + view.offset))
        return _Homes(np.array(places), [*map(weakref.ref, numbers)])

    def _on_host(
        self, step: HostStep, frames: list[SharedBuffer], given: dict[Store, Any], values: Sequence[int]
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
        """Return the bytes that the view spans."""
        store, (start, stop) = view.store, view.bounds(values)
        if (place := self._places.get(store)) and (store in self._written or store not in given):
            part = np.empty(stop - start, np.uint8)
            frames[place[0]].read(place[1] + start, part)
            return part
        if (buffer := given.get(store, store.buffer)) is None:  # It is scratch that no core sees.
            buffer = given[store] = np.empty(store.nbytes, np.uint8)
        if isinstance(buffer, Variable):
            return buffer.pull(start, stop)[start:stop]
        return as_bytes(buffer if isinstance(buffer, np.ndarray) else buffer.data)[start:stop]
