"""Launching a matmul, and the base class of those that take a packed weight."""

import warnings
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from iron.dataflow.checks import check_image
from iron.dataflow.patterns.matmul import Matmul, matmul_design, matmul_image
from iron.errors import DesignError, IronTypeError, IronValueError, IronWarning
from iron.formats import QuantizedWeight
from iron.formats.checks import check_shape
from iron.formats.dtypes import DTYPES, F32, NAMES, WIDE
from iron.formats.minifloat import round_to, to_float64
from iron.formats.packing import ceil_div, round_up
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import empty, operand, padded, sample
from iron.operators.common.base import Operator
from iron.operators.common.run import Run
from iron.operators.common.trials import Trial
from iron.operators.common.weights import expect_weight, sample_weight
from iron.operators.matmul import packed as packing
from iron.operators.matmul.accuracy import check_product
from iron.operators.matmul.layout import CHANNELS, GEMM_ROWS, Layout, gemm_activations, gemm_results
from iron.operators.matmul.packed import PackedWeight
from iron.operators.matmul.trials import matmul_trials

# Beyond this, reading the weights again for each row costs more than expanding them once.
GEMV_ROWS = 2


class MatmulOperator(Operator):
    """`tile_size` counts weights: 32 channels times a multiple of 128 values of K."""

    default_channels = 4
    max_channels = 4
    trial_shape = (512, 256)

    @property
    def _depth(self) -> int:
        return round_up(ceil_div(self.tile_size or 1, CHANNELS), 128)

    @property
    def _covering_shape(self) -> tuple[int, int]:
        """Every core gets channels, and two chunks of K at least."""
        n, k = self.trial_shape
        return max(n, self.grid.cores * CHANNELS), max(k, 2 * self._depth)

    def trial_inputs(self, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
        return self.trials(*inputs, **keywords)[0].inputs

    def _gemv(
        self, run: Run, spec: Matmul, stream: np.ndarray, packed: PackedWeight, out: np.ndarray
    ) -> None:
        first, grid = 0, self.grid
        for slab in packed.slabs:
            rounds = len(slab.data)
            last = first + rounds * packed.cores * CHANNELS
            design = matmul_design(
                spec, grid, ceil_div(rounds, grid.columns) or 1, packed.chunks, packed.has_trailer
            )
            run.launch(design, (stream, slab, out[first:last]))
            first = last

    def _gemm(
        self,
        run: Run,
        spec: Matmul,
        x: np.ndarray,
        row_scales: np.ndarray | None,
        packed: PackedWeight,
        out: np.ndarray,
    ) -> None:
        """Rows go in fixed blocks, and their count travels as data, so no row count needs a new design."""
        x, grid = padded(x, packed.chunks * packed.layout.depth), self.grid
        for top in range(0, max(len(x), 1), GEMM_ROWS):
            rows, first = slice(top, top + GEMM_ROWS), 0
            stream = gemm_activations(
                x[rows], None if row_scales is None else row_scales[rows], packed.layout.depth
            )
            for slab in packed.slabs:
                rounds = len(slab.data)
                channels = rounds * packed.cores * CHANNELS
                results = empty((channels * GEMM_ROWS,), out.dtype)
                design = matmul_design(
                    spec, grid, ceil_div(rounds, grid.columns) or 1, packed.chunks, packed.has_trailer
                )
                run.launch(design, (stream, slab, results))
                if out.size:
                    gemm_results(results, packed.cores, out[rows, first : first + channels])
                first += channels


class PackedMatmul(MatmulOperator):
    """`packed = op.repack(weight, bias)` once, and then `op(x, packed)` gives `x @ weight.T + bias`."""

    @abstractmethod
    def _layout(self, weight: QuantizedWeight) -> Layout: ...

    @staticmethod
    @abstractmethod
    def _design(layout: Layout, output: str, gemm: bool) -> Matmul: ...

    @abstractmethod
    def _multiply(self, run: Run, x: np.ndarray, packed: PackedWeight, out: np.ndarray, gemm: bool) -> None:
        """For x [M, columns of the kernel], perhaps without their padding, and out [M, N]."""

    @abstractmethod
    def _bound(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """The promised error of each element, from float64 operands."""

    @abstractmethod
    def _moved(self, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """How far the operator's rounding of these float64 operands moves each element."""

    @abstractmethod
    def _linear(self, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        """The reference, for a float64 weight."""

    def repack(self, weight: QuantizedWeight | Sequence[QuantizedWeight], bias: Any = None) -> PackedWeight:
        """Lay a weight out for the cores. A list of weights, with a list of biases, is stacked along N."""
        if isinstance(weight, list | tuple):
            biases = [None] * len(weight) if bias is None else bias
            if not isinstance(biases, list | tuple) or len(biases) != len(weight):
                raise IronValueError(
                    f"bias must be a list with an entry for each of the {len(weight)} weights"
                )
            return self.stack([self.repack(w, b) for w, b in zip(weight, biases, strict=True)])
        weight = expect_weight(weight)
        if bias is not None:
            bias = operand(bias, "bias", (*DTYPES.values(), np.dtype(np.float64)))
            check_shape("bias", bias.shape, weight.shape[:1], f"a weight of shape {list(weight.shape)}")
            bias = round_to(to_float64(bias), F32)
        layout = self._layout(weight)
        if self.tile_size is not None:
            self._check_fit(layout)
        return packing.pack(type(self).__name__, self.target, weight, bias, layout, self.grid.channels)

    def can_stack(self, parts: Sequence[PackedWeight | QuantizedWeight]) -> bool:
        """Whether they agree in format, K and column order, and only the last has N % 32 != 0."""
        return packing.can_stack(
            [p if isinstance(p, PackedWeight) else self.repack(p) for p in _listed(parts)]
        )

    def stack(self, parts: Sequence[PackedWeight]) -> PackedWeight:
        """One packed weight with the rows of all, so that one dispatch computes them."""
        if not packing.can_stack([self._own(part) for part in _listed(parts)]):
            raise IronValueError(
                "stacked weights must agree in format, K and column order, and all but the last must have "
                f"a multiple of {CHANNELS} rows, but got {list(parts)}"
            )
        return parts[0] if len(parts) == 1 else packing.stack(parts)

    def unpack(self, packed: PackedWeight) -> tuple[np.ndarray, np.ndarray | None]:
        """The float64 weight and bias that `packed` holds."""
        return packing.unpack(self._own(packed))

    def _check_fit(self, layout: Layout) -> None:
        """Before any weight is packed. A GEMM needs more memory, so a deep tile may serve only to decode."""
        check_image(matmul_image(self._design(layout, "bf16", False), self.grid))
        try:
            check_image(matmul_image(self._design(layout, "f32", True), self.grid))
        except DesignError as error:
            warnings.warn(
                f"tile_size={self.tile_size} fits the GEMV, but a call with more than {GEMV_ROWS} rows may "
                f"be refused. With f32 activations, the GEMM's {error}",
                IronWarning,
                stacklevel=3,
            )

    def _own(self, packed: Any) -> PackedWeight:
        if not isinstance(packed, PackedWeight):
            raise IronTypeError(f"packed must come from op.repack(weight), but got {type(packed).__name__}")
        given = packed.operator, packed.target, packed.cores, packed.layout.depth * CHANNELS
        own = type(self).__name__, self.target, self.grid.channels, self._depth * CHANNELS
        if given != own:
            describe = "{} on {} with num_channels={} and tile_size={}".format
            raise IronValueError(
                f"packed must be for {describe(*own)}, but is for {describe(*given)}; repack the weight"
            )
        return packed

    def _run(self, run: Run, x: Any, packed: Any) -> np.ndarray:
        x, (n, k) = operand(x, "x", WIDE), self._own(packed).shape
        if x.shape[-1] != k:
            raise IronValueError(
                f"x must have shape [..., {k}] for a weight of shape {(n, k)}, but has shape {x.shape}"
            )
        rows = x.size // k if k else int(np.prod(x.shape[:-1]))
        out = run.output((*x.shape[:-1], n), x.dtype)
        x = x.reshape(rows, k)
        if packed.order is not None:
            x = x.take(packed.order, axis=1)
            x[:, packed.order < 0] = 0
        if run.every_design:
            for gemm in (False, True):
                self._multiply(
                    run, np.zeros((1, x.shape[1]), x.dtype), packed, np.empty((1, n), x.dtype), gemm
                )
        else:
            self._multiply(run, x, packed, out.reshape(rows, n), gemm=not 0 < rows <= GEMV_ROWS)
        return out

    def _check(self, results: tuple[np.ndarray, ...], x: np.ndarray, packed: PackedWeight) -> Verdict:
        (y,), (weight, bias) = results, self.unpack(packed)
        wide, bias = to_float64(x), np.zeros(len(weight)) if bias is None else bias
        with np.errstate(invalid="ignore", over="ignore"):
            promised, moved = self._bound(wide, weight, bias), self._moved(wide, weight)
            return check_product(y, wide, weight, bias, promised, moved)

    def _reference(self, x: np.ndarray, packed: PackedWeight) -> np.ndarray:
        return self._linear(x, *self.unpack(packed))

    def trials(self, x: Any, packed: PackedWeight) -> list[Trial]:
        variant = self.variant(operand(x, "x", WIDE), self._own(packed))
        return matmul_trials(self, self._covering_shape, variant, self._linear)

    def _shape(self, x: np.ndarray, packed: PackedWeight) -> tuple[int, int]:
        return max(packed.shape[0], 1), max(packed.chunks * packed.layout.depth, 1)

    def elements(self, x: Any, packed: PackedWeight) -> int:
        return operand(x, "x", WIDE).size * packed.shape[0]

    def variant(self, x: np.ndarray, packed: PackedWeight) -> dict[str, Any]:
        layout, is_gemv = packed.layout, 0 < np.prod(x.shape[:-1]) <= GEMV_ROWS
        weights = {"scheme": layout.scheme, "group_size": layout.group, "zeros": layout.zeros}
        return weights | {"bias": packed.has_bias, "dtype": NAMES[x.dtype], "rows": 1 if is_gemv else 40}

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
    ) -> tuple[np.ndarray, PackedWeight]:
        weight = sample_weight(shape, seed, scheme, group_size, zeros=zeros)
        packed = self.repack(weight, sample(shape[:1], "f32", seed + 1) if bias else None)
        return sample((rows, shape[1]), dtype, seed + 2), packed


def _listed(parts: Any) -> Sequence[Any]:
    if not isinstance(parts, list | tuple):
        raise IronTypeError(f"expected a list of weights, but got {type(parts).__name__}")
    return parts
