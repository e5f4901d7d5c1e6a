"""Packed weights with the operator that runs them, and the sharing of one dispatch among several layers."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from iron.dataflow import Design
from iron.errors import IronValueError
from iron.formats import QuantizedWeight
from iron.formats.migrations import stack_state
from iron.nn.scaling import Scaling
from iron.operators import DynamicInt8Matmul, PackedWeight, WeightOnlyMatmul

_EitherMatmul = WeightOnlyMatmul | DynamicInt8Matmul


class Matmuls:
    """The operators that one model's layers share, and the choice between them."""

    def __init__(self, activations: str | None, backend: str | None, target: str | None) -> None:
        if activations not in (None, "int8"):
            raise IronValueError(f"activations must be None or 'int8', but got {activations!r}")
        self._weight_only = WeightOnlyMatmul(backend=backend, target=target)
        self._int8 = DynamicInt8Matmul(backend=backend, target=target) if activations else None

    def preferred(self) -> _EitherMatmul:
        return self._int8 or self._weight_only

    def choose(self, weight: QuantizedWeight) -> _EitherMatmul:
        return self._int8 if self._int8 and self._int8.accepts(weight) else self._weight_only


class StackMember(NamedTuple):
    """One layer, packed but not yet stacked."""

    op: _EitherMatmul
    packed: PackedWeight
    bias: np.ndarray | None
    group_size: int
    scaling: Scaling | None = None

    @classmethod
    def pack(cls, op: _EitherMatmul, weight: QuantizedWeight, bias: np.ndarray | None) -> "StackMember":
        packed = op.repack(weight, bias)
        bias = None if bias is None else bias.astype(np.float32)
        return cls(op, packed, bias, weight.group_size, Scaling.of(weight))


class _Pending(threading.local):
    """One thread's latest dispatch: a copy of its input, and the outputs that nobody has collected yet."""

    def __init__(self) -> None:
        self.input: tuple[Any, ...] = ()
        self.outputs: dict[int, np.ndarray] = {}


class Stack:
    """One or more weights of equal K, packed one below the other so that one dispatch computes them all."""

    def __init__(self, parts: Sequence[StackMember]) -> None:
        self.op = parts[0].op
        self.packed = self.op.stack([part.packed for part in parts])
        ends = itertools.accumulate((part.packed.shape[0] for part in parts), initial=0)
        self.rows = [slice(*pair) for pair in itertools.pairwise(ends)]
        self.biases = [part.bias for part in parts]
        self.group_sizes = [part.group_size for part in parts]
        self.scalings = [part.scaling for part in parts]
        self._pending = _Pending()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_pending"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(stack_state(state), _pending=_Pending())

    def run(self, x: np.ndarray, index: int) -> np.ndarray:
        """Return the product of `x` with weight `index`, as a fresh array.

        The other weights' products wait for a call with the same input. Inputs are compared by value:
        neither a tensor's address nor its version counter shows every write to it.
        """
        if len(self.rows) == 1:
            return self.op(x, self.packed)
        pending, given = self._pending, (x.shape, x.dtype, x.tobytes())
        if index not in pending.outputs or pending.input != given:
            stacked = self.op(x, self.packed)
            pending.outputs = {i: stacked[..., rows].copy() for i, rows in enumerate(self.rows)}
        output = pending.outputs.pop(index)
        pending.input = given if pending.outputs else ()
        return output

    def designs(self, dtype: np.dtype) -> list[Design]:
        """List every design that activations of `dtype` can need, whatever their row count."""
        return self.op.all_designs(np.zeros((1, self.packed.shape[1]), dtype), self.packed)


class Projection(NamedTuple):
    """One layer's part of a stack."""

    stack: Stack
    member: int

    @property
    def shape(self) -> tuple[int, int]:
        rows = self.stack.rows[self.member]
        return rows.stop - rows.start, self.stack.packed.shape[1]
