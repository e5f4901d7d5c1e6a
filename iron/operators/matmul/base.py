"""The base classes of the matmuls, and of those that take a quantized weight."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from iron.dataflow import COLUMNS, Design
from iron.dataflow.patterns.wiring import Grid
from iron.errors import IronTypeError, IronValueError
from iron.formats import QuantizedWeight
from iron.formats.checks import check_shape, one_of
from iron.formats.dtypes import DTYPES, F32, NAMES, WIDE
from iron.formats.minifloat import round_to, to_float64
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import operand, padded, sample
from iron.operators.common.base import Operator
from iron.operators.common.trials import Trial
from iron.operators.common.weights import expect_weight
from iron.operators.matmul import packed as packing
from iron.operators.matmul.accuracy import Terms, check_product
from iron.operators.matmul.design import declare, gemv_rows, output
from iron.operators.matmul.layout import CHANNELS, STRIP, Layout, WeightInfo
from iron.operators.matmul.packed import PackedWeight
from iron.operators.matmul.records import AnyWeight
from iron.operators.matmul.trials import MANY_ROWS, matmul_trials, sample_any_weight
from iron.operators.matmul.unit import Activations
from iron.program import Array, Plan

_SCALE_DTYPES = {"bf16": "bf16", "limbs": "f32"}


class MatmulOperator(Operator):
    """A GEMV uses up to two cores a column, and a GEMM up to four. `tile_size` has no effect."""

    default_channels = 4
    max_channels = 4
    trial_shape = (512, 512)

    @property
    def _grids(self) -> list[Grid]:
        """Unless the user chose, a program may take columns away for its other units."""
        counts = [self.grid.columns] if self.num_aie_columns else range(COLUMNS[self.target], 0, -1)
        return [Grid(self.target, columns, self.grid.channels) for columns in counts]

    @property
    def _kind(self) -> str:
        """Only operators of the same kind may use the weights that this one packs."""
        return type(self).__name__

    def _own(self, packed: Any) -> PackedWeight:
        if not isinstance(packed, PackedWeight):
            raise IronTypeError(f"packed must come from op.repack(weight), but got {type(packed).__name__}")
        if packed.operator != self._kind:
            raise IronValueError(
                f"packed must be for {self._kind}, but is for {packed.operator}; repack the weight"
            )
        return packed

    def trial_inputs(self, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
        return self.trials(*inputs, **keywords)[0].inputs

    def _designs_for_any_rows(self, x: Any, *rest: Any) -> list[Design]:
        """Cover both the GEMV and the GEMM, since the number of rows chooses between them."""
        own, x = super().all_designs(x, *rest), operand(x, "x", WIDE)
        for rows in (1, MANY_ROWS):
            own += super().all_designs(np.zeros((rows, x.shape[-1]), x.dtype), *rest)
        return list(dict.fromkeys(own))


class PackedMatmul(MatmulOperator):
    """`packed = op.repack(weight, bias)` once, and then `op(x, packed)` gives `x @ weight.T + bias`.

    The result has x's dtype, unless `out_dtype` is "bf16", "f16" or "f32".
    """

    out_dtype: str | None = None  # also for operators that earlier releases pickled

    def __init__(self, out_dtype: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.out_dtype = one_of(out_dtype, "out_dtype", (None, "bf16", "f16", "f32"))

    @property
    def _kind(self) -> str:
        return super()._kind + ('(out_dtype="f32")' if self.out_dtype == "f32" else "")

    def _result_dtype(self, x: Any) -> np.dtype:
        return DTYPES[self.out_dtype] if self.out_dtype else x.dtype

    def _weight(self, weight: Any) -> AnyWeight:
        """Validate what `repack` is given."""
        return expect_weight(weight)

    @property
    @abstractmethod
    def _activations(self) -> Activations: ...

    @abstractmethod
    def _layout(self, weight: Any) -> Layout: ...

    @abstractmethod
    def _convert(self, plan: Plan, weights: WeightInfo, x: Array) -> Array:
        """Convert x [M, K] to the form that the kernels take."""

    @abstractmethod
    def _linear(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        """Compute the reference, for a float64 weight."""

    @abstractmethod
    def _bound(self, x: np.ndarray, sizes: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """Give each element's promised error. Here and below, operands are float64 in the kernel's order."""

    @abstractmethod
    def _moved(self, x: np.ndarray, weight: np.ndarray, terms: Terms) -> np.ndarray:
        """Work out how far the operator's own rounding moves each element."""

    @staticmethod
    def accepts(weight: Any) -> bool:
        """Tell whether `repack` takes its scheme."""
        expect_weight(weight)
        return True

    def repack(self, weight: Any, bias: Any = None) -> PackedWeight:
        """Lay a weight [N, K] out for the cores. A list of them, with one of biases, is stacked along N."""
        if not isinstance(weight, list | tuple):
            weight = self._weight(weight)
            return packing.pack(self._kind, weight, _bias(bias, weight), self._own_layout(weight))
        biases = [None] * len(weight) if bias is None else bias
        if not isinstance(biases, list | tuple) or len(biases) != len(weight):
            raise IronValueError(f"bias must be a list with an entry for each of the {len(weight)} weights")
        weight = [self._weight(each) for each in weight]
        pairs = list(zip(weight, biases, strict=True))
        layouts = {self._own_layout(w) for w in weight}
        in_whole_strips = all(a.shape[0] % STRIP == 0 and _are_alike(a, b) for a, b in pairwise(weight))
        if len(layouts) != 1 or not in_whole_strips:
            return self.stack([self.repack(*pair) for pair in pairs])
        # Whole strips are written where they belong, which spares a copy on the way to a model's first token.
        joined = np.concatenate([np.zeros(w.shape[0], F32) if b is None else _bias(b, w) for w, b in pairs])
        has_bias = any(b is not None for b in biases)
        return packing.pack(self._kind, weight[0], joined if has_bias else None, layouts.pop(), *weight[1:])

    def _own_layout(self, weight: AnyWeight) -> Layout:
        return replace(self._layout(weight), in_pieces=self.out_dtype == "f32")

    def can_stack(self, parts: Sequence[PackedWeight | AnyWeight]) -> bool:
        """Tell whether they agree in format, K and column order, and only the last has N % 32 != 0."""
        return packing.can_stack(
            [p if isinstance(p, PackedWeight) else self.repack(p) for p in _listed(parts)]
        )

    def stack(self, parts: Sequence[PackedWeight]) -> PackedWeight:
        """Join the rows of all in one packed weight, so that one step computes them."""
        if not packing.can_stack([self._own(part) for part in _listed(parts)]):
            raise IronValueError(
                "stacked weights must agree in format, K and column order, and all but the last must have "
                f"a multiple of {STRIP if self.out_dtype == 'f32' else CHANNELS} rows, but got {list(parts)}"
            )
        return parts[0] if len(parts) == 1 else packing.stack(parts)

    def unpack(self, packed: PackedWeight) -> tuple[np.ndarray, np.ndarray | None]:
        """Give the float64 weight and bias that `packed` holds."""
        return packing.unpack(self._own(packed))

    def _prepare(self, x: Any, packed: Any) -> tuple[Any, ...]:
        return x, self._own(packed).info, packed.order, *packed.slabs

    def _plan(self, plan: Plan, x: Array, weights: WeightInfo, order: Array | None, *slabs: Array) -> Array:
        x = operand(x, "x", WIDE)
        n, k = weights.shape
        if x.shape[-1] != k:
            raise IronValueError(
                f"x must have shape [..., {k}] for a weight of shape {(n, k)}, but has shape {x.shape}"
            )
        y, written = output(plan, (*x.shape[:-1], n), self._result_dtype(x))
        x = x.reshape(prod(x.shape[:-1]), k)
        x = x if order is None else plan.take(x, order)
        self._declare(plan, x, weights, slabs, written)
        return y

    def _declare(self, plan: Plan, x: Array, weights: WeightInfo, slabs: Sequence[Array], y: Array) -> None:
        convert = partial(self._convert, plan, weights)
        declare(plan, self._grids, x, self._activations, convert, weights, slabs, y)

    def _reference(self, x: np.ndarray, packed: PackedWeight) -> np.ndarray:
        weight = packing.terms(packed).values()[:, : _width(packed)]
        return self._linear(_ordered(x, packed), weight, packing.unpack_bias(packed))

    def _check(self, results: tuple[np.ndarray, ...], x: np.ndarray, packed: PackedWeight) -> Verdict:
        terms, bias, width = packing.terms(packed), packing.unpack_bias(packed), _width(packed)
        weight, sizes = terms.values()[:, :width], terms.sizes()[:, :width]
        wide = to_float64(_ordered(x, packed))
        if bias is None:
            bias = np.zeros(len(weight))
        if packed.order is not None:
            sizes[:, packed.order < 0] = 0
        with np.errstate(all="ignore"):
            promised, moved = self._bound(wide, sizes, bias), self._moved(wide, weight, terms)
            return check_product(results[0], wide, weight, sizes, bias, promised, moved)

    def all_designs(self, x: Any, packed: PackedWeight) -> list[Design]:
        return self._designs_for_any_rows(x, packed)

    def trials(self, x: Any, packed: PackedWeight) -> list[Trial]:
        variant = self.variant(operand(x, "x", WIDE), self._own(packed))
        return matmul_trials(variant, self._activations, self.repack, self._linear)

    def _shape(self, x: np.ndarray, packed: PackedWeight) -> tuple[int, int]:
        return max(packed.shape[0], 1), packed.slices * packed.layout.slice_values

    def elements(self, x: Any, packed: PackedWeight) -> int:
        return operand(x, "x", WIDE).size * packed.shape[0]

    def variant(self, x: np.ndarray, packed: PackedWeight) -> dict[str, Any]:
        layout = packed.layout
        rows = 1 if 0 < prod(x.shape[:-1]) <= gemv_rows(self._activations) else MANY_ROWS
        weights = {
            "scheme": packed.scheme,
            "group_size": -1 if layout.scales == "channel" else layout.group,
            "zeros": layout.zeros,
            "symmetric": not layout.zeros,
            "scales": _SCALE_DTYPES.get(layout.scales, "f16"),
        }
        return weights | {"bias": packed.has_bias, "dtype": NAMES[x.dtype], "rows": rows}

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
    ) -> tuple[np.ndarray, PackedWeight]:
        """`zeros` gives int8 zero points, and `symmetric` takes int4's away. The scheme "bf16" is dense."""
        weight = sample_any_weight(shape, seed, scheme, group_size, scales, zeros, symmetric)
        packed = self.repack(weight, sample(shape[:1], "f32", seed + 1) if bias else None)
        return sample((rows, weight.shape[1]), dtype, seed + 2), packed


def _are_alike(a: AnyWeight, b: AnyWeight) -> bool:
    if isinstance(a, QuantizedWeight) and isinstance(b, QuantizedWeight):
        return a.can_concatenate(b)
    return a.shape[1] == b.shape[1]


def _bias(bias: Any, weight: AnyWeight) -> Any:
    if bias is None:
        return None
    bias = operand(bias, "bias", (*DTYPES.values(), np.dtype(np.float64)))
    check_shape("bias", bias.shape, weight.shape[:1], f"a weight of shape {list(weight.shape)}")
    return round_to(to_float64(bias), F32)


def _width(packed: PackedWeight) -> int:
    return packed.shape[1] if packed.order is None else len(packed.order)


def _ordered(x: np.ndarray, packed: PackedWeight) -> np.ndarray:
    """Put the columns of x in the kernel's order, which decides the ones that share a scale."""
    return x if packed.order is None else padded(x, x.shape[-1] + 1).take(packed.order, axis=-1)


def _listed(parts: Any) -> Sequence[Any]:
    if not isinstance(parts, list | tuple):
        raise IronTypeError(f"expected a list of weights, but got {type(parts).__name__}")
    return parts
