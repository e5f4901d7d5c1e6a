"""What the self-test runs: the operators' own cases, and the layers of a checkpoint."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from iron.checkpoints import Checkpoint, LayerInfo
from iron.cli.operators import DEFAULT_SHAPE
from iron.errors import CheckpointError
from iron.formats import QuantizedWeight
from iron.operators import (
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

_MOST_WEIGHTS = 1 << 24  # of one layer: the references work in float64
_TOKENS = 32


class Trial(NamedTuple):
    op: Operator
    label: str
    shape: tuple[int, ...]
    inputs: tuple[Any, ...]
    fault: str | None = None  # found while the inputs were made


def case_trials(operator: type[Operator], count: int | None, placement: dict[str, Any]) -> Iterator[Trial]:
    """The operator's first `count` cases, or all of them."""
    for case in operator.cases[:count]:
        op = operator(**case.options, **placement)
        yield Trial(op, case.label, DEFAULT_SHAPE, op.example(DEFAULT_SHAPE, **case.variant))


def distinct_layers(checkpoint: Checkpoint) -> list[str]:
    """The first layer of each shape and format; of a GGUF file in floats, the first matrix of each shape."""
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


def layer_trials(checkpoint: Checkpoint, name: str, placement: dict[str, Any]) -> Iterator[Trial]:
    """Each step takes the reference result of the one before, so a wrong operator fails only its own row."""
    if name in checkpoint:
        whole = checkpoint[name]
    else:
        matrix = checkpoint.tensor(name)
        whole = QuantizedWeight.quantize(matrix[_first_rows(matrix.shape[1])], "int8")
    weight = whole.take_rows(_first_rows(whole.shape[1]))

    def trial(op: Operator, *inputs: Any, shape: tuple[int, ...] = weight.shape) -> Trial:
        return Trial(op, name, shape, inputs)

    spec, bits = weight.spec, weight.spec.bits
    if not spec.block and (spec.kind == "integer" or bits < 8):  # its codes are plain packed fields
        words = _packed_words(checkpoint, name, whole, bits)
        words = words[: max(1, len(words) * weight.shape[0] // max(whole.shape[0], 1))]
        yield trial(UnpackInt(bits, **placement), words, shape=words.shape)
    dense = weight.dequantize("bfloat16")
    yield trial(DequantWeight(**placement), weight)
    quantize_mx = QuantizeMX(**placement)
    yield trial(quantize_mx, dense)
    yield trial(DequantMX(**placement), *quantize_mx.reference(dense))
    yield trial(ConvertFP8("e4m3", **placement), dense, 2.0**-8)

    x = sample((_TOKENS, weight.shape[1]), "bf16", 0)
    for op in (WeightOnlyMatmul(**placement), DynamicInt8Matmul(**placement)):
        if not op.accepts(weight):
            continue
        packed = op.repack(weight)
        # A matmul's reference reads the packed weight, so it would repeat a mistake made in packing.
        fault = None if _holds(op.unpack(packed)[0], weight) else "repack changed the weight"
        for rows in (1, _TOKENS):
            yield Trial(op, name, (rows, *weight.shape), (x[:rows], packed), fault)

    quantize_i8, gemm = QuantizeI8(**placement), GemmI8(**placement)
    yield trial(quantize_i8, dense)
    (a, row_scales), (b, channel_scales) = quantize_i8.reference(x), quantize_i8.reference(dense)
    yield trial(gemm, a, b)
    sums = gemm.reference(a, b)
    yield trial(DequantI32(-1, **placement), sums, row_scales, channel_scales[:, 0], shape=sums.shape)


def _holds(unpacked: np.ndarray, weight: QuantizedWeight) -> bool:
    """Packing keeps 17 bits of a scale, less where the lower ones would be subnormal."""
    exact = weight.dequantize("float64")
    finite = np.isfinite(exact)
    return np.allclose(unpacked[finite], exact[finite], rtol=2.0**-16, atol=2.0**-100)


def _first_rows(k: int) -> slice:
    return slice(max(1, _MOST_WEIGHTS // max(k, 1)))


def _packed_words(checkpoint: Checkpoint, name: str, weight: QuantizedWeight, bits: int) -> np.ndarray:
    """As the file has them. Where it has none, or narrower fields than `bits`, as they were loaded."""
    for stored in (f"{name}.qweight", f"{name}.weight_packed"):
        if stored in checkpoint.tensor_names:
            words = checkpoint.tensor(stored)
            if words.nbytes * 8 >= weight.shape[0] * weight.shape[1] * bits:
                return words
    return weight.codes.view(np.uint8)
