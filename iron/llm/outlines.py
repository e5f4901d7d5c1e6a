"""What a model would cost on the NPU, from its settings and headers alone."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from iron.checkpoints.checkpoint import load_headers
from iron.formats.dtypes import BF16, F16, F32, NAMES
from iron.llm.families import read_config
from iron.llm.model import LoadOptions, Model
from iron.llm.packing import GROUP, LinearWeights, PackedLinear
from iron.llm.weights import HeaderTensors, Shape, StoredMatrix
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

    def expect(self, name: str, *shapes: Shape) -> None:
        if self.checkpoint.tensor_names:  # A config alone has nothing to check.
            super().expect(name, *shapes)

    def _pack(self, matrices: Sequence[StoredMatrix]) -> PackedLinear:
        samples = self._packer.linear([self._sample(matrix) for matrix in matrices])
        return samples.blank([len(matrix.weight.rows) for matrix in matrices])

    def _pack_head(self, matrix: StoredMatrix) -> PackedLinear:
        sample = self._sample(matrix)
        if self._head_scheme and matrix.weight.name in self.checkpoint:
            sample = sample._replace(weight=_uneven_rows(matrix.columns, F32))
        return self._packer.head(sample, self._head_scheme).blank([len(matrix.weight.rows)])

    def _sample(self, matrix: StoredMatrix) -> LinearWeights:
        name, bias = matrix.weight.name, np.zeros(_SAMPLE_ROWS, F32) if matrix.bias else None
        if name in self.checkpoint:
            return LinearWeights(self.checkpoint.blank(name, _SAMPLE_ROWS), bias)
        if self.checkpoint.tensor_names:
            dtype = self.checkpoint.tensor_dtype(f"{name}.weight")
        else:
            config = self.checkpoint.config
            dtype = _STORED_TYPES.get(str(config.get("dtype") or config.get("torch_dtype")), BF16)
        self._dense_types[NAMES[dtype]] += 1
        return LinearWeights(_uneven_rows(matrix.columns, dtype), bias)


def _uneven_rows(columns: int, dtype: np.dtype) -> np.ndarray:
    """Like real weights, and unlike zeros, these need zero points when they are quantized."""
    return np.tile(np.arange(columns) % 4 - 1, (_SAMPLE_ROWS, 1)).astype(dtype)
