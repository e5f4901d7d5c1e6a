"""The plan: the steps of one traced call. Operators declare theirs to it, and passes rewrite them.

Nothing here has any values, or runs.
"""

import copy
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from iron.backends import base, get_builder
from iron.backends.base import Dispatch
from iron.backends.buffers import Resident, Role, Store, View
from iron.dataflow.expression import Expression, Int, evaluate, parameter, same
from iron.errors import IronTypeError, IronValueError
from iron.limits import MAX_ELEMENTS, check_limit
from iron.program import views
from iron.program.arithmetic import Operation, check_product
from iron.program.array import Array, escaped, require, tracing
from iron.program.parameters import Computed, note_closed_over
from iron.program.steps import AnyTask, CoreStep, HostStep, Origin, Step
from iron.tensors import as_bytes

Operand = Array | np.ndarray | Resident
Spec = tuple[tuple[int, ...], np.dtype]


class Guard(NamedTuple):
    """Each of `chain` must be at most the next, or else `error` is made from their values."""

    chain: Sequence[Int]
    error: Callable[..., Exception]


@dataclass
class _OpenCall:
    """An operator call whose steps are being declared."""

    origin: Origin | None = None
    inputs: Sequence[Array] = ()
    out: Sequence[Array | None] = ()
    crops: list[tuple[Array, Array]] = field(default_factory=list)


class Offer(NamedTuple):
    """`array` holds the values of `of` in another form, such as int8 codes."""

    of: View
    form: Any
    array: Array
    call: _OpenCall  # This outermost operator call may yet write either, without voiding the offer.


