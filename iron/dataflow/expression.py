"""Integers that depend on a program's run-time parameters, such as the position of a token."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import count
from numbers import Integral
from typing import Any, NamedTuple, NoReturn, TypeAlias
from weakref import WeakValueDictionary

from iron.errors import IronTypeError, IronValueError, IronZeroDivisionError


def _divisor(value: int) -> int:
    if value == 0:
        raise IronZeroDivisionError("a program divides an int argument by zero, or by one that is zero")
    return value


_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "*": operator.mul,
    "//": lambda a, b: a // _divisor(b),
    "%": lambda a, b: a % _divisor(b),
    "min": min,
    "max": max,
}


@dataclass(frozen=True, eq=False)
class _Term:
    """A parameter, or an operation that is not linear.

    Equal terms are one object, so comparing or hashing an expression never walks down into it.
    """

    name: str  # of the parameter, or a key of _OPERATIONS
    operands: tuple["Int", ...]
    number: int | None  # of the parameter
    serial: int = field(default_factory=count().__next__)


_terms: WeakValueDictionary[tuple[object, ...], _Term] = WeakValueDictionary()
_TOO_LARGE = 1 << 62  # Back ends add a constant to an entry, in 64 bits.
_Multiples: TypeAlias = tuple[tuple[_Term, int], ...]


class Expression:
    """A constant plus multiples of terms. Like terms cancel, so `(position + 1) - position` is the int 1."""

    __slots__ = ("constant", "terms")
    __array_ufunc__ = None  # so that a NumPy integer on the left leaves the arithmetic to us

    def __init__(self, constant: int, terms: _Multiples) -> None:
        self.constant, self.terms = constant, terms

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
        # The numbers go in as text, since hash(-1) == hash(-2), and comparing two that collide raises.
        return hash((str(self.constant), *((term, str(times)) for term, times in self.terms)))

    def __repr__(self) -> str:
        parts = [_text(term) if times == 1 else f"{times} * {_text(term)}" for term, times in self.terms]
        if self.constant:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")

    def _divides_terms(self, divisor: int) -> bool:
        return all(times % _divisor(divisor) == 0 for _, times in self.terms)

    def _unknown(self, *_: object, **__: object) -> NoReturn:
        raise IronTypeError(
            f"{self} is not known while a program is traced, since an int argument may change on each "
            "call. It can bound a slice of an iron.Array; for anything else, close over the value instead"
        )

    __bool__ = __index__ = __float__ = __array__ = __truediv__ = __rtruediv__ = _unknown
    __lt__ = __le__ = __gt__ = __ge__ = _unknown


Int: TypeAlias = int | Expression


def parameter(number: int, name: str) -> Expression:
    return _apply(name, number=number)


def minimum(*values: Int) -> Int:
    return _extreme("min", values)


def maximum(*values: Int) -> Int:
    return _extreme("max", values)


def same(a: Int, b: Int) -> bool:
    """Say whether the two are equal for all values of the parameters."""
    return a == b if type(a) is type(b) is int else _split(a) == _split(b)


def evaluate(value: Int, values: Sequence[int]) -> int:
    if not isinstance(value, Expression):
        return value
    total = value.constant
    for term, times in value.terms:
        if term.number is not None:
            total += times * values[term.number]
        else:
            total += times * reduce(_OPERATIONS[term.name], [evaluate(x, values) for x in term.operands])
    return int(total)


class Slot(NamedTuple):
    """An Int whose value is `constant + table[entry]`, in the table of a `Slots`."""

    constant: int
    entry: int


class Slots:
    """Evaluates many Ints for each call, and works out each part that they have in common only once."""

    def __init__(self) -> None:
        self._indices: dict[Any, int] = {0: 0}  # by constant, by term, or by operation on two other slots
        self._constants = [0]
        self._parameters: list[tuple[int, int]] = []
        self._operations: list[tuple[int, Callable[[int, int], int], int, int]] = []

    def add(self, value: Int) -> Slot:
        if type(value) is int:
            return Slot(value, 0)
        constant, terms = _split(value)
        return Slot(constant, self._sum(terms))

    def table(self, values: Sequence[int]) -> list[int]:
        table = self._constants.copy()
        for index, number in self._parameters:
            table[index] = values[number]
        for index, function, a, b in self._operations:
            table[index] = function(table[a], table[b])
        if max(map(abs, table)) >= _TOO_LARGE:
            raise IronValueError(f"the int arguments {list(values)} make a number that does not fit 64 bits")
        return table

    def _constant(self, value: int) -> int:
        return self._indices[value] if value in self._indices else self._new(value, value)

    def _sum(self, terms: _Multiples, total: int = 0) -> int:
        for term, times in terms:
            index = self._term(term)
            if times != 1:
                index = self._apply(operator.mul, index, self._constant(times))
            total = self._apply(operator.add, total, index) if total else index
        return total

    def _term(self, term: _Term) -> int:
        if term in self._indices:
            return self._indices[term]
        if term.number is not None:
            self._parameters.append((self._new(term), term.number))
        else:
            splits = map(_split, term.operands)
            operands = [self._sum(terms, self._constant(constant)) for constant, terms in splits]
            self._indices[term] = reduce(lambda a, b: self._apply(_OPERATIONS[term.name], a, b), operands)
        return self._indices[term]

    def _apply(self, function: Callable[[int, int], int], a: int, b: int) -> int:
        if (function, a, b) not in self._indices:
            self._operations.append((self._new((function, a, b)), function, a, b))
        return self._indices[function, a, b]

    def _new(self, key: Any, constant: int = 0) -> int:
        self._indices[key] = len(self._constants)
        self._constants.append(constant)
        return self._indices[key]


def _operand(value: Any) -> Int:
    if type(value) is int or isinstance(value, Expression):
        return value
    if not isinstance(value, Integral):
        raise IronTypeError(f"a program's int argument combines only with ints, not {type(value).__name__}")
    return int(value)


def _split(value: Int) -> tuple[int, _Multiples]:
    """Return the constant and the terms, which unlike an Expression can always be compared."""
    return (value.constant, value.terms) if isinstance(value, Expression) else (value, ())


def _join(constant: int, terms: _Multiples) -> Int:
    return Expression(constant, terms) if terms else constant


def _sum(a: Int, b: Int, times: int) -> Int:
    """Return a + times * b."""
    constant, terms = _split(a)
    if not isinstance(b, Expression):
        return _join(constant + times * b, terms)
    multiples = dict(terms)
    for term, each in b.terms:
        multiples[term] = multiples.get(term, 0) + times * each
    live = sorted((term for term in multiples if multiples[term]), key=operator.attrgetter("serial"))
    return _join(constant + times * b.constant, tuple((term, multiples[term]) for term in live))


def _apply(name: str, *operands: Int, number: int | None = None) -> Expression:
    key = (name, number, *map(_split, operands))
    term = _terms.setdefault(key, _Term(name, operands, number))
    return Expression(0, ((term, 1),))


def _extreme(name: str, values: Sequence[Int]) -> Int:
    """Make one flat term of any number of values. Of those that differ by a constant, only one counts."""
    best: dict[_Multiples, int] = {}
    for constant, terms in map(_split, values):
        best[terms] = _OPERATIONS[name](best.get(terms, constant), constant)
    left = [_join(constant, terms) for terms, constant in best.items()]
    return left[0] if len(left) == 1 else _apply(name, *left)


def _text(term: _Term) -> str:
    if term.number is not None:
        return term.name
    if term.name.isalpha():
        return f"{term.name}({', '.join(map(str, term.operands))})"
    a, b = term.operands
    return f"(({a}) {term.name} {b})"
