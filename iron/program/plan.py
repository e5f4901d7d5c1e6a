"""What an operator declares its outputs and steps to. Nothing here has any values, or runs."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from iron.backends import schedule
from iron.backends.buffers import Resident
from iron.backends.schedule import BYTE, Host, Role, Store, View
from iron.dataflow import Design
from iron.dataflow.expression import Int, same
from iron.errors import IronTypeError, IronValueError
from iron.limits import MAX_ELEMENTS, check_limit
from iron.program import views
from iron.program.array import Array, escaped, require
from iron.program.guards import Guards
from iron.program.tasks import Origin, Recorded, Sized, Work
from iron.tensors import as_bytes

Operand = Array | np.ndarray | Resident
Spec = tuple[tuple[int, ...], np.dtype]


class Offer(NamedTuple):
    of: View
    form: Any
    array: Array
    call: object  # the outermost operator call, whose own steps may yet write either


@dataclass
class _Call:
    origin: Origin | None = None
    inputs: Sequence[Array] = ()
    out: Sequence[Array] = ()
    crops: list[tuple[Array, Array]] = field(default_factory=list)


class Plan:
    def __init__(self) -> None:
        self.steps: list[Recorded] = []
        self.guards = Guards()
        self.offers: dict[Hashable, Offer] = {}
        self.place: tuple[str, str] | None = None  # the back end and the target
        self._stores: set[Store] = set()
        self._offered: set[Store] = set()
        self._constants: dict[int, tuple[Any, Array]] = {}
        self._calls = [_Call()]

    # Arrays.

    def outputs(self, *specs: Spec) -> list[Array]:
        """For all the results: the caller's `out`, where that can be written in place."""
        call = self._calls[-1]
        results = []
        for (shape, dtype), out in zip(specs, (*call.out, *[None] * len(specs)), strict=False):
            fits = out is not None and out.shape == tuple(shape) and out.dtype == dtype
            if out is not None and fits and out.where.is_contiguous and not _overlaps(out, call.inputs):
                results.append(out)
            else:
                check_limit("the size of the result", math.prod(shape), MAX_ELEMENTS)
                results.append(self.scratch(shape, dtype))
        call.out = ()
        return results

    def output(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return self.outputs((shape, dtype))[0]

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """It holds junk at first."""
        sizes, dtype = [int(count) for count in shape], np.dtype(dtype)
        store = self.store(Role.SCRATCH, math.prod(sizes) * dtype.itemsize)
        return Array.of(views.contiguous(store, 0, sizes, dtype))

    def constant(self, value: Operand) -> Array:
        """An array is copied, so that later changes to it count on no back end. An Array stays as it is."""
        if isinstance(value, Array):
            if value.where.store.buffer is None and value.where.store not in self._stores:
                raise escaped()
            return value
        _, known = self._constants.get(id(value), (None, None))
        if known is not None and (isinstance(value, Resident) or _holds(known, value)):
            return known
        resident = value if isinstance(value, Resident) else Resident(np.array(value, order="C"))
        data = resident.data
        array = Array.of(
            views.contiguous(Store(Role.CONSTANT, data.nbytes, resident), 0, data.shape, data.dtype)
        )
        self._constants[id(value)] = value, array
        return array

    def store(self, role: Role, nbytes: int) -> Store:
        self._stores.add(store := Store(role, nbytes))
        return store

    # Steps of the cores.

    def step(self, task: Sized, inputs: Sequence[Operand], outputs: Sequence[Array]) -> None:
        """Beyond the end of an input lies junk. What is written beyond the end of an output is dropped."""
        if all(same(each.size, 0) for each in outputs):
            return
        dense = [out if out.where.is_contiguous else self.scratch(out.shape, out.dtype) for out in outputs]
        read, written = tuple(self.dense(x).where for x in inputs), tuple(out.where for out in dense)
        self._add(Work(task, read, written, self._calls[-1].origin))
        for out, result in zip(outputs, dense, strict=True):
            self.copy(out, result)

    def pitched(self, x: Operand, axes: int = 1) -> tuple[Array, int]:
        """All from x's first element to its last, and the bytes from row to row. A row is the last `axes`."""
        x = self.constant(x)
        width = math.prod(x.shape[x.ndim - axes :])
        rows = views.reshaped(x.where, (math.prod(x.shape[: x.ndim - axes]), width))
        if x.where.is_contiguous or not rows or rows.strides[1] != x.itemsize or rows.strides[0] % 4:
            return self.dense(x).reshape(x.size), width * x.itemsize
        return Array.of(
            views.contiguous(rows.store, rows.offset, [rows.span // x.itemsize], x.dtype)
        ), rows.strides[0]

    def require(self, low: Int, high: Int, message: str) -> None:
        """That low <= high. The message may name them as {low} and {high}."""

        def error(low: int, high: int) -> Exception:
            return IronValueError(message.replace("{low}", str(low)).replace("{high}", str(high)))

        require((low, high), error)

    # Other forms of an Array, which several steps may share, and the step that makes the Array may write.

    def offer(self, x: Array, form: Hashable, array: Array) -> None:
        self.offers[_identity(x.where), form] = Offer(x.where, form, array, self._calls[:2][-1])
        self._offered |= {x.where.store, array.where.store}

    def form(self, x: Array, form: Hashable) -> Array | None:
        offer = self.offers.get((_identity(x.where), form))
        return offer.array if offer else None

    # Steps of the host. Those that read only constants are done once, when the program is recorded.

    def copy(self, to: Array, source: Operand) -> None:
        source = self.constant(source)
        if same(to.size, 0) or _identity(to.where) == _identity(source.where):
            return
        if _overlaps(to, [source]):
            self.copy(between := self.scratch(source.shape, source.dtype), source)
            source = between
        self._add(Host(schedule.copy, (views.broadcast(source.view(to.dtype).where, to.shape),), (to.where,)))

    def fill_with_zeros(self, to: Array) -> None:
        self.copy(to, np.zeros(to.shape[-1:], to.dtype))

    def dense(self, x: Operand) -> Array:
        if (x := self.constant(x)).where.is_contiguous:
            return x
        self.copy(result := self._rows_like(x, x.shape[1:]), x)
        return result

    def most_rows(self, x: Array) -> int:
        """The most that the first axis can have, whatever the program's int arguments."""
        if isinstance(rows := x.shape[0], int):
            return rows
        return min([x.where.store.nbytes // max(x.where.strides[0], 1) + 1, *self.guards.bounds(rows)])

    def _rows_like(self, x: Array, row: tuple[int, ...]) -> Array:
        whole = self.scratch((self.most_rows(x), *row), x.dtype)
        return Array.of(replace(whole.where, shape=(x.shape[0], *row)))

    def padded(self, x: Operand, width: int) -> Array:
        """With zeros after the last axis, up to `width`."""
        if (x := self.constant(x)).shape[-1] == width:
            return x
        wider = self._rows_like(x, (*x.shape[1:-1], width)) if x.ndim > 1 else self.scratch((width,), x.dtype)
        self.copy(wider[..., : x.shape[-1]], x)
        self.fill_with_zeros(wider[..., x.shape[-1] :])
        return wider

    def cropped(self, y: Array, width: int) -> Array:
        """To be written in place of y, with rows of `width`. They are copied to y when the operator ends."""
        if y.shape[-1] == width:
            return y
        wider = self.scratch((*y.shape[:-1], width), y.dtype)
        self._calls[-1].crops.append((y, wider[..., : y.shape[-1]]))
        return wider

    def take(self, x: Operand, indices: Operand, out: Array | None = None) -> Array:
        """Along the last axis, by int32 indices that are known to be in range. A negative one gives zero."""
        x, indices = self.dense(x), self.dense(indices)
        if indices.dtype != np.int32:
            raise IronTypeError(f"indices must be int32, but got {indices.dtype}")
        result = self.scratch((*x.shape[:-1], indices.size), x.dtype) if out is None else out
        if result.size and x.size:
            self._add(Host(schedule.take, (x.where, indices.reshape(-1).where), (result.where,)))
        else:
            self.fill_with_zeros(result)
        return result

    def host(
        self,
        function: Callable[..., None],
        inputs: Sequence[Operand],
        outputs: Sequence[Array],
        designs: Sequence[Design] = (),
    ) -> None:
        """`function(*inputs, *outputs)`, in Python, on NumPy arrays. It may dispatch `designs` by itself."""
        read = tuple(self.constant(x).where for x in inputs)
        self._add(Host(function, read, tuple(out.where for out in outputs), tuple(designs)))

    # For the base class of the operators.

    def call(
        self,
        origin: Origin,
        place: tuple[str, str],
        declare: Callable[[], Any],
        inputs: Sequence[Array],
        out: Sequence[Array],
    ) -> Any:
        """One operator call, of which `declare` gives the result."""
        if (self.place or place) != place:
            raise IronValueError(
                "a program runs on one back end and target, but {} is on {} for {}, and what came before it "
                "on {} for {}; give all its operators the same".format(
                    origin.label, *place, *self.place or ()
                )
            )
        self.place = place
        self._calls.append(call := _Call(origin, inputs, [*map(self.constant, out)]))
        try:
            result = declare()
            for to, source in call.crops:
                self.copy(to, source)
            return result
        finally:
            self._calls.pop()

    def _add(self, step: Recorded) -> None:
        written = {self.constant(Array.of(view)).where.store for view in step.outputs}
        if any(store.role in (Role.INPUT, Role.CONSTANT) for store in written):
            raise IronValueError("a program can write only to iron.Arrays and to its own results")
        self.steps.append(step)
        if written.isdisjoint(self._offered):
            return
        for key, offer in list(self.offers.items()):
            if offer.call is not self._calls[:2][-1] and written & {offer.of.store, offer.array.where.store}:
                del self.offers[key]


def _overlaps(array: Array, others: Sequence[Array]) -> bool:
    return any(views.may_overlap(array.where, other.where) for other in others)


def _identity(view: View) -> Hashable:
    """Equal for the same values in the same rows. As text, since Expressions may not be compared."""
    layout = (view.size, view.shape[-1:]) if view.is_contiguous else (view.shape, view.strides)
    return view.store, view.dtype, repr((view.offset, layout))


def _holds(array: Array, value: np.ndarray) -> bool:
    buffer = array.where.store.buffer
    is_alike = buffer is not None and (array.shape, array.dtype) == (value.shape, value.dtype)
    return (
        is_alike
        and buffer is not None
        and np.array_equal(buffer.data.reshape(-1).view(BYTE), as_bytes(value))
    )
