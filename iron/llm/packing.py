"""A model's matrices, quantized if they are dense, and packed for the matmuls."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from iron.checkpoints import Checkpoint
from iron.checkpoints.files import blaming
from iron.errors import IronValueError
from iron.formats import SCHEME_TABLE, SCHEMES, BlockWeight, QuantizedWeight
from iron.formats.dtypes import BF16
from iron.formats.minifloat import pack_nibbles
from iron.formats.mx import BLOCK
from iron.formats.packing import row_chunks
from iron.formats.quantize import quantize_int8_groups
from iron.operators import (
    BlockFloatMatmul,
    DynamicInt8Matmul,
    Experts,
    PackedExperts,
    PackedWeight,
    WeightOnlyMatmul,
)
from iron.program import Array

GROUP = 32  # of the activations, and of a dense matrix that is held as int8
DENSE = "bf16"  # In place of a scheme, this keeps dense weights dense.
HOLDINGS = (*SCHEMES, DENSE)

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
        return [
            part for op, packed, widths in self._products for part in _split(op(x, packed, out=out), widths)
        ]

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


class _ExpertsProduct(NamedTuple):
    op: Experts
    packed: PackedExperts
    widths: list[int]


class PackedExpertLinear:
    """This is a PackedLinear for each expert. A call runs the `chosen` ones, to results [chosen, T, N]."""

    def __init__(self, products: Sequence[_ExpertsProduct]) -> None:
        self._products = products

    def __call__(self, x: Array, chosen: Sequence[int]) -> list[Array]:
        return [
            part for op, packed, widths in self._products for part in _split(op(x, packed, chosen), widths)
        ]

    @property
    def takes_bf16(self) -> bool:
        """Tell whether x is left in bf16. The NPU's GEMV and GEMM then round differently."""
        return any(product.op.activations == "bf16" for product in self._products)

    def blank(self, rows: Sequence[int], count: int) -> "PackedExpertLinear":
        products, remaining = [], iter(rows)
        for op, packed, widths in self._products:
            own = list(islice(remaining, len(widths)))
            products.append(_ExpertsProduct(op, packed.blank(sum(own), count), own))
        return PackedExpertLinear(products)

    @property
    def nbytes(self) -> int:
        return sum(product.packed.nbytes for product in self._products)


def _split(y: Array, widths: Sequence[int]) -> list[Array]:
    return [y[..., start:stop] for start, stop in pairwise(accumulate(widths, initial=0))]


