"""A formula as a graph of the interpreter's opcodes.

Values are flat: a node has a size and no shape. The operands of an elementwise node are as large as it is,
but for numbers, so broadcasting is a node of its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from iron.formats.dtypes import F32
from iron.operators.rows.interpreter import STORAGES, Opcode
from iron.program import Array
from iron.program.parameters import Computed, derive

SIGN = -(1 << 31)


@dataclass(eq=False)
class Node:
    """Some values. Once they are `stored` in an Array, they are read from there and not computed again.

    `detail` is the row length of SPREAD, SUM and PEAK, and the storage of NARROW. The operand of SPREAD has a
    value for each row, and that of COLUMNS is repeated whole.
    """

    opcode: Opcode | None
    size: int
    operands: tuple["Value", ...] = ()
    detail: int = 0
    stored: Array | None = None

    @property
    def inputs(self) -> list["Node"]:
        """List the nodes that it is computed from."""
        return [] if self.stored is not None else [each for each in self.operands if isinstance(each, Node)]

    def walk(self, without: "Node | None" = None) -> list["Node"]:
        """List it and all that it is computed from, each once and after its operands.

        `without` counts as known, so what only that one needs is left out.
        """
        found: dict[Node, None] = {without: None} if without else {}
        self._add_to(found)
        return list(found)

    def _add_to(self, found: dict["Node", None]) -> None:
        if self not in found:
            for each in self.inputs:
                each._add_to(found)
            found[self] = None


# A number is the bits of an f32. It is Computed if it depends on a program's arguments.
Value = Node | int | Computed

REDUCING = (Opcode.SUM, Opcode.PEAK)
BROADCASTING = (Opcode.SPREAD, Opcode.COLUMNS)


def leaf(array: Array) -> Node:
    return Node(None, array.size, stored=array)


def number(value: Any) -> int | Computed:
    return derive(_bits, value)


def _bits(value: Any) -> int:
    with np.errstate(over="ignore"):
        return int(F32.type(value).view(np.int32))


ONE, ZERO = _bits(1), 0


def _node(opcode: Opcode, *operands: Value) -> Node:
    size = next(each.size for each in operands if isinstance(each, Node))
    return Node(opcode, size, operands)


def filled(size: int, bits: int | Computed) -> Node:
    return Node(Opcode.SIGN_BITS, size, (bits, -1, 0))


def copied(x: Node) -> Node:
    return _node(Opcode.SIGN_BITS, x, -1, 0)


def rounded(x: Node, dtype: np.dtype) -> Node:
    return Node(Opcode.NARROW, x.size, (x,), STORAGES[dtype.name])


def _is_computed_by(x: Value, opcode: Opcode) -> bool:
    return isinstance(x, Node) and x.opcode is opcode and x.stored is None


def _add(a: Value, b: Value) -> Node:
    for product, other in ((a, b), (b, a)):
        if isinstance(product, Node) and _is_computed_by(product, Opcode.MULTIPLY_ADD):
            x, y, addend = product.operands
            if addend == ZERO:
                return _node(Opcode.MULTIPLY_ADD, x, y, other)
    return _node(Opcode.ADD, a, b, 0)


def _subtract(a: Value, b: Value) -> Node:
    return _node(Opcode.ADD, a, b, SIGN)


def _equal(a: Value, b: Value) -> Node:
    return _node(Opcode.SELECT, _node(Opcode.LESS, a, b, ONE), _node(Opcode.LESS, b, a, ONE), ZERO)


def _multiply(a: Value, b: Value) -> Node:
    return _node(Opcode.MULTIPLY_ADD, a, b, ZERO)


def _reciprocal(x: Value) -> Value:
    if not isinstance(x, Node):
        return derive(_inverse_bits, x)
    if _is_computed_by(x, Opcode.RECIPROCAL) and _is_computed_by(x.operands[0], Opcode.RSQRT):
        return x.operands[0]
    if _is_computed_by(x, Opcode.SPREAD):  # A row is divided by one value, which need be inverted only once.
        return Node(Opcode.SPREAD, x.size, (_reciprocal(x.operands[0]),), x.detail)
    return _node(Opcode.RECIPROCAL, x)


def _inverse_bits(bits: int) -> int:
    with np.errstate(all="ignore"):
        return _bits(1 / np.int32(bits).view(F32))


def _divide(a: Value, b: Value) -> Value:
    return _reciprocal(b) if a == ONE else _multiply(a, _reciprocal(b))


def _sqrt(x: Value) -> Node:
    return _node(Opcode.RECIPROCAL, _node(Opcode.RSQRT, x))


def _not(x: Value) -> Node:
    return _subtract(ONE, x)


def _maximum(a: Value, b: Value) -> Node:
    return _node(Opcode.EXTREME, a, b, 0)


def _minimum(a: Value, b: Value) -> Node:
    return _node(Opcode.EXTREME, a, b, SIGN)


def power(x: Node, exponent: float) -> Value:
    if exponent < 0:
        return _reciprocal(power(x, -exponent))
    if exponent == 0.5:
        return _sqrt(x)
    if not exponent.is_integer():
        return _node(Opcode.EXP2, _multiply(_node(Opcode.LOG2, x), number(exponent)))
    if exponent <= 1:
        return x if exponent else filled(x.size, ONE)
    half = power(x, float(exponent // 2))
    square = _multiply(half, half)
    return _multiply(square, x) if exponent % 2 else square


def exponential(base: float, x: Node) -> Node:
    return _node(Opcode.EXP2, _multiply(x, number(math.log2(base))))


def reduced(name: str, x: Node, length: int) -> Node:
    rows = x.size // length
    if length == 1:
        return x
    if name in ("max", "min"):
        return Node(Opcode.PEAK, rows, (x, SIGN if name == "min" else 0), length)
    total = Node(Opcode.SUM, rows, (x,), length)
    return total if name == "sum" else _multiply(total, number(1 / length))


# These have the names of NumPy's functions. A truth is the number 1 or 0.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": _add,
    "subtract": _subtract,
    "multiply": _multiply,
    "divide": _divide,
    "negative": lambda x: _node(Opcode.SIGN_BITS, x, -1, SIGN),
    "positive": lambda x: x,
    "absolute": lambda x: _node(Opcode.SIGN_BITS, x, ~SIGN, 0),
    "square": lambda x: _multiply(x, x),
    "reciprocal": _reciprocal,
    "sqrt": _sqrt,
    "exp": lambda x: exponential(math.e, x),
    "exp2": lambda x: _node(Opcode.EXP2, x),
    "log": lambda x: _multiply(_node(Opcode.LOG2, x), number(math.log(2))),
    "log2": lambda x: _node(Opcode.LOG2, x),
    "tanh": lambda x: _node(Opcode.TANH, x, _node(Opcode.DECAY, x)),
    "maximum": _maximum,
    "minimum": _minimum,
    "less": lambda a, b: _node(Opcode.LESS, a, b, ZERO),
    "less_equal": lambda a, b: _node(Opcode.LESS, a, b, ONE),
    "greater": lambda a, b: _node(Opcode.LESS, b, a, ZERO),
    "greater_equal": lambda a, b: _node(Opcode.LESS, b, a, ONE),
    "equal": _equal,
    "not_equal": lambda a, b: _not(_equal(a, b)),
    "logical_and": _minimum,
    "logical_or": _maximum,
    "logical_not": _not,
    "where": lambda truth, a, b: _node(Opcode.SELECT, truth, a, b),
}
