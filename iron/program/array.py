"""Arrays: the data that a plan reads and writes, which stays on the device between calls."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NoReturn, Protocol
from weakref import WeakValueDictionary

import numpy as np

from iron.backends.buffers import BYTE, Role, Store, Variable, View
from iron.dataflow.expression import Expression, Int, same
from iron.errors import IronError, IronTypeError, IronValueError, NotAnArrayError
from iron.limits import MAX_ELEMENTS, check_limit
from iron.linux import zeroed_pages
from iron.program import arithmetic, deferred, views
from iron.program.parameters import is_users_turn, librarys_turn, pinned, refuse, scrutiny, unwrap, wrap
from iron.tensors import as_dtype, as_numpy


class Tracer(Protocol):
    """What an Array asks of the plan that is being traced."""

    values: list[Any]

    def arithmetic(
        self, name: str, operands: Sequence[Any], spec: tuple[tuple[int, ...], np.dtype]
    ) -> "Array": ...

    def scratch(self, shape: tuple[int, ...], dtype: np.dtype) -> "Array": ...

    def dense(self, x: "Array") -> "Array": ...

    def copy(self, to: "Array", source: "Array | np.ndarray") -> None: ...

    def given(self, value: Any) -> Any: ...

    def guard(self, chain: Sequence[Int], error: Callable[..., Exception]) -> None: ...


tracing: ContextVar[Tracer | None] = ContextVar("tracing", default=None)
_MOST_WAITING = 100  # A longer chain is computed in parts, so that a loop does not hold all its history.
_HUGE_PAGE = 2 << 20
_stores: WeakValueDictionary[int, Store] = WeakValueDictionary()


class Array(arithmetic.Arithmetic):
    """A copy of `data`, which stays on the device between calls. Operators take it, and write it as `out=`.

    It has NumPy's arithmetic. Slices and reshapes share its memory.
    Inside a program, every input and result is an Array.
    """

    __slots__ = ("__weakref__", "where")
    where: View

    def __init__(self, data: Any) -> None:
        with librarys_turn():
            values = as_numpy(data, "data")
        if plan := tracing.get():  # Each call makes its own.
            self.where = plan.scratch(values.shape, values.dtype).where
            self[...] = values
        else:
            self.where = _allocate(values.shape, values.dtype).where
            self.where.over(self._variable("Array").data)[...] = values

    @staticmethod
    def zeros(shape: int | Sequence[int], dtype: Any) -> "Array":
        """Make an Array of zeros. On the host, its pages take no memory until they are written."""
        sizes, dtype = [int(size) for size in np.broadcast_shapes(shape)], as_dtype(dtype)
        if tracing.get():
            _check_array(sizes, dtype)
            return Array(np.zeros(sizes, dtype))
        return _allocate(sizes, dtype, is_sparse=True)

    @staticmethod
    def of(where: View) -> "Array":
        array = object.__new__(Array)
        array.where = where
        return array

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this. In a program it is told what the plain function would have here."""
        current = scrutiny.get()
        if current is None or current.in_library:
            return Array
        kinds = {Role.STATE: Array, Role.SCRATCH: current.result_kind}
        return kinds.get(self.where.store.role, current.input_kind)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(wrap, self.where.shape)) if is_users_turn() else self.where.shape

    @property
    def dtype(self) -> np.dtype:
        return self.where.dtype

    @property
    def ndim(self) -> int:
        return self.where.ndim

    @property
    def size(self) -> Any:
        return wrap(self.where.size)

    @property
    def itemsize(self) -> int:
        return self.where.itemsize

    @property
    def nbytes(self) -> Any:
        return wrap(self.where.nbytes)

    def numpy(self) -> np.ndarray:
        """Return a copy of what it holds now."""
        return self._values("NumPy")

    def reshape(self, *shape: Any) -> "Array":
        """In a program, a slice that has no view of this shape is copied first, by a host step."""
        sizes = unwrap(shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape)
        if where := views.reshaped(self.where, sizes):
            return Array.of(where)
        if plan := tracing.get():
            with librarys_turn():
                return plan.dense(self).reshape(sizes)
        raise IronValueError(f"this slice has no view of shape {tuple(sizes)}; reshape its .numpy() instead")

    def view(self, dtype: Any) -> "Array":
        return Array.of(views.retyped(self.where, as_dtype(dtype)))

    def swapaxes(self, a: int, b: int) -> "Array":
        shape, strides = list(self.where.shape), list(self.where.strides)
        shape[a], shape[b], strides[a], strides[b] = shape[b], shape[a], strides[b], strides[a]
        return Array.of(replace(self.where, shape=tuple(shape), strides=tuple(strides)))

    def __getitem__(self, index: Any) -> "Array":
        """Index by ints, and by slices of step 1. Unlike in NumPy, a slice out of range is an error."""
        return Array.of(views.sliced(self.where, unwrap(index), require))

    def __setitem__(self, index: Any, value: Any) -> None:
        """The dtypes must agree, but for plain numbers. In a program this is a host step; `out=` is none."""
        with librarys_turn():
            self._assign(self[index], pinned(value))

    def _assign(self, part: "Array", value: Any) -> None:
        if isinstance(value, int | float):
            value = np.array(value, self.dtype)
        source = value if isinstance(value, Array) else as_numpy(value, "the value")
        if source.dtype != self.dtype:
            raise IronTypeError(f"the value must be {self.dtype}, but got {source.dtype}")
        if plan := tracing.get():
            return plan.copy(part, plan.given(source))
        values, variable = np.asarray(source), part._variable("assignment")
        deferred.before_writing()
        views.broadcast(replace(part.where, shape=values.shape, strides=values.strides), part.shape)
        part.where.over(variable.pull(*part.where.bounds()))[...] = values
        variable.push(*part.where.bounds())

    def __iter__(self) -> Iterator["Array"]:
        return (self[i] for i in range(len(self)))

    def __len__(self) -> int:
        if not self.shape:
            raise IronTypeError("an Array with no axes has no length")
        return int(self.shape[0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise IronValueError("NumPy can have only a copy of an Array")
        return np.asarray(self.numpy(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Array, (self.numpy(),)

    def __repr__(self) -> str:
        if is_users_turn() and same(self.where.size, 1):
            self._variable("the text of a value")
        return f"Array(shape={self.where.shape}, dtype={self.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self._values("format"), spec) if spec else repr(self)

    def __bool__(self) -> bool:
        return bool(self._values("`if`, `and`, `or` or `not`"))

    def __int__(self) -> int:
        return int(self._values("int"))

    def __index__(self) -> int:
        return self._values("indexing").__index__()

    def __float__(self) -> float:
        return float(self._values("float"))

    def __hash__(self) -> int:
        if not self.where.shape and is_users_turn():  # In the plain function it would be a number.
            self._variable("a set or a dict")
        return id(self)

    def _values(self, user: str) -> np.ndarray:
        return self.where.over(self._variable(user).pull(*self.where.bounds())).copy()

    def _variable(self, user: str) -> Variable:
        buffer = self.where.store.buffer
        if tracing.get():
            message = (
                f"{user} cannot be used on an Array while a program is traced, since it has no values "
                "yet; use an operator, or move this out of the program"
            )
            refuse(IronTypeError(message))
        if not isinstance(buffer, Variable) or isinstance(self.where.offset + self.size, Expression):
            raise escaped()
        if deferred.waiting:
            deferred.before_reading(buffer)
        return buffer

    def _apply(self, name: str, *operands: Any, dtype: np.dtype | None = None) -> "Array":
        """Make the result of one NumPy call: a step of the plan that is traced, or else one that waits."""
        plan = tracing.get()
        try:
            with librarys_turn():
                values = [_operand(name, each, plan.values if plan else ()) for each in operands]
                if name == "power":
                    arithmetic.check_power(*values)
                shape = arithmetic.result_shape(name, [getattr(each, "shape", ()) for each in values])
                check_limit("the size of the result", math.prod(shape), MAX_ELEMENTS)
                if dtype is None:
                    dtype = arithmetic.result_dtype(name, [getattr(each, "dtype", None) for each in values])
                return (
                    plan.arithmetic(name, values, (shape, dtype))
                    if plan
                    else _waiting(name, values, shape, dtype)
                )
        except IronError as error:
            refuse(error)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            message = f"an Array has no {name!r}"
            if name == "where" or not (hasattr(np.ndarray, name) or hasattr(self.__class__, name)):
                raise NotAnArrayError(message)
            error = NotAnArrayError(f"{message}. {arithmetic.unsupported(f'.{name}')}")
            if name.startswith("_"):  # NumPy and its like probe for these.
                raise error
            refuse(error)


def _operand(name: str, value: Any, parameters: Sequence[Any]) -> Any:
    if not isinstance(value, Array):
        return arithmetic.as_operand(name, value, parameters)
    arithmetic.check_operand(name, value.where)
    return value


def _waiting(name: str, operands: list[Any], shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Make an Array that is computed when it is first needed."""
    if name == "matmul" and isinstance(operands[1], Array):
        arithmetic.check_product([operands[1].where] * 2)
    length = 1
    for each in operands:
        if isinstance(each, Array):
            buffer = each.where.store.buffer
            earlier = deferred.waiting.get(buffer) if isinstance(buffer, Variable) else None
            if earlier and views.is_whole(each.where) and length + earlier.length < _MOST_WAITING:
                length += earlier.length
            else:
                each._variable("arithmetic")
    result = _allocate(shape, dtype)
    if result.size:
        kept = tuple(each.copy() if isinstance(each, np.ndarray) else each for each in operands)
        with deferred.lock:
            deferred.waiting[result._variable("arithmetic")] = deferred.Waiting(name, kept, dtype, length)
    return result


def _check_array(shape: Sequence[int], dtype: np.dtype) -> None:
    if dtype.kind in "OSUTMm":
        raise IronTypeError(f"an Array must be of numbers, but got {dtype}")
    check_limit("the size of an Array", math.prod(shape), MAX_ELEMENTS)


def _allocate(shape: Sequence[int], dtype: np.dtype, is_sparse: bool = False) -> Array:
    """Make zeros on the host. NumPy's huge pages are faster to fill, but one value costs a whole one."""
    _check_array(shape, dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    if is_sparse and nbytes >= _HUGE_PAGE:
        data = np.frombuffer(zeroed_pages(nbytes), BYTE)
    else:
        raw = np.zeros(nbytes + 63, BYTE)
        start = -raw.ctypes.data % 64  # It begins on a cache line.
        data = raw[start : start + nbytes]
    return Array.of(views.contiguous(store_of(Variable(data)), 0, list(shape), dtype))


def store_of(variable: Variable) -> Store:
    """Give each Variable one store, so that plans can tell which Arrays share memory."""
    return _stores.setdefault(id(variable), Store(Role.STATE, variable.data.nbytes, variable))


def escaped() -> Exception:
    return IronValueError("an Array made inside a program was kept beyond it; return it from the program")


def require(chain: Sequence[Int], error: Callable[..., Exception]) -> None:
    """Check that each is at most the next: now, or if that depends on parameters, on each call."""
    gaps = [high - low for low, high in pairwise(chain)]
    if all(isinstance(gap, int) and gap >= 0 for gap in gaps):
        return
    if not any(isinstance(value, Expression) for value in chain):
        raise error(*chain)
    plan = tracing.get()
    if plan is None:
        raise escaped()
    plan.guard(chain, error)