class Plan:
    def __init__(self, values: Sequence[Any] = ()) -> None:
        self.steps: list[Step] = []
        self.values = list(values)  # These are the parameters of the call that was traced.
        self.derived: list[Computed] = []  # The last parameters are worked out from the others.
        self.guards: dict[Int, Guard] = {}  # Each key must not be negative.
        self.offers: dict[Hashable, Offer] = {}
        self.backend = self.target = ""  # The first operator settles these.

        # Its images also get the units of these tasks, which belong to other plans.
        self.companions: Sequence[AnyTask] = ()

        # `trace` sets these. The results are views and plain values, which `structure` nests.
        self.input_stores: list[Store] = []
        self.output_stores: list[Store] = []
        self.results: list[Any] = []
        self.structure: Any = None

        # The host fills each of these stores for each call, from the values of its parameters.
        self.computed: dict[Store, Callable[[Sequence[int]], np.ndarray]] = {}

        self.is_separated = False  # Each step's `part` is settled.

        # The last stage sets these. Each dispatch is made of the steps in its range.
        self.dispatches: list[Dispatch | HostStep] = []
        self.ranges: list[range] = []

        self._stores: set[Store] = set()
        self._offered: set[Store] = set()
        self._constants: dict[int, tuple[Any, Array]] = {}
        self._calls = [_OpenCall()]

    # For passes.

    def with_steps(self, steps: Sequence[Step]) -> "Plan":
        """Return a plan like this one, with these steps. This one stays as it is."""
        plan = copy.copy(self)
        plan.steps = list(steps)
        plan.guards = dict(self.guards)
        plan.computed = dict(self.computed)
        plan.values, plan.derived = list(self.values), list(self.derived)
        return plan

    @contextmanager
    def rewriting(self) -> Iterator["Plan"]:
        """Give a plan like this one, with no steps. Within this, operators declare their steps to it."""
        plan = self.with_steps([])
        plan.offers, plan._offered = {}, set()  # Ours say what holds after the last step.
        token = tracing.set(plan)
        try:
            yield plan
        finally:
            tracing.reset(token)
        plan.offers = self.offers

    def keep(self, step: Step) -> None:
        """Append a step as it is."""
        self.steps.append(step)
        written = {view.store for view in step.outputs}
        if not written.isdisjoint(self._offered):
            self._void_offers(written)

    def __str__(self) -> str:
        """List the steps, a line each. Stores are numbered in the order of their first use."""
        numbers: dict[Store, int] = {}

        def listed(used: Sequence[View]) -> str:
            return ", ".join(
                f"{view.store.role.name.lower()}{numbers.setdefault(view.store, len(numbers))}"
                f"{list(view.shape)} {view.dtype}"
                for view in used
            )

        return "\n".join(
            f"{step.label}({listed(step.inputs)}) -> {listed(step.outputs)}" for step in self.steps
        )

    @property
    def core_steps(self) -> list[CoreStep]:
        return [step for step in self.steps if isinstance(step, CoreStep)]

    # Arrays.

    def outputs(self, *specs: Spec) -> list[Array]:
        """Return an Array for each result: the caller's `out`, where that can be written in place."""
        call = self._calls[-1]
        results = []
        for index, (shape, dtype) in enumerate(specs):
            out = call.out[index] if index < len(call.out) else None
            if out is not None and _can_write(out, (shape, dtype), call.inputs):
                results.append(out)
            else:
                check_limit("the size of the result", math.prod(shape), MAX_ELEMENTS)
                results.append(self.scratch(shape, dtype))
        call.out = ()
        return results

    def output(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return self.outputs((shape, dtype))[0]

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """Return a new Array, which holds junk at first."""
        sizes = [int(count) for count in shape]
        dtype = np.dtype(dtype)
        store = self.store(Role.SCRATCH, math.prod(sizes) * dtype.itemsize)
        return Array.of(views.contiguous(store, 0, sizes, dtype))

    def constant(self, value: Operand | Computed) -> Array:
        """An array is copied, so that later changes to it count on no back end. An Array stays as it is.

        A Computed array is worked out by the host for each call.
        """
        if isinstance(value, Computed):
            store = self.store(Role.INPUT, value.sample.nbytes)
            self.computed[store] = value.compute
            return Array.of(views.contiguous(store, 0, value.sample.shape, value.sample.dtype))
        if isinstance(value, Array):
            if value.where.store.buffer is None and value.where.store not in self._stores:
                raise escaped()
            return value
        _, known = self._constants.get(id(value), (None, None))
        if known is not None and (isinstance(value, Resident) or _holds(known, value)):
            return known
        resident = value if isinstance(value, Resident) else Resident(np.array(value, order="C"))
        data = resident.data
        store = Store(Role.CONSTANT, data.nbytes, resident)
        array = Array.of(views.contiguous(store, 0, data.shape, data.dtype))
        self._constants[id(value)] = value, array
        return array

    def given(self, value: Any) -> Any:
        """Take an operand from the user's code: an array becomes a constant, and all else stays as it is."""
        if type(value) in (np.ndarray, Resident, Array):
            value = self.constant(value)
            if buffer := value.where.store.buffer:
                note_closed_over(buffer)
        elif type(value) is float or issubclass(type(value), np.floating):
            note_closed_over(value)
        return value

    def store(self, role: Role, nbytes: int) -> Store:
        store = Store(role, nbytes)
        self._stores.add(store)
        return store

    # Steps of the cores.

    def step(self, task: AnyTask, inputs: Sequence[Operand], outputs: Sequence[Array]) -> None:
        """Beyond the end of an input lies junk. What is written beyond the end of an output is dropped."""
        if all(same(each.size, 0) for each in outputs):
            return
        dense = [out if out.where.is_contiguous else self.scratch(out.shape, out.dtype) for out in outputs]
        read = tuple(self.dense(x).where for x in inputs)
        written = tuple(out.where for out in dense)
        self._add(CoreStep(task, read, written, self._calls[-1].origin))
        for out, result in zip(outputs, dense, strict=True):
            self.copy(out, result)

    def arithmetic(self, name: str, operands: Sequence[Any], spec: Spec) -> Array:
        """Declare one NumPy call, on arrays and numbers. A pass will fuse it with its neighbours."""
        operands = [self.given(each) for each in operands]
        inputs = tuple(each.where for each in operands if isinstance(each, Array))
        if name == "matmul":
            check_product(inputs)
        numbers = tuple(None if isinstance(each, Array) else each for each in operands)
        result = self.scratch(*spec)
        if result.size:
            self._add(CoreStep(Operation(name, numbers), inputs, (result.where,), self._calls[-1].origin))
        return result

    def pitched(self, x: Operand, axes: int = 1) -> tuple[Array, int]:
        """Return all from x's first element to its last, and the bytes from one row to the next.

        A row is the last `axes` axes. If a DMA cannot stride over the rows, the host packs them first.
        """
        x = self.constant(x)
        width = math.prod(x.shape[x.ndim - axes :])
        rows = views.reshaped(x.where, (math.prod(x.shape[: x.ndim - axes]), width))
        if x.where.is_contiguous or not rows or rows.strides[1] != x.itemsize or rows.strides[0] % 4:
            return self.dense(x).reshape(x.size), width * x.itemsize
        spanned = views.contiguous(rows.store, rows.offset, [rows.span // x.itemsize], x.dtype)
        return Array.of(spanned), rows.strides[0]

    # What must hold of the parameters. It is checked on each call, before anything runs.

    def require(self, low: Int, high: Int, message: str) -> None:
        """Require that low <= high. The message may name them as {low} and {high}."""

        def error(low: int, high: int) -> Exception:
            return IronValueError(message.replace("{low}", str(low)).replace("{high}", str(high)))

        require((low, high), error)

    def guard(self, chain: Sequence[Int], error: Callable[..., Exception]) -> None:
        for low, high in pairwise(chain):
            gap = high - low
            if isinstance(gap, Expression) or gap < 0:
                self.guards.setdefault(gap, Guard(chain, error))

    def parameter(self, value: Computed | int) -> Int:
        """Turn an int that depends on float arguments into a parameter, which a command can hold."""
        if not isinstance(value, Computed):
            return value
        self.derived.append(value)
        self.values.append(value.sample)
        return parameter(len(self.values) - 1, "a float argument")

    def most_rows(self, x: Array) -> int:
        """Return the most that the first axis can have, whatever the parameters are."""
        view = x.where
        rows = view.shape[0]
        if isinstance(rows, int):
            return rows
        in_store = view.store.nbytes // max(view.strides[0], 1) + 1
        guarded = [gap + rows for gap in self.guards]
        return min([in_store, *(bound for bound in guarded if isinstance(bound, int))])

    # Other forms of an Array, which several steps may share, and the step that makes the Array may write.

    def offer(self, x: Array, form: Hashable, array: Array) -> None:
        self.offers[views.identity(x.where), form] = Offer(x.where, form, array, self._outermost_call)
        self._offered |= {x.where.store, array.where.store}

    def form(self, x: Array, form: Hashable) -> Array | None:
        offer = self.offers.get((views.identity(x.where), form))
        return offer.array if offer else None

    # Steps of the host. Those that read only constants are done once, when the program is traced.

    def copy(self, to: Array, source: Operand) -> None:
        source = self.constant(source)
        if same(to.where.size, 0) or views.identity(to.where) == views.identity(source.where):
            return
        if _overlaps(to, [source]):
            between = self.scratch(source.where.shape, source.dtype)
            self.copy(between, source)
            source = between
        spread = views.broadcast(views.retyped(source.where, to.dtype), to.where.shape)
        self._add(HostStep(base.copy, (spread,), (to.where,)))

    def fill_with_zeros(self, to: Array) -> None:
        self.copy(to, np.zeros(to.shape[-1:], to.dtype))

    def dense(self, x: Operand) -> Array:
        """Return x if it is contiguous, and else a copy that is."""
        x = self.constant(x)
        if x.where.is_contiguous:
            return x
        result = self._rows_like(x, x.where.shape[1:])
        self.copy(result, x)
        return result

    def _rows_like(self, x: Array, row: tuple[int, ...]) -> Array:
        whole = self.scratch((self.most_rows(x), *row), x.dtype)
        return Array.of(replace(whole.where, shape=(x.where.shape[0], *row)))

    def padded(self, x: Operand, width: int) -> Array:
        """Return x with zeros after its last axis, up to `width`."""
        x = self.constant(x)
        if x.shape[-1] == width:
            return x
        wider = self._rows_like(x, (*x.shape[1:-1], width)) if x.ndim > 1 else self.scratch((width,), x.dtype)
        self.copy(wider[..., : x.shape[-1]], x)
        self.fill_with_zeros(wider[..., x.shape[-1] :])
        return wider

    def cropped(self, y: Array, width: int) -> Array:
        """Return rows of `width` to write in place of y. They are copied to y when the operator ends."""
        if y.shape[-1] == width:
            return y
        wider = self.scratch((*y.shape[:-1], width), y.dtype)
        self._calls[-1].crops.append((y, wider[..., : y.shape[-1]]))
        return wider

    def take(self, x: Operand, indices: Operand, out: Array | None = None) -> Array:
        """Gather along the last axis, by int32 indices that are in range. A negative one gives zero."""
        x, indices = self.dense(x), self.dense(indices)
        if indices.dtype != np.int32:
            raise IronTypeError(f"indices must be int32, but got {indices.dtype}")
        result = self.scratch((*x.shape[:-1], indices.size), x.dtype) if out is None else out
        if result.size and x.size:
            self._add(HostStep(base.take, (x.where, indices.reshape(-1).where), (result.where,)))
        else:
            self.fill_with_zeros(result)
        return result

    def host(
        self, function: Callable[..., None], inputs: Sequence[Operand], outputs: Sequence[Array]
    ) -> None:
        """Declare `function(*inputs, *outputs)`, which runs in Python, on NumPy arrays."""
        read = tuple(self.constant(x).where for x in inputs)
        self._add(HostStep(function, read, tuple(out.where for out in outputs)))

    # For the base class of the operators.

    def run_on(self, backend: str, target: str, label: str) -> None:
        """Settle where the plan runs, which all its operators must agree on. It is "auto" only if all are."""
        if not self.backend:
            self.backend, self.target = backend, target
        own, earlier = get_builder(backend, target).name, get_builder(self.backend, self.target).name
        if (earlier, self.target) != (own, target):
            raise IronValueError(
                f"a program runs on one back end and target, but {label} is on {own} for {target}, and "
                f"what came before it on {earlier} for {self.target}; give all its operators the same"
            )
        if self.backend == "auto":
            self.backend = backend

    @contextmanager
    def operator_call(
        self, origin: Origin, inputs: Sequence[Array], out: Sequence[Array | None]
    ) -> Iterator[None]:
        """Within this, steps belong to one call of an operator."""
        call = _OpenCall(origin, inputs, [None if each is None else self.constant(each) for each in out])
        self._calls.append(call)
        try:
            yield
            for to, source in call.crops:
                self.copy(to, source)
        finally:
            self._calls.pop()

    @property
    def _outermost_call(self) -> _OpenCall:
        return self._calls[1] if len(self._calls) > 1 else self._calls[0]

    def _add(self, step: Step) -> None:
        written = {self.constant(Array.of(view)).where.store for view in step.outputs}
        if any(store.role in (Role.INPUT, Role.CONSTANT) for store in written):
            raise IronValueError("a program can write only to iron.Arrays and to its own results")
        self.keep(step)

    def _void_offers(self, written: set[Store]) -> None:
        for key, offer in list(self.offers.items()):
            is_stale = offer.of.store in written or offer.array.where.store in written
            if is_stale and offer.call is not self._outermost_call:
                del self.offers[key]


def current_plan() -> Plan | None:
    """Return the plan that this thread is tracing, if any."""
    return cast("Plan | None", tracing.get())


def with_derived(derived: Sequence[Computed], values: Sequence[Any]) -> Sequence[Any]:
    """Return all the parameters of a call, given those of its arguments."""
    return [*values, *(each.compute(values) for each in derived)] if derived else values


def check_guards(guards: dict[Int, Guard], values: Sequence[int]) -> None:
    for gap, guard in guards.items():
        if evaluate(gap, values) < 0:
            raise guard.error(*(evaluate(each, values) for each in guard.chain))


def _can_write(out: Array, spec: Spec, inputs: Sequence[Array]) -> bool:
    shape, dtype = spec
    fits = out.shape == tuple(shape) and out.dtype == dtype
    return fits and out.where.is_contiguous and not _overlaps(out, inputs)


def _overlaps(array: Array, others: Sequence[Array]) -> bool:
    return any(views.may_overlap(array.where, other.where) for other in others)


def _holds(constant: Array, value: np.ndarray) -> bool:
    buffer = constant.where.store.buffer
    if buffer is None or (constant.shape, constant.dtype) != (value.shape, value.dtype):
        return False
    return np.array_equal(as_bytes(buffer.data), as_bytes(value))
