"""What a model would cost on the NPU, from its settings and headers alone."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from iron.checkpoints.checkpoint import load_headers
from iron.formats import QuantizedWeight
from iron.formats.dtypes import BF16, F16, F32, NAMES
from iron.formats.minifloat import WIDE_FLOATS
from iron.llm.families import read_config
from iron.llm.model import LoadOptions, Model
from iron.llm.packing import GROUP, LinearWeights, PackedExpertLinear, PackedLinear
from iron.llm.weights import HeaderTensors, PackFunction, Shape, StoredMatrix
from iron.program import Cost

_SAMPLE_ROWS = 64
_STORED_TYPES: dict[str, np.dtype] = {"float16": F16, "float32": F32}


class Outline:
    """This is a model without its weights, as `outline` returns it. It has costs, and cannot run."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.checkpoint, self.config, self.target = model.checkpoint, model.config, model.target
        self.weights, self.nbytes = model.weights, model.nbytes

    def cost(self, tokens: int = 1, position: int = 0) -> Cost:
        return self._model.cost(tokens, position)

    def cache_nbytes(self, tokens: int) -> int:
        return self._model.cache_nbytes(tokens)


def outline(
    source: str | os.PathLike[str],
    quantize: str | None = None,
    head: str | None = None,
    kv: str = "bf16",
    target: str | None = None,
    *,
    group_size: int = GROUP,
    revision: str | None = None,
) -> Outline:
    """Take what `load` takes, or only a config.json. No weights are downloaded, read or held."""
    options = LoadOptions.checked(quantize, head, kv, "cpu", target, group_size)
    with tempfile.TemporaryDirectory(prefix="iron-headers-") as folder:
        checkpoint = load_headers(source, Path(folder), revision=revision, check=read_config)
        return Outline(options.build(checkpoint, _BlankTensors))


class _BlankTensors(HeaderTensors):
    """A few made-up rows show how a matrix is packed. The whole is memory that nothing ever touches."""

    _is_quantized_anew = False  # This holds while a head with a scheme of its own is packed.

    def expect(self, name: str, *shapes: Shape, dtypes: Sequence[np.dtype] = WIDE_FLOATS) -> None:
        if self.checkpoint.tensor_names:  # A config alone has nothing to check.
            super().expect(name, *shapes, dtypes=dtypes)

    def pack_head(self, matrix: StoredMatrix) -> PackedLinear:
        self._is_quantized_anew = bool(self._head_scheme)
        head, self._is_quantized_anew = super().pack_head(matrix), False
        return head

    def _pack(self, pack: PackFunction, matrices: Sequence[StoredMatrix]) -> PackedLinear:
        return pack([self._sample(matrix) for matrix in matrices]).blank(_rows(matrices))

    def _pack_experts(self, experts: Sequence[Sequence[StoredMatrix]]) -> PackedExpertLinear:
        sample = self.packer.experts([[self._sample(matrix) for matrix in experts[0]]])
        return sample.blank(_rows(experts[0]), len(experts))

    def _sample(self, matrix: StoredMatrix) -> LinearWeights:
        bias = np.zeros(_SAMPLE_ROWS, F32) if matrix.bias else None
        if matrix.weight.form == "mx_blocks":
            return LinearWeights(QuantizedWeight.quantize(_uneven_rows(matrix.columns, F32), "mxfp4"), bias)
        if matrix.layer in self.checkpoint:
            if self._is_quantized_anew:
                return LinearWeights(_uneven_rows(matrix.columns, F32), bias)
            return LinearWeights(self.checkpoint.blank(matrix.layer, _SAMPLE_ROWS), bias)
        if self.checkpoint.tensor_names:
            dtype = self.checkpoint.tensor_dtype(matrix.weight.name)
        else:
            config = self.checkpoint.config
            dtype = _STORED_TYPES.get(str(config.get("dtype") or config.get("torch_dtype")), BF16)
        self._dense_types[NAMES[dtype]] += 1
        return LinearWeights(_uneven_rows(matrix.columns, dtype), bias)


def _rows(matrices: Sequence[StoredMatrix]) -> list[int]:
    return [len(matrix.weight.rows) for matrix in matrices]


def _uneven_rows(columns: int, dtype: np.dtype) -> np.ndarray:
    """Like real weights, and unlike zeros, these need zero points when they are quantized."""
    return np.tile(np.arange(columns) % 4 - 1, (_SAMPLE_ROWS, 1)).astype(dtype)
