"""A model's matrices, quantized if they are dense, and packed for the matmuls."""

from collections.abc import Sequence
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from iron.checkpoints import Checkpoint
from iron.checkpoints.files import blaming
from iron.errors import IronValueError
from iron.formats import SCHEME_TABLE, QuantizedWeight
from iron.formats.quantize import quantize_int8_groups
from iron.operators import DynamicInt8Matmul, PackedWeight, WeightOnlyMatmul
from iron.program import Array

GROUP = 32  # of the activations, and of a dense matrix that is held as int8

Matrix = QuantizedWeight | np.ndarray  # [out, in]; a dense one keeps its stored dtype


class LinearWeights(NamedTuple):
    weight: Matrix
    bias: np.ndarray | None  # f32
    source: str = "a weight"  # its file and layer, for errors


class _PackedProduct(NamedTuple):
    op: DynamicInt8Matmul | WeightOnlyMatmul
    packed: PackedWeight
    widths: list[int]


class PackedLinear:
    """This multiplies one input by several matrices. Neighbours of one format make one product."""

    def __init__(self, products: Sequence[_PackedProduct]) -> None:
        self._products = products

    def __call__(self, x: Array, out: Array | None = None) -> list[Array]:
        results = []
        for op, packed, widths in self._products:
            y = op(x, packed, out=out)
            results += [y[:, start:stop] for start, stop in pairwise(accumulate(widths, initial=0))]
        return results

    def blank(self, rows: Sequence[int]) -> "PackedLinear":
        """Make one in the same formats, of zeros, whose matrices have so many rows."""
        products, remaining = [], iter(rows)
        for op, packed, widths in self._products:
            own = list(islice(remaining, len(widths)))
            products.append(_PackedProduct(op, packed.blank(sum(own)), own))
        return PackedLinear(products)

    @property
    def nbytes(self) -> int:
        return sum(product.packed.nbytes for product in self._products)


class Packer:
    """A dense matrix becomes `scheme`, or else int8 in groups. With `floats`, activations stay bf16."""

    def __init__(self, scheme: str | None, group_size: int, floats: bool, **place: Any) -> None:
        self.scheme, self._group_size, self._floats = scheme, group_size, floats
        self._place = place

    @classmethod
    def for_checkpoint(
        cls, checkpoint: Checkpoint, quantize: str | None, group_size: int = GROUP, **place: Any
    ) -> Self:
        if quantize and checkpoint:
            raise IronValueError(f"{checkpoint.path} is quantized already, so leave out `quantize`")
        # Weights that are floats multiply bf16. The others then do too, so that one unit serves them all.
        schemes = [quantize] if quantize else [checkpoint.describe(name).scheme for name in checkpoint]
        floats = [scheme for scheme in schemes if SCHEME_TABLE[scheme].kind == "float"]
        return cls(quantize, group_size, len(floats) > len(schemes) / 2, **place)

    def linear(self, parts: Sequence[LinearWeights], out_dtype: str | None = None) -> PackedLinear:
        """Pack some matrices that share an input."""
        return self._linear(parts, self.scheme, out_dtype)

    def head(self, head: LinearWeights, scheme: str | None) -> PackedLinear:
        """Pack the output head. With `scheme`, even a matrix that is quantized is quantized anew."""
        matrix = head.weight
        if scheme and isinstance(matrix, QuantizedWeight):
            rows, step = matrix.shape[0], 4096  # so that it is never all dense
            parts = (matrix.take_rows(slice(at, at + step)).dequantize("f32") for at in range(0, rows, step))
            with blaming(head.source):
                matrix = QuantizedWeight.concatenate([self._quantized(part, scheme) for part in parts])
        # In bf16 the two best logits would tie at one position in fifty.
        return self._linear([head._replace(weight=matrix)], scheme, "f32")

    def _quantized(self, matrix: Matrix, scheme: str | None) -> QuantizedWeight:
        if isinstance(matrix, QuantizedWeight):
            return matrix
        if scheme:
            return QuantizedWeight.quantize(matrix, scheme, self._group_size)
        return QuantizedWeight.from_int8(*quantize_int8_groups(matrix, GROUP), group_size=GROUP)

    def _linear(
        self, parts: Sequence[LinearWeights], scheme: str | None, out_dtype: str | None
    ) -> PackedLinear:
        runs: list[list[tuple[QuantizedWeight, np.ndarray | None]]] = []
        for matrix, bias, source in parts:
            with blaming(source):
                weight = self._quantized(matrix, scheme)
            if not runs or not runs[-1][0][0].can_concatenate(weight):
                runs.append([])
            runs[-1].append((weight, bias))
        with blaming(parts[0].source):
            return PackedLinear([self._product(run, out_dtype) for run in runs])

    def _matmul(self, weight: QuantizedWeight, out_dtype: str | None) -> DynamicInt8Matmul | WeightOnlyMatmul:
        if self._floats or not DynamicInt8Matmul.accepts(weight):
            return WeightOnlyMatmul(out_dtype, **self._place)
        return DynamicInt8Matmul(GROUP, out_dtype, **self._place)

    def _product(
        self, run: list[tuple[QuantizedWeight, np.ndarray | None]], out_dtype: str | None
    ) -> _PackedProduct:
        matrices, biases = [each for each, _ in run], [bias for _, bias in run]
        widths = [each.shape[0] for each in matrices]
        op = self._matmul(matrices[0], out_dtype)
        if all(width % 64 == 0 for width in widths):  # `repack` stacks these with no copy
            return _PackedProduct(op, op.repack(matrices, biases), widths)
        bias = np.concatenate([np.zeros(w.shape[0], np.float32) if b is None else b for w, b in run])
        has_bias = any(own is not None for own in biases)
        return _PackedProduct(
            op, op.repack(QuantizedWeight.concatenate(matrices), bias if has_bias else None), widths
        )
