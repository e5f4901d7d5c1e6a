"""NumPy's arithmetic on Arrays: what there is, and the shape and dtype of each result.

Nothing is computed here. Each call becomes a step whose task is an `Operation`, and a pass that the operators
bring fuses those steps into formulas.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import ml_dtypes
import numpy as np

from iron.backends.buffers import Resident, View
from iron.dataflow import Design
from iron.dataflow.expression import evaluate
from iron.dataflow.patterns.wiring import Grid
from iron.errors import IronTypeError, IronValueError
from iron.program.parameters import Computed, FloatArgument, IntArgument, pinned, refuse
from iron.program.steps import Task, Unit
from iron.tensors import as_dtype, as_numpy

BOOL, F32 = np.dtype(bool), np.dtype(np.float32)
FLOATS = (np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), F32)

# Operations have the names of NumPy's own.
COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
LOGIC = ("logical_and", "logical_or", "logical_not")
ELEMENTWISE = (
    *("add", "subtract", "multiply", "divide", "power", "negative", "positive", "absolute", "square"),
    *("reciprocal", "exp", "exp2", "log", "log2", "tanh", "sqrt", "maximum", "minimum"),
)
REDUCTIONS = ("sum", "mean", "max", "min")
_SYNONYMS = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "invert": "logical_not",
    "fabs": "absolute",
    "amax": "max",
    "amin": "min",
}
# Outside a program these take the values as `.numpy()` does. They compute nothing that a core could.
_ONLY_READING = ("array_equal", "allclose", "stack", "concatenate", "save")
_OFFERED = (
    "+ - * /, ** with a constant, comparisons, & | ~ on their results, abs and .astype; np.exp, exp2, log, "
    "log2, tanh, sqrt, square, reciprocal, maximum, minimum, clip and where; sum, mean, max and min along "
    "the last axis; and x @ w with a constant w"
)


@dataclass(frozen=True, eq=False)
class Operation(Task):
    """One NumPy call, as a step's task. No unit runs it, so a pass must replace it.

    Each operand is a number, or None for the next of the step's inputs.
    """

    name: str
    numbers: tuple[Any, ...]
    grids = ()

    @property
    def unit(self) -> Unit:
        raise IronTypeError("arithmetic on Arrays needs the operators; import iron.operators first")

    def design(self, unit: Any, grid: Grid) -> Design:
        raise NotImplementedError


def unsupported(what: str) -> IronTypeError:
    return IronTypeError(
        f"{what} cannot be used on an iron.Array, which has {_OFFERED}. "
        "For anything else use an operator, or outside a program its .numpy()"
    )


def _method(name: str, reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: self._apply(name, other, self)
    return lambda self, *other: self._apply(name, self, *other)


def _in_place(name: str) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        result = self._apply(name, self, other)
        self[...] = result if result.dtype == self.dtype else result.astype(self.dtype)
        return self

    return method


class Arithmetic:
    """The operators and methods of an Array. They all end in `_apply`."""

    __slots__ = ()
    _takes_parameters = True  # By this, a program's int and float arguments leave the arithmetic to us.
    ndim: Any

    def _apply(self, name: str, *operands: Any, dtype: np.dtype | None = None) -> Any:
        raise NotImplementedError

    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("subtract"), _method("subtract", reflected=True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", reflected=True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", reflected=True)
    __pow__, __rpow__ = _method("power"), _method("power", reflected=True)
    __matmul__, __rmatmul__ = _method("matmul"), _method("matmul", reflected=True)
    __neg__, __pos__, __abs__ = _method("negative"), _method("positive"), _method("absolute")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __and__ = __rand__ = _method("logical_and")
    __or__ = __ror__ = _method("logical_or")
    __invert__ = _method("logical_not")
    __iadd__, __isub__, __imul__ = _in_place("add"), _in_place("subtract"), _in_place("multiply")
    __itruediv__, __ipow__ = _in_place("divide"), _in_place("power")
    __iand__, __ior__ = _in_place("logical_and"), _in_place("logical_or")

    def __eq__(self, other: Any) -> Any:
        return (
            NotImplemented if other is None or isinstance(other, str) else self._apply("equal", self, other)
        )

    def __ne__(self, other: Any) -> Any:
        is_no_number = other is None or isinstance(other, str)
        return NotImplemented if is_no_number else self._apply("not_equal", self, other)

    def _not_offered(self, *_: object) -> NoReturn:
        refuse(unsupported("// % ^ << or >>"))

    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __divmod__ = __rdivmod__ = _not_offered
    __xor__ = __rxor__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _not_offered

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        wanted = as_dtype(dtype)
        if wanted not in (*FLOATS, BOOL):
            raise IronTypeError(f"astype gives bf16, f16, f32 or bool, but not {wanted}; for fp8, use Cast")
        return self != 0 if wanted == BOOL else self._apply("astype", self, dtype=wanted)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return _clip(self, min, max)

    def sum(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return self._reduce("sum", axis, keepdims)

    def mean(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return self._reduce("mean", axis, keepdims)

    def max(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return self._reduce("max", axis, keepdims)

    def min(self, axis: Any = None, *, keepdims: bool = False) -> Any:
        return self._reduce("min", axis, keepdims)

    def _reduce(self, name: str, axis: Any, keepdims: bool) -> Any:
        last = self.ndim - 1
        if last < 0 or not (axis in (-1, last, (-1,), (last,)) or (axis is None and last == 0)):
            raise IronValueError(
                f"an Array's {name} runs along its last axis, so pass axis=-1, not axis={axis}; "
                f"it has {self.ndim} axes"
            )
        result = self._apply(name, self)
        return result if keepdims else result[..., 0]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        name = _SYNONYMS.get(ufunc.__name__, ufunc.__name__)
        if method != "__call__":
            refuse(unsupported(f"np.{ufunc.__name__}.{method}"))
        if name not in (*ELEMENTWISE, *COMPARISONS, *LOGIC, "matmul"):
            refuse(unsupported(f"np.{ufunc.__name__}"))
        if keywords:  # `array += Array` comes here too, with `out`.
            refuse(unsupported(f"np.{ufunc.__name__} with {', '.join(keywords)}="))
        return self._apply(name, *inputs)

    def __array_function__(self, function: Any, types: Any, inputs: Any, keywords: dict[str, Any]) -> Any:
        name = _SYNONYMS.get(function.__name__, function.__name__)
        if name == "where" and len(inputs) == 3:
            return self._apply("where", *inputs)
        if name == "clip" and "out" not in keywords:
            return _clip(*inputs, **{key.removeprefix("a_"): value for key, value in keywords.items()})
        if name in ("shape", "ndim", "size") and len(inputs) == 1 and not keywords:
            return getattr(self, name)
        is_method = name in (*REDUCTIONS, "astype", "reshape", "swapaxes")
        if is_method and inputs[0] is self and keywords.keys() <= {"axis", "keepdims"}:
            return getattr(self, name)(*inputs[1:], **keywords)
        if name in _ONLY_READING:
            return function._implementation(*inputs, **keywords)
        refuse(unsupported(f"np.{function.__name__}"))


def _clip(x: Any, min: Any = None, max: Any = None) -> Any:
    if min is not None:
        x = np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


def as_operand(name: str, value: Any, values: Sequence[Any]) -> Any:
    """Turn what is no Array into a float, a Computed one, or a NumPy array that a core can read.

    `values` are the parameters of the call that is traced.
    """
    if name == "power":  # The exponent chooses the instructions, so it cannot change from call to call.
        value = pinned(value)
    if type(value) is IntArgument:
        expression = value.expression
        if name == "power":
            raise IronTypeError(f"** takes a constant, and not the int argument {expression}")
        return Computed(evaluate(expression, values), partial(evaluate, expression))
    if type(value) is FloatArgument:
        return value.computed
    array = as_numpy(value, f"an operand of np.{name}")
    if array.dtype.kind == "c":
        raise IronTypeError(f"np.{name} on an iron.Array takes real numbers, but got {array.dtype}")
    if array.ndim == 0:
        return float(array)
    with np.errstate(over="ignore"):
        return array if array.dtype in (*FLOATS, BOOL) else array.astype(F32)


def check_power(base: Any, exponent: Any) -> None:
    is_power = type(exponent) is float and math.isfinite(exponent)
    if not (is_power or (type(base) is float and 0 < base < math.inf)):
        raise IronTypeError("** takes an Array and a finite number, which must be positive if it is the base")


def check_product(views: Sequence[View]) -> None:
    if not isinstance(views[1].store.buffer, Resident) or views[0].dtype == BOOL:
        raise IronTypeError(
            "x @ w takes an x of floats, and a NumPy w that the program closes over, since w is packed once"
        )


def check_operand(name: str, view: View) -> None:
    if view.dtype not in (*FLOATS, BOOL):
        raise IronTypeError(
            f"np.{name} takes Arrays of bf16, f16, f32 or bool, but got {view.dtype}; "
            "convert a NumPy argument before the call, and fp8 with Cast"
        )
    if not all(isinstance(size, int) for size in view.shape):
        raise IronTypeError(f"np.{name} cannot take shape {view.shape}, which depends on an int argument")


def result_shape(name: str, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    if name in REDUCTIONS:
        (shape,) = shapes
        if shape[-1] == 0 and name != "sum":
            raise IronValueError(f"an Array of shape {shape} has no values to take the {name} of")
        return (*shape[:-1], 1)
    if name == "matmul":
        x, w = shapes
        if not x or len(w) != 2 or x[-1] != w[0]:
            raise IronValueError(f"x @ w takes x [..., K] and w [K, N], but got shapes {x} and {w}")
        return (*x[:-1], w[1])
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise IronValueError(f"np.{name} cannot broadcast shapes {listed} together") from None


def result_dtype(name: str, dtypes: Sequence[np.dtype | None]) -> np.dtype:
    """Choose the widest dtype among the arrays. A number, which is None here, has no say."""
    if name in COMPARISONS:
        return BOOL
    if name in LOGIC:
        if any(dtype not in (BOOL, None) for dtype in dtypes):
            raise IronTypeError("& | and ~ take the results of comparisons, and no other numbers")
        return BOOL
    if name == "where":
        dtypes = dtypes[1:]
    if name == "matmul":
        dtypes = dtypes[:1]
    floats = {dtype for dtype in dtypes if dtype is not None and dtype != BOOL}
    if len(floats) == 1:
        return floats.pop()
    are_bools = all(dtype is not None and dtype == BOOL for dtype in dtypes)
    stays_bool = name in ("where", "add", "multiply", "maximum", "minimum", "max", "min", "absolute")
    return BOOL if are_bools and stays_bool else F32
