"""What a traced function sees in place of its int and float arguments.

Both may change from call to call, so Python must not take a branch on one unnoticed. Looking at an int is an
error. Looking at a float pins it: the plan then holds for that value alone.
"""

import dis
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple, NoReturn

import numpy as np

from iron.dataflow.expression import Expression, same
from iron.errors import IronTypeError, NotAnArrayError


class Pin(NamedTuple):
    """Says that a plan depends on the type, or on the value, of the argument with this number."""

    argument: int
    of_value: bool

    def sees(self, arguments: Sequence[Any]) -> Any:
        """Return a key for that part of the argument. Text tells -0.0 from 0.0, and lets NaN equal itself."""
        value = arguments[self.argument] if self.argument < len(arguments) else None
        if self.of_value and isinstance(value, float | np.floating):
            return repr(value)
        return type(value)


class Scrutiny:
    """What the user's own code has asked of the placeholders in one trace."""

    def __init__(self, input_kind: type, result_kind: type) -> None:
        # These are the classes that the plain function would be given, and would get from an operator.
        self.input_kind, self.result_kind = input_kind, result_kind
        self.pins: set[Pin] = set()
        self.closed_over: list[Any] = []  # It lists the buffers and numbers that were no arguments.
        self.refusal: Exception | None = None
        self.in_library = False  # Operators know placeholders for what they are.


scrutiny: ContextVar[Scrutiny | None] = ContextVar("scrutiny", default=None)


def is_users_turn() -> bool:
    """Say whether a program is being traced, and its own code is running rather than an operator's."""
    current = scrutiny.get()
    return current is not None and not current.in_library


@contextmanager
def librarys_turn() -> Iterator[None]:
    """Within this, placeholders show what they are."""
    if not is_users_turn():
        yield
        return
    current = scrutiny.get()
    assert current is not None
    current.in_library = True
    try:
        yield
    finally:
        current.in_library = False


def note_closed_over(value: Any) -> None:
    if current := scrutiny.get():
        current.closed_over.append(value)


def refuse(error: Exception) -> NoReturn:
    """Raise this, and have the trace fail even if the function catches it and goes on another way."""
    current = scrutiny.get()
    if current and not current.in_library:
        current.refusal = current.refusal or error
    raise error


def _pin(arguments: frozenset[int], of_value: bool) -> None:
    if current := scrutiny.get():
        current.pins.update(Pin(argument, of_value) for argument in arguments)


class IntArgument:
    """An int that depends on the arguments with these numbers. It can be added up, and bound a slice."""

    __slots__ = ("arguments", "expression", "kind")
    __array_ufunc__ = None  # A NumPy integer on the left then leaves the arithmetic to us.

    def __init__(self, expression: Expression, arguments: frozenset[int] = frozenset(), kind: type = int):
        self.expression = expression
        self.arguments = arguments
        self.kind = kind

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this, so it gives the answer that it would in the plain function."""
        if not is_users_turn():
            return IntArgument
        _pin(self.arguments, of_value=False)
        return self.kind

    def __eq__(self, other: Any) -> Any:
        if type(other) is IntArgument and same(self.expression, other.expression):
            return True
        if _is_array(other):
            return NotImplemented
        if type(other) is IntArgument or isinstance(other, Number | np.ndarray | np.generic):
            self._unknown()
        return NotImplemented

    def __neg__(self) -> Any:
        return self._combine(operator.mul, -1)

    def __pos__(self) -> Any:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(int, name) and not name.startswith("_"):
            refuse(NotAnArrayError(self._advice()))
        raise AttributeError(name)

    def __repr__(self) -> str:
        return self._unknown() if is_users_turn() else repr(self.expression)

    def _combine(self, function: Callable[[Any, Any], Any], other: Any) -> Any:
        if _is_array(other):
            return NotImplemented  # The Array does the arithmetic.
        arguments, kind = self.arguments, self.kind
        if type(other) is IntArgument:
            arguments |= other.arguments
            kind = type(kind(0) + other.kind(0))
        elif not isinstance(other, int | np.integer):
            self._unknown()
        result = function(self.expression, unwrap(other))
        return IntArgument(result, arguments, kind) if isinstance(result, Expression) else result

    def _advice(self) -> str:
        return (
            f"{self.expression} is not known while a program is traced, since an int argument may change on "
            "each call. It can bound a slice of an iron.Array; for anything else, close over the value"
        )

    def _unknown(self, *_: object, **__: object) -> NoReturn:
        refuse(IronTypeError(self._advice()))


def unwrap(value: Any) -> Any:
    """Turn int arguments, alone or in a slice, tuple or list, into the Expressions that the library uses."""
    kind = type(value)
    if kind is IntArgument:
        return value.expression
    if kind is slice:
        return slice(unwrap(value.start), unwrap(value.stop), unwrap(value.step))
    return kind(map(unwrap, value)) if kind in (tuple, list) else value


def wrap(size: Any) -> Any:
    """Hide from the user's code a size that depends on the int arguments."""
    return IntArgument(size) if type(size) is Expression and is_users_turn() else size


@dataclass(frozen=True, eq=False)
class Computed:
    """A value that the host works out for each call, from the values of its parameters."""

    sample: Any  # This is its value in the call that is traced.
    compute: Callable[[Sequence[Any]], Any]


