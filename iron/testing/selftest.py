"""The self-test: a sweep of one size, whose points may take their inputs from a checkpoint's layers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from iron.checkpoints import Checkpoint, LayerInfo
from iron.errors import CheckpointError
from iron.formats import QuantizedWeight
from iron.operators import (
    OPERATORS,
    Case,
    ConvertFP8,
    DequantI32,
    DequantMX,
    DequantWeight,
    DynamicInt8Matmul,
    GemmI8,
    Operator,
    QuantizeI8,
    QuantizeMX,
    UnpackInt,
    WeightOnlyMatmul,
)
from iron.operators.common.arrays import sample
from iron.testing.grid import SELFTEST_SHAPE, sweep
from iron.testing.point import Point, Result, shape_text
from iron.testing.runs import build_points

QUICK_CASES = 2
_REPEATS = 4
_MOST_WEIGHTS = 1 << 24  # A layer is cut to this many, since the references work in float64.
_TOKENS = 32


@dataclass(frozen=True, eq=False, repr=False)
class LayerPoint(Point):
    """A point whose inputs are made already, from one layer."""

    op: Operator
    inputs: tuple[Any, ...]
    fault: str | None = None  # It was found while the inputs were made.

    def example(self) -> tuple[Operator, tuple[Any, ...]]:
        return self.op, self.inputs

    def measure(self, repeats: int) -> Result:
        return self.failed(self.fault) if self.fault else super().measure(repeats)


def selftest(
    checkpoint: Checkpoint | None,
    all_cases: bool,
    backend: str,
    target: str,
    progress: Callable[[str, int, int], None],
) -> list[Result]:
    """Check every operator in this process. `progress` is told the stage, and the points done and in all."""
    results = []
    for points in _batches(checkpoint, all_cases, backend, target):
        faults = build_points(points, lambda done, total: progress("Building", done, total))
        for done, point in enumerate(points):
            progress("Checking", done, len(points))
            results.append(point.failed(faults[point]) if point in faults else point.measure(_REPEATS))
    return results


def _batches(
    checkpoint: Checkpoint | None, all_cases: bool, backend: str, target: str
) -> Iterator[list[Point]]:
    """Take one layer at a time, to spare memory, and then the cases of the operators that no layer used."""
    used: set[str] = set()
    if checkpoint is not None:
        for name in _distinct_layers(checkpoint):
            points = list(layer_points(checkpoint, name, backend=backend, target=target))
            used.update(point.operator.name for point in points)
            yield points
    if rest := [operator for name, operator in OPERATORS.items() if all_cases or name not in used]:
        cases = None if all_cases else QUICK_CASES
        yield sweep(rest, [SELFTEST_SHAPE], backend=backend, target=target, cases=cases)


def _distinct_layers(checkpoint: Checkpoint) -> list[str]:
    """Name the first layer of each shape and format, or in a GGUF file of floats, the first of each shape."""
    first: dict[LayerInfo | tuple[int, ...], str] = {}
    for name in checkpoint:
        first.setdefault(checkpoint.describe(name), name)
    if checkpoint.gguf and not first:
        for name in checkpoint.dense_names:
            if len(shape := checkpoint.tensor_shape(name)) == 2:
                first.setdefault(shape, name)
    if not first:
        raise CheckpointError(f"expected quantized layers in {checkpoint.path}, but it has only dense ones")
    return list(first.values())


def layer_points(checkpoint: Checkpoint, name: str, **placement: Any) -> Iterator[Point]:
    """Each step takes the reference result of the one before, so a wrong operator fails only its own row."""
    if name in checkpoint:
        whole = checkpoint[name]
    else:
        matrix = checkpoint.tensor(name)
        whole = QuantizedWeight.quantize(matrix[_first_rows(matrix.shape[1])], "int8")
    weight = whole.take_rows(_first_rows(whole.shape[1]))

    def point(op: Operator, *inputs: Any, shape: Any = weight.shape, fault: str | None = None) -> Point:
        where = shape_text(shape), shape, op.grid.columns, op.grid.channels, op.backend, op.target
        return LayerPoint(type(op), Case(name), *where, op, inputs, fault)

    spec = weight.spec
    has_packed_fields = not spec.block and (spec.kind == "integer" or spec.bits < 8)
    if has_packed_fields:
        words = _packed_words(checkpoint, name, whole)
        rows_kept = len(words) * weight.shape[0] // max(whole.shape[0], 1)
        words = words[: max(1, rows_kept)]
        yield point(UnpackInt(spec.bits, **placement), words, shape=words.shape)
    dense = weight.dequantize("bfloat16")
    yield point(DequantWeight(**placement), weight)
    quantize_mx = QuantizeMX(**placement)
    yield point(quantize_mx, dense)
    yield point(DequantMX(**placement), *quantize_mx.reference(dense))
    yield point(ConvertFP8("e4m3", **placement), dense, 2.0**-8)

    x = sample((_TOKENS, weight.shape[1]), "bf16", 0)
    for op in (WeightOnlyMatmul(**placement), DynamicInt8Matmul(**placement)):
        if not op.accepts(weight):
            continue
        packed = op.repack(weight)
        # A matmul's reference reads the packed weight, so it would repeat a mistake made in packing.
        fault = None if _holds(op.unpack(packed)[0], weight) else "repack changed the weight"
        for rows in (1, _TOKENS):
            yield point(op, x[:rows], packed, shape=(rows, *weight.shape), fault=fault)

    quantize_i8, gemm = QuantizeI8(**placement), GemmI8(**placement)
    yield point(quantize_i8, dense)
    a, row_scales = quantize_i8.reference(x)
    b, channel_scales = quantize_i8.reference(dense)
    yield point(gemm, a, b)
    sums = gemm.reference(a, b)
    yield point(DequantI32(-1, **placement), sums, row_scales, channel_scales[:, 0], shape=sums.shape)


def _holds(unpacked: np.ndarray, weight: QuantizedWeight) -> bool:
    """Packing keeps 17 bits of a scale, less where the lower ones would be subnormal."""
    exact = weight.dequantize("float64")
    finite = np.isfinite(exact)
    return np.allclose(unpacked[finite], exact[finite], rtol=2.0**-16, atol=2.0**-100)


def _first_rows(k: int) -> slice:
    return slice(max(1, _MOST_WEIGHTS // max(k, 1)))


def _packed_words(checkpoint: Checkpoint, name: str, weight: QuantizedWeight) -> np.ndarray:
    """Return the file's own words. Where it has none, or its fields were widened, return the loaded codes."""
    for stored in (f"{name}.qweight", f"{name}.weight_packed"):
        if stored in checkpoint.tensor_names:
            words = checkpoint.tensor(stored)
            if words.nbytes * 8 >= weight.shape[0] * weight.shape[1] * weight.spec.bits:
                return words
    return weight.codes.view(np.uint8)
