"""Reading a model's tensors, each by its name and the shape that the settings imply.

A model is built twice. `HeaderTensors` first checks every name and shape, so that a mistake shows before the
long wait. `Tensors` then reads and packs.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from iron.checkpoints import Checkpoint
from iron.checkpoints.files import warn
from iron.checkpoints.tables import Table
from iron.errors import CheckpointError
from iron.formats.dtypes import NAMES
from iron.formats.minifloat import WIDE_FLOATS
from iron.formats.weight import QuantizedWeight
from iron.llm.packing import DENSE, GROUP, LinearWeights, Matrix, PackedLinear, Packer

_T = TypeVar("_T")
Shape = tuple[int, ...]


class StoredRows(NamedTuple):
    """These are some rows of a tensor that has not been read."""

    name: str
    rows: range | np.ndarray

    def take(self, order: np.ndarray) -> Self:
        return self._replace(rows=np.asarray(self.rows)[order])

    def select(self, matrix: Matrix) -> Any:
        rows = self.rows
        index = slice(rows.start, rows.stop) if isinstance(rows, range) else rows  # A slice makes no copy.
        return matrix.take_rows(index) if isinstance(matrix, QuantizedWeight) else matrix[index]


class StoredMatrix(NamedTuple):
    weight: StoredRows  # Its name has no ".weight".
    columns: int
    bias: StoredRows | None = None

    def take(self, order: np.ndarray) -> Self:
        """Pick or reorder rows."""
        return self._replace(weight=self.weight.take(order), bias=self.bias and self.bias.take(order))


class Tensors:
    """`place` has the back end and target of all operators, and `head` is the output head's scheme."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        packer: Packer,
        place: Mapping[str, Any],
        head: str | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self.nbytes = 0  # This counts the matrices packed so far.
        self._packer, self._place, self._head_scheme, self._progress = packer, place, head, progress
        self._dense = frozenset(checkpoint.dense_names)
        self._used: set[str] = set()
        self._operators: dict[tuple[Any, ...], Any] = {}
        self._dense_types: Counter[str] = Counter()  # These count the matrices that the file has dense.
        self._has_dense_head = False

    def operator(self, kind: Callable[..., _T], *settings: Any, **keywords: Any) -> _T:
        """Make an operator on the model's back end. Layers that ask for the same one share it."""
        key = (kind, *settings, *keywords.items())
        if key not in self._operators:
            self._operators[key] = kind(*settings, **keywords, **self._place)
        return self._operators[key]

    def layers(self, count: int, load: Callable[[int], _T]) -> list[_T]:
        loaded = []
        for index in range(count):
            loaded.append(load(index))
            if self._progress:
                self._progress(index + 1, count)
        return loaded

    def has(self, name: str) -> bool:
        """Tell whether there is a tensor of this full name."""
        return name in self._dense or (
            name.endswith(".weight") and name[: -len(".weight")] in self.checkpoint
        )

    def shape(self, name: str) -> Shape:
        if not self.has(name):
            raise self._error(f"tensor {name} is missing")
        if name in self._dense:
            return self.checkpoint.tensor_shape(name)
        return self.checkpoint.describe(name.removesuffix(".weight")).shape

    def expect(self, name: str, *shapes: Shape) -> None:
        """Check that a tensor has one of these shapes, and count it as used."""
        if (stored := self.shape(name)) not in shapes:
            shown = name.removesuffix(".weight")
            raise self._error(f"{shown} has shape {list(stored)}, but the settings imply {list(shapes[0])}")
        if name in self._dense and (dtype := self.checkpoint.tensor_dtype(name)) not in WIDE_FLOATS:
            raise self._error(f"tensor {name} is {dtype}, but nothing says how it was quantized")
        self._used.add(name)

    def pass_over(self, *names: str) -> None:
        """Let the file hold these tensors, though the model has no use for them."""
        self._used.update(names)

    def floats(self, name: str, *shapes: Shape) -> np.ndarray:
        """Read a small tensor, by its full name, as f32 of the first shape. It may be stored in any."""
        self.expect(name, *shapes)
        return self._read_floats(name).reshape(shapes[0])

    def table(self, name: str, shape: Shape) -> Table:
        """Return a function from token ids to their rows."""
        self.expect(f"{name}.weight", shape)
        return self.checkpoint.table(name)

    def matrix(self, name: str, rows: int, columns: int, has_bias: bool = False) -> StoredMatrix:
        self.expect(f"{name}.weight", (rows, columns))
        if has_bias:
            self.expect(f"{name}.bias", (rows,))
        bias = StoredRows(f"{name}.bias", range(rows)) if has_bias else None
        return StoredMatrix(StoredRows(name, range(rows)), columns, bias)

    def pack(self, *matrices: StoredMatrix) -> PackedLinear:
        """Read some matrices that share an input, and pack them for a matmul."""
        return self._counted(self._pack(matrices))

    def pack_head(self, matrix: StoredMatrix) -> PackedLinear:
        self._has_dense_head = matrix.weight.name not in self.checkpoint
        return self._counted(self._pack_head(matrix))

    def describe(self) -> str:
        """Say how the weights are held, and above all what is quantized here that the file has dense."""
        head = self._head_scheme or ("int8" if self._has_dense_head else None)
        if self.checkpoint:
            schemes = Counter(self.checkpoint.describe(name).scheme for name in self.checkpoint)
            description = " + ".join(scheme for scheme, _ in schemes.most_common())
            held = "as bf16" if head == DENSE else f"quantized to {head} on loading"
            return f"{description}, with the head {held}" if head else description
        layers, stored = self._packer.scheme or "int8", self._dense_types.most_common(1)[0][0]
        verb = "rounded" if layers == DENSE else "quantized"
        description = "bf16, as stored" if layers == stored else f"{layers}, {verb} from {stored} on loading"
        return description if head in (None, layers) else f"{description}, with the head as {head}"

    def refuse_unused(self, family: str, harmless: str) -> None:
        """`harmless` is a pattern of the names that never matter."""
        for name in (*self.checkpoint.dense_names, *(f"{layer}.weight" for layer in self.checkpoint)):
            if name in self._used or re.fullmatch(harmless, name, re.VERBOSE):
                continue
            # Early GPTQ tools gave every layer a bias, of zeros.
            is_bias = name.endswith(".bias") and name.removesuffix("bias") + "weight" in self._used
            if not is_bias or self.checkpoint.tensor(name).any():
                raise self._error(
                    f"tensor {name} is no part of a {family} model with these settings, "
                    "and leaving it out may change the results"
                )

    def _pack(self, matrices: Sequence[StoredMatrix]) -> PackedLinear:
        return self._packer.linear(self._read(matrices))

    def _pack_head(self, matrix: StoredMatrix) -> PackedLinear:
        return self._packer.head(self._read([matrix])[0], self._head_scheme)

    def _counted(self, linear: PackedLinear) -> PackedLinear:
        self.nbytes += linear.nbytes
        return linear

    def _read(self, matrices: Sequence[StoredMatrix]) -> list[LinearWeights]:
        read_once = functools.cache(self._read_matrix)  # Fused parts lie in one tensor.
        return [
            LinearWeights(
                weight.select(read_once(weight.name)),
                bias and bias.select(self._read_floats(bias.name)),
                self.checkpoint.where(weight.name),
            )
            for weight, _, bias in matrices
        ]

    def _read_matrix(self, name: str) -> Matrix:
        if name in self.checkpoint:
            return self.checkpoint[name]
        dense = self.checkpoint.tensor(f"{name}.weight")
        self._dense_types[NAMES[dense.dtype]] += 1
        return dense

    def _read_floats(self, name: str) -> np.ndarray:
        if name in self._dense:
            values = self.checkpoint.tensor(name).astype(np.float32)
        else:
            values = self.checkpoint[name.removesuffix(".weight")].dequantize(np.float32)
        if not np.isfinite(values).all():
            warn(f"{self.checkpoint.path}: tensor {name} holds NaN or Inf, so the model's results will too")
        return values

    def _error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.checkpoint.path}: {cause}")


class HeaderTensors(Tensors):
    """These check names and shapes, and read no weights. A model that is built of them cannot run."""

    @classmethod
    def for_checking(cls, checkpoint: Checkpoint) -> Self:
        place = {"backend": "cpu", "target": "npu2"}
        return cls(checkpoint, Packer(None, GROUP, False, **place), place)

    def table(self, name: str, shape: Shape) -> Table:
        self.expect(f"{name}.weight", shape)
        return lambda ids: np.zeros((len(ids), shape[1]), np.float32)

    def floats(self, name: str, *shapes: Shape) -> np.ndarray:
        self.expect(name, *shapes)
        return np.ones(shapes[0], np.float32)

    def _pack(self, matrices: Sequence[StoredMatrix]) -> PackedLinear:
        return PackedLinear([])

    def _pack_head(self, matrix: StoredMatrix) -> PackedLinear:
        return PackedLinear([])
