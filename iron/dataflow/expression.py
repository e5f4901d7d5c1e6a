"""Integers that depend on a program's run-time parameters."""

import operator
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, NoReturn, TypeAlias

from iron.errors import IronTypeError

# A term is ("parameter", number, name) or (operation, key, key). A key is an int, or (constant, terms).
_Term: TypeAlias = tuple[Any, ...]
_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}


class Expression:
    """A constant plus multiples of terms. Like terms cancel, so `(position + 1) - position` is the int 1."""

    __slots__ = ("_hash", "constant", "terms")
    __array_ufunc__ = None  # so that a NumPy integer on the left leaves the arithmetic to us

    def __init__(self, constant: int, terms: tuple[tuple[_Term, int], ...]) -> None:
        self.constant, self.terms = constant, terms
        self._hash = hash(repr((constant, terms)))  # hash(-1) == hash(-2), and comparing these two raises

    def __add__(self, other: "Int") -> "Int":
        return _sum(self, _operand(other), 1)

    def __sub__(self, other: "Int") -> "Int":
        return _sum(self, _operand(other), -1)

    def __rsub__(self, other: "Int") -> "Int":
        return _sum(_operand(other), self, -1)

    def __neg__(self) -> "Int":
        return _sum(0, self, -1)

    def __mul__(self, other: "Int") -> "Int":
        other = _operand(other)
        return _sum(0, self, other) if isinstance(other, int) else _apply("*", self, other)

    def __floordiv__(self, other: "Int") -> "Int":
        if isinstance(other := _operand(other), int) and self._divides_terms(other):
            return Expression(self.constant // other, tuple((t, n // other) for t, n in self.terms))
        return _apply("//", self, other)

    def __mod__(self, other: "Int") -> "Int":
        if isinstance(other := _operand(other), int) and self._divides_terms(other):
            return self.constant % other
        return _apply("%", self, other)

    def __rfloordiv__(self, other: "Int") -> "Int":
        return _apply("//", _operand(other), self)

    def __rmod__(self, other: "Int") -> "Int":
        return _apply("%", _operand(other), self)

    __radd__, __rmul__ = __add__, __mul__

    def __eq__(self, other: object) -> bool:
        """An answer of False would let a recorded function take a branch for all values."""
        if not isinstance(other, Expression | Integral):
            return NotImplemented
        return same(self, _operand(other)) or self._unknown()

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return _text(_key(self))

    def _divides_terms(self, divisor: int) -> bool:
        return all(times % divisor == 0 for _, times in self.terms)

    def _unknown(self, *_: object, **__: object) -> NoReturn:
        raise IronTypeError(
            f"{self} is not known while a program is recorded, since an int argument may change on each "
            "call. It can bound a slice of an iron.Array; for anything else, close over the value instead"
        )

    __bool__ = __index__ = __float__ = __array__ = __truediv__ = __rtruediv__ = _unknown
    __lt__ = __le__ = __gt__ = __ge__ = _unknown


Int: TypeAlias = int | Expression


def parameter(number: int, name: str) -> Expression:
    return Expression(0, ((("parameter", number, name), 1),))


def minimum(a: Int, b: Int) -> Int:
    return (a if gap < 0 else b) if isinstance(gap := a - b, int) else _apply("min", a, b)


def maximum(a: Int, b: Int) -> Int:
    return (a if gap > 0 else b) if isinstance(gap := a - b, int) else _apply("max", a, b)


def same(a: Int, b: Int) -> bool:
    """Are they equal for all values of the parameters?"""
    return a == b if type(a) is type(b) is int else bool(_key(a) == _key(b))


def evaluate(value: Int, values: Sequence[int]) -> int:
    return _evaluate((value.constant, value.terms), values) if isinstance(value, Expression) else value


class Slots:
    """Many Ints as `constant + table[slot]`. A call works out each part that they have in common once."""

    def __init__(self) -> None:
        self._slots: dict[Any, int] = {0: 0}  # by constant, by term, or by operation on two other slots
        self._constants = [0]
        self._parameters: list[tuple[int, int]] = []
        self._operations: list[tuple[int, Callable[[int, int], int], int, int]] = []

    def add(self, value: Int) -> tuple[int, int]:
        return (value.constant, self._of((0, value.terms))) if isinstance(value, Expression) else (value, 0)

    def table(self, values: Sequence[int]) -> list[int]:
        table = self._constants.copy()
        for slot, number in self._parameters:
            table[slot] = values[number]
        for slot, function, a, b in self._operations:
            table[slot] = function(table[a], table[b])
        return table

    def _of(self, key: Any) -> int:
        if key in self._slots:
            return self._slots[key]
        if not isinstance(key, tuple):
            return self._new(key, key)
        total = self._of(key[0])
        for term, times in key[1]:
            slot = self._term(term)
            slot = slot if times == 1 else self._apply(operator.mul, slot, self._of(times))
            total = self._apply(operator.add, total, slot) if total else slot
        return self._slots.setdefault(key, total)

    def _term(self, term: _Term) -> int:
        if term[0] != "parameter":
            return self._apply(_OPERATIONS[term[0]], self._of(term[1]), self._of(term[2]))
        if term not in self._slots:
            self._parameters.append((self._new(term), term[1]))
        return self._slots[term]

    def _apply(self, function: Callable[[int, int], int], a: int, b: int) -> int:
        if (function, a, b) not in self._slots:
            self._operations.append((self._new((function, a, b)), function, a, b))
        return self._slots[function, a, b]

    def _new(self, key: Any, constant: int = 0) -> int:
        self._slots[key] = len(self._constants)
        self._constants.append(constant)
        return self._slots[key]


def _operand(value: Any) -> Int:
    if isinstance(value, Expression):
        return value
    if not isinstance(value, Integral):
        raise IronTypeError(f"a program's int argument combines only with ints, not {type(value).__name__}")
    return int(value)


def _key(value: Int) -> Any:
    return (value.constant, value.terms) if isinstance(value, Expression) else value


def _sum(a: Int, b: Int, times: int) -> Int:
    constant, terms = 0, dict[_Term, int]()
    for part, factor in ((a, 1), (b, times)):
        constant += factor * (part.constant if isinstance(part, Expression) else part)
        for term, count in part.terms if isinstance(part, Expression) else ():
            terms[term] = terms.get(term, 0) + factor * count
    live = tuple(sorted((item for item in terms.items() if item[1]), key=repr))
    return Expression(constant, live) if live else constant


def _apply(operation: str, a: Int, b: Int) -> Expression:
    return Expression(0, (((operation, _key(a), _key(b)), 1),))


def _evaluate(key: Any, values: Sequence[int]) -> int:
    if not isinstance(key, tuple):
        return int(key)
    total, terms = key
    for (operation, a, b), times in terms:
        if operation == "parameter":
            total += times * values[a]
        else:
            total += times * _OPERATIONS[operation](_evaluate(a, values), _evaluate(b, values))
    return int(total)


def _text(key: Any) -> str:
    if not isinstance(key, tuple):
        return str(key)
    parts = []
    for (operation, a, b), times in key[1]:
        if operation == "parameter":
            term = b
        elif operation.isalpha():
            term = f"{operation}({_text(a)}, {_text(b)})"
        else:
            term = f"(({_text(a)}) {operation} {_text(b)})"
        parts.append(term if times == 1 else f"{times} * {term}")
    return " + ".join([*parts, *([str(key[0])] if key[0] else [])]).replace("+ -", "- ")