class Packer:
    """A dense matrix becomes `scheme`, or else int8 in groups. With `floats`, activations stay bf16.

    With `block_floats`, npu2 reads a prompt in those rather than in int8.
    """

    def __init__(
        self, scheme: str | None, group_size: int, floats: bool, block_floats: bool = False, **place: Any
    ) -> None:
        self.scheme, self._group_size, self._floats = scheme, group_size, floats
        self._block_floats, self._place = block_floats, place

    @classmethod
    def for_checkpoint(
        cls, checkpoint: Checkpoint, quantize: str | None, group_size: int = GROUP, **place: Any
    ) -> Self:
        if quantize and checkpoint:
            raise IronValueError(f"{checkpoint.path} is quantized already, so leave out `quantize`")
        # Weights that are floats multiply bf16. The others then do too, so that one unit serves them all.
        schemes = [quantize] if quantize else [checkpoint.describe(name).scheme for name in checkpoint]
        floats = [scheme for scheme in schemes if scheme == DENSE or SCHEME_TABLE[scheme].kind == "float"]
        # A few stacks of MXFP4 experts hold most of a model's weights.
        has_mx_experts = any(name.endswith("_proj_blocks") for name in checkpoint.dense_names) or any(
            name.endswith("_exps") and checkpoint.describe(name).scheme == "mxfp4_gguf" for name in checkpoint
        )
        mostly_floats = has_mx_experts or len(floats) > len(schemes) / 2
        return cls(quantize, group_size, mostly_floats, block_floats=True, **place)

    @property
    def has_block_floats(self) -> bool:
        """Tell whether the layers read a prompt in block floats."""
        return self._block_floats and not self._floats and self._place["target"] == "npu2"

    @property
    def options(self) -> dict[str, Any]:
        return {"quantize": self.scheme, "group_size": self.scheme and self._group_size}

    def linear(self, parts: Sequence[LinearWeights]) -> PackedLinear:
        """Pack some matrices that share an input."""
        return self._linear(parts, self.scheme, None)

    def wide(self, parts: Sequence[LinearWeights]) -> PackedLinear:
        """Keep them dense, and their results in f32."""
        return self._linear(parts, DENSE, "f32")

    def experts(self, experts: Iterable[Sequence[LinearWeights]]) -> PackedExpertLinear:
        """Pack the matrices of each expert that share an input."""
        by_expert = [self._runs([_in_four_bits(part) for part in parts], self.scheme) for parts in experts]
        products = []
        with blaming(by_expert[0][0][0].source):
            if len({tuple(map(len, runs)) for runs in by_expert}) > 1:
                raise IronValueError("the experts of its layer are not all stored in the same formats")
            for runs in zip(*by_expert, strict=True):
                op = Experts("int8" if self._takes_int8(runs[0][0].weight) else "bf16", **self._place)
                weights, biases = zip(*map(_joined, runs), strict=True)
                products.append(_ExpertsProduct(op, op.repack(weights, biases), _widths(runs[0])))
        return PackedExpertLinear(products)

    def head(self, head: LinearWeights, scheme: str | None) -> PackedLinear:
        """Pack the output head. With `scheme`, even a matrix that is quantized is quantized anew."""
        matrix = head.weight
        if scheme and isinstance(matrix, QuantizedWeight):
            rows, step = matrix.shape[0], 4096  # so that it is never all in f32
            parts = (matrix.take_rows(slice(at, at + step)).dequantize("f32") for at in range(0, rows, step))
            with blaming(head.source):
                matrix = _concatenate([self._held(part, scheme) for part in parts])
        # In bf16 the two best logits would tie at one position in fifty.
        return self._linear([head._replace(weight=matrix)], scheme, "f32")

    def _held(self, matrix: Matrix, scheme: str | None) -> Matrix:
        if isinstance(matrix, QuantizedWeight):
            return matrix
        if scheme == DENSE:
            dense = matrix.astype(BF16, copy=False)
            for rows in row_chunks(*dense.shape):
                if not (is_finite := np.isfinite(dense[rows])).all():
                    row, column = np.argwhere(~is_finite)[0] + (rows.start, 0)
                    raise IronValueError(f"it must be finite, but [{row}, {column}] is {dense[row, column]}")
            return dense
        if scheme:
            return QuantizedWeight.quantize(matrix, scheme, self._group_size)
        return QuantizedWeight.from_int8(*quantize_int8_groups(matrix, GROUP), group_size=GROUP)

    def _linear(
        self, parts: Sequence[LinearWeights], scheme: str | None, out_dtype: str | None
    ) -> PackedLinear:
        products = []
        for run in self._runs(parts, scheme):
            op: DynamicInt8Matmul | WeightOnlyMatmul
            if self._takes_int8(run[0].weight) and self._block_floats and not out_dtype:
                op = BlockFloatMatmul(**self._place)
            elif self._takes_int8(run[0].weight):
                op = DynamicInt8Matmul(GROUP, out_dtype, **self._place)
            else:
                op = WeightOnlyMatmul(out_dtype, **self._place)
            with blaming(run[0].source):
                products.append(_PackedProduct(op, op.repack(*_joined(run)), _widths(run)))
        return PackedLinear(products)

    def _runs(self, parts: Sequence[LinearWeights], scheme: str | None) -> list[list[LinearWeights]]:
        """Quantize what is dense, and group the neighbours that can be one product."""
        runs: list[list[LinearWeights]] = []
        for part in parts:
            with blaming(part.source):
                weight = self._held(part.weight, scheme)
            if not runs or not _are_alike(runs[-1][0].weight, weight):
                runs.append([])
            runs[-1].append(part._replace(weight=weight))
        return runs

    def _takes_int8(self, weight: Matrix) -> bool:
        return not self._floats and isinstance(weight, QuantizedWeight) and DynamicInt8Matmul.accepts(weight)


def _in_four_bits(part: LinearWeights) -> LinearWeights:
    """The matmuls widen GGUF's MXFP4 to 8 bits. The same values in MX's own order of nibbles stay at 4."""
    weight = part.weight
    if not isinstance(weight, BlockWeight) or weight.scheme != "mxfp4_gguf":
        return part
    blocks = weight.blocks.reshape(weight.shape[0], -1, 1 + BLOCK // 2)
    codes = np.concatenate([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], axis=-1).reshape(weight.shape)
    return part._replace(
        weight=QuantizedWeight(weight.shape, "mxfp4", pack_nibbles(codes), blocks[..., 0], None, BLOCK)
    )


def _are_alike(a: Matrix, b: Matrix) -> bool:
    if isinstance(a, QuantizedWeight) and isinstance(b, QuantizedWeight):
        return a.can_concatenate(b)
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray)


def _concatenate(matrices: Sequence[Any]) -> Matrix:
    return (
        np.concatenate(matrices)
        if isinstance(matrices[0], np.ndarray)
        else QuantizedWeight.concatenate(matrices)
    )


def _widths(run: Sequence[LinearWeights]) -> list[int]:
    return [part.weight.shape[0] for part in run]


def _joined(run: Sequence[LinearWeights]) -> tuple[Any, Any]:
    """Give the weight and the bias of one product, as `repack` takes them."""
    matrices, biases = [part.weight for part in run], [part.bias for part in run]
    if len(run) == 1 or all(width % 64 == 0 for width in _widths(run)):  # `repack` stacks these with no copy.
        return matrices, biases
    if all(bias is None for bias in biases):
        return _concatenate(matrices), None
    filled = [np.zeros(w.shape[0], np.float32) if b is None else b for w, b, _ in run]
    return _concatenate(matrices), np.concatenate(filled)