def derive(function: Callable[[Any], Any], value: Any) -> Any:
    """Return `function(value)`: now for a plain value, and for each call for a Computed one."""
    if type(value) is not Computed:
        return function(value)
    return Computed(function(value.sample), lambda values: function(value.compute(values)))


class FloatArgument:
    """A float that depends on the arguments with these numbers. Arithmetic keeps it free to change."""

    __slots__ = ("arguments", "computed")

    def __init__(self, computed: Computed, arguments: frozenset[int]) -> None:
        self.computed = computed
        self.arguments = arguments

    def pinned(self) -> Any:
        """Return its value in this call, to which the plan is then tied."""
        _pin(self.arguments, of_value=True)
        return self.computed.sample

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.computed.sample) if is_users_turn() else FloatArgument

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.pinned(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.computed.sample), (self.pinned(),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.pinned(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        if any(map(_is_array, inputs)):
            return NotImplemented
        return getattr(ufunc, method)(*map(pinned, inputs), **keywords)

    def __array_function__(self, function: Any, types: Any, inputs: Any, keywords: dict[str, Any]) -> Any:
        if any(map(_is_array, inputs)):
            return NotImplemented
        return function(*pinned(inputs), **{name: pinned(value) for name, value in keywords.items()})

    def __neg__(self) -> "FloatArgument":
        return FloatArgument(derive(operator.neg, self.computed), self.arguments)

    def _combine(self, function: Callable[[Any, Any], Any], other: Any) -> Any:
        if _is_array(other):
            return NotImplemented
        if type(other) is IntArgument:
            other._unknown()
        if type(other) is FloatArgument:
            a, b = self.computed, other.computed
            both = Computed(function(a.sample, b.sample), lambda v: function(a.compute(v), b.compute(v)))
            return FloatArgument(both, self.arguments | other.arguments)
        if type(other) in (int, float):
            note_closed_over(other)
            return FloatArgument(derive(lambda value: function(value, other), self.computed), self.arguments)
        return function(self.pinned(), other)


def pinned(value: Any) -> Any:
    """Turn float arguments, alone or in a tuple or list, into their values in this call."""
    kind = type(value)
    if kind is FloatArgument:
        return value.pinned()
    return kind(map(pinned, value)) if kind in (tuple, list) else value


def sample(value: Any) -> Any:
    """Return what a float argument is in this call, without tying the plan to that."""
    if type(value) is FloatArgument:
        return value.computed.sample
    return value.sample if type(value) is Computed else value


def as_computed(value: Any) -> Any:
    """Turn a float argument into the number that the host works out, and leave all else as it is."""
    return value.computed if type(value) is FloatArgument else value


def refuse_type_tests(function: Any, names: Sequence[str], placeholders: Sequence[Any]) -> list[Any]:
    """Deal with `type(n) is int` and its like, which never ask the placeholder, so are sought in the code.

    A float is given as it is. An int or an array that is tested so is refused.
    """
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or "type" not in code.co_names:
        return list(placeholders)
    steps = list(dis.get_instructions(code))
    tested = {
        steps[i + 1].argval
        for i, step in enumerate(steps)
        if (step.opname, step.argval) == ("LOAD_GLOBAL", "type")
        and any(later.opname in ("IS_OP", "COMPARE_OP", "CONTAINS_OP") for later in steps[i : i + 9])
    }
    given = list(zip(names, placeholders, strict=True))
    for name, value in given:
        if name in tested and type(value) is not FloatArgument and type(value) is not value.__class__:
            refuse(
                IronTypeError(f"type({name}) is a placeholder's in a program; use isinstance({name}, ...)")
            )
    return [pinned(value) if name in tested else value for name, value in given]


def _is_array(value: Any) -> bool:
    """Tell an iron.Array, which this module cannot import, by a mark that it has for this."""
    return hasattr(type(value), "_takes_parameters")


# Python looks special methods up on the class, so each is set there.


def _add_arithmetic(kind: type, names: str) -> None:
    for name in names.split():
        function = getattr(operator, name)
        setattr(kind, f"__{name}__", lambda a, b, f=function: a._combine(f, b))
        setattr(kind, f"__r{name}__", lambda a, b, f=function: a._combine(lambda x, y: f(y, x), b))


def _on_pinned(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return NotImplemented if any(map(_is_array, operands)) else function(*pinned(operands))

    return method


def _refusing(number: IntArgument, *others: Any, **_: Any) -> Any:
    return NotImplemented if any(map(_is_array, others)) else number._unknown()


_add_arithmetic(IntArgument, "add sub mul floordiv mod")
_add_arithmetic(FloatArgument, "add sub mul truediv floordiv mod pow")

_INT_LOOKS = (
    "bool hash index int float complex array str format reduce_ex lt le gt ge abs invert round trunc floor "
    "ceil truediv rtruediv pow rpow divmod rdivmod and rand or ror xor rxor lshift rlshift rshift rrshift"
)
for _name in _INT_LOOKS.split():
    setattr(IntArgument, f"__{_name}__", _refusing)

_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_CONVERSIONS = (bool, hash, int, float, complex, str, repr, format, round, math.trunc, math.floor, math.ceil)
for _look in (*_COMPARISONS, *_CONVERSIONS, abs, operator.pos, divmod):
    setattr(FloatArgument, f"__{_look.__name__}__", _on_pinned(_look))
setattr(FloatArgument, "__rdivmod__", _on_pinned(lambda a, b: divmod(b, a)))  # noqa: B010
