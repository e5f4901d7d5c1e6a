from collections.abc import Iterable, Sized
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from iron.dataflow import Design
from iron.dataflow.expression import Expression, Int
from iron.errors import IronTypeError, IronValueError
from iron.formats.checks import integer, one_of
from iron.formats.dtypes import WIDE
from iron.limits import check_limit
from iron.operators.common.accuracy import Deviation, Verdict
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case
from iron.operators.common.trials import Trial
from iron.operators.dynamic_int8_matmul.op import DynamicInt8Matmul
from iron.operators.experts.design import declare
from iron.operators.experts.packed import PackedExperts
from iron.operators.experts.reference import each_input, experts
from iron.operators.forms.records import MOST_ROWS
from iron.operators.matmul.base import MatmulOperator, PackedMatmul
from iron.operators.matmul.design import output, padded_columns
from iron.operators.matmul.layout import SLICE, WeightInfo
from iron.operators.weight_only_matmul.op import WeightOnlyMatmul
from iron.program import Array, Plan

MAX_CHOSEN = 64


class Experts(MatmulOperator):
    """`op(x, op.repack(weights, biases), chosen)`: x times each of n chosen weights [N, K], as [n, T, N].

    x is [T, K] for all of them, or [n, T, K]. `chosen` lists their numbers, which in a program may be int
    arguments. Each product is WeightOnlyMatmul's, or with `activations="int8"` that of DynamicInt8Matmul in
    groups of 32, and has its bound.
    """

    name = "experts"
    cases = (
        Case("int4 GEMV"),
        Case("int4 GEMM, rows of their own", variant={"rows": 40, "shared": False, "bias": True}),
        Case(
            "q4_0 GEMV, int8 rows of their own", {"activations": "int8"}, {"scheme": "q4_0", "shared": False}
        ),
    )

    def __init__(self, activations: str = "bf16", **placement: Any) -> None:
        super().__init__(**placement)
        self.activations = one_of(activations, "activations", ("bf16", "int8"))

    @property
    def matmul(self) -> PackedMatmul:
        """Make the matmul that each expert is. It takes `packed[e]`."""
        place = {name: value for name, value in self._options().items() if name != "activations"}
        place |= {"backend": self._backend_name, "target": self.target}
        return DynamicInt8Matmul(SLICE, **place) if self.activations == "int8" else WeightOnlyMatmul(**place)

    def repack(self, weights: Iterable[Any], biases: Iterable[Any] | None = None) -> PackedExperts:
        """Pack a weight, and perhaps a bias, for each expert. Each is what the matmul's `repack` takes."""
        if not isinstance(weights, Sized) or not len(weights):
            raise IronTypeError("weights must be a list with a weight for each expert, and at least one")
        biases = [None] * len(weights) if biases is None else biases
        if not isinstance(biases, Sized) or len(biases) != len(weights):
            raise IronValueError(
                f"biases must be a list with an entry for each of the {len(weights)} experts"
            )
        return PackedExperts.of(map(self.matmul.repack, weights, biases), len(weights))

    def _prepare(self, x: Any, packed: Any, chosen: Any) -> tuple[Any, ...]:
        if not isinstance(packed, PackedExperts):
            raise IronTypeError(f"packed must come from op.repack(weights), but got {type(packed).__name__}")
        kind = self.matmul._own(packed.kind)
        return x, kind.info, kind.order, packed.stack, _numbers(chosen)

    def _plan(
        self,
        plan: Plan,
        x: Array,
        weights: WeightInfo,
        order: Array | None,
        stack: Array,
        chosen: tuple[Int, ...],
    ) -> Array:
        x, (n, k), matmul = operand(x, "x", WIDE), weights.shape, self.matmul
        if x.ndim < 2 or x.shape[-1] != k or x.shape[:-2] not in ((), (len(chosen),)):
            raise IronValueError(f"x must have shape [T, {k}] or [{len(chosen)}, T, {k}], but has {x.shape}")
        check_limit("the number of rows of x", prod(x.shape[:-1]), MOST_ROWS)
        for expert in chosen:
            plan.require(0, expert, "an expert's number must not be negative, but is {high}")
            plan.require(expert, len(stack) - 1, "there is no expert {low}: the last is {high}")
        y, written = output(plan, (len(chosen), x.shape[-2], n), x.dtype)
        if y.size:
            rows = x.reshape(prod(x.shape[:-1]), k)
            rows = rows if order is None else plan.take(rows, order)
            rows = matmul._convert(plan, weights, padded_columns(plan, rows, matmul._activations, weights))
            declare(
                plan, self._grids, rows, matmul._activations, x.ndim == 2, weights, stack, chosen, written
            )
        return y

    def _reference(self, x: np.ndarray, packed: PackedExperts, chosen: Any) -> np.ndarray:
        return experts(x, packed, _numbers(chosen), self.matmul.reference)

    def _check(
        self, results: tuple[np.ndarray, ...], x: np.ndarray, packed: PackedExperts, chosen: Any
    ) -> Verdict:
        each = zip(results[0], each_input(x, len(results[0])), _numbers(chosen), strict=True)
        verdicts = [self.matmul.check(y, rows, packed[expert]) for y, rows, expert in each]
        at = max(range(len(verdicts)), key=lambda at: (not verdicts[at].ok, verdicts[at].worst))
        if isinstance(worst := verdicts[at].worst, Deviation):
            worst.index = (at, *worst.index)
        return verdicts[at]

    def all_designs(self, x: Any, packed: PackedExperts, chosen: Any) -> list[Design]:
        return self._designs_for_any_rows(x, packed, chosen)

    def trials(self, x: Any, packed: PackedExperts, chosen: Any) -> list[Trial]:
        """These are the matmul's own, as the second of two experts, and then once more straight after."""
        trials = []
        for trial in self.matmul.trials(_one_input(x), packed[0]):
            rows, weight = trial.inputs
            stack = PackedExperts.of([weight.blank(weight.shape[0]), weight], 2)
            expected = trial.expected and partial(_twice, trial.expected)
            trials.append(replace(trial, inputs=(rows, stack, (1, 1)), expected=expected))
        return trials

    def variant(self, x: Any, packed: PackedExperts, chosen: Any) -> dict[str, Any]:
        return self.matmul.variant(_one_input(x), packed[0])

    def _shape(self, x: Any, packed: PackedExperts, chosen: Any) -> tuple[int, int]:
        return self.matmul._shape(_one_input(x), packed[0])

    def elements(self, x: Any, packed: PackedExperts, chosen: Any) -> int:
        return len(_numbers(chosen)) * _one_input(x).size * packed.shape[1]

    def traffic(self, x: Any, packed: PackedExperts, chosen: Any) -> int:
        """Only the chosen experts' weights move."""
        return super().traffic(x, packed, chosen) + len(_numbers(chosen)) * packed[0].nbytes - packed.nbytes

    def example(
        self,
        shape: tuple[int, int],
        seed: int = 0,
        scheme: str = "int4",
        group_size: int = 128,
        zeros: bool = False,
        bias: bool = False,
        dtype: str = "bf16",
        rows: int = 1,
        scales: str = "f16",
        symmetric: bool = False,
        shared: bool = True,
    ) -> tuple[np.ndarray, PackedExperts, tuple[int, ...]]:
        """There are two experts of `shape`, and both are chosen. The other keywords are the matmuls'."""
        keywords = scheme, group_size, zeros, bias, dtype, rows, scales, symmetric
        pairs = [self.matmul.example(shape, seed + 3 * expert, *keywords) for expert in range(2)]
        x = pairs[0][0] if shared else sample((2, *pairs[0][0].shape), dtype, seed)
        return x, PackedExperts.of([packed for _, packed in pairs], 2), (1, 0)


def _numbers(chosen: Any) -> tuple[Any, ...]:
    if not isinstance(chosen, list | tuple | range | np.ndarray) or getattr(chosen, "ndim", 1) != 1:
        raise IronTypeError(
            f"chosen must be a list of ints, or in a program of int arguments, but is {type(chosen).__name__}"
        )
    if not 1 <= len(chosen) <= MAX_CHOSEN:
        raise IronValueError(f"chosen must list 1 to {MAX_CHOSEN} experts, but lists {len(chosen)}")
    return tuple(each if isinstance(each, Expression) else integer(each, "each of chosen") for each in chosen)


def _one_input(x: Any) -> np.ndarray:
    """Make rows like those that one expert gets."""
    x = operand(x, "x", WIDE)
    return np.zeros(x.shape[-2:], x.dtype)


def _twice(expected: Any) -> np.ndarray:
    return np.stack([expected()] * 2)
