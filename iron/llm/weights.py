"""Reading a model's tensors, each by its name and the shape that the settings imply.

A model is built twice. `HeaderTensors` first checks every name and shape, so that a mistake shows before the
long wait. `Tensors` then reads and packs.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np

from iron.checkpoints import Checkpoint
from iron.checkpoints.files import warn
from iron.checkpoints.tables import Table
from iron.errors import CheckpointError
from iron.formats.dtypes import NAMES, U8
from iron.formats.minifloat import WIDE_FLOATS
from iron.formats.mx import BLOCK
from iron.formats.packing import ceil_div
from iron.formats.weight import QuantizedWeight
from iron.llm.kept import KeptWeights
from iron.llm.packing import DENSE, GROUP, LinearWeights, Matrix, PackedExpertLinear, PackedLinear, Packer

_T = TypeVar("_T")
_Packed = TypeVar("_Packed", PackedLinear, PackedExpertLinear)
Shape = tuple[int, ...]
PackFunction = Callable[[Sequence[LinearWeights]], PackedLinear]


# A stack of experts may be [E, out, in]; [E, in, out]; or MXFP4, in two tensors that end _blocks and _scales.
Form = Literal["plain", "transposed", "mx_blocks"]


class StoredRows(NamedTuple):
    """These are some rows of a tensor that has not been read. Those of a stack are counted through."""

    name: str
    rows: range | np.ndarray
    form: Form = "plain"

    def take(self, order: slice | np.ndarray) -> Self:
        return self._replace(
            rows=self.rows[order] if isinstance(order, slice) else np.asarray(self.rows)[order]
        )

    @property
    def key(self) -> tuple[object, ...]:
        rows = self.rows
        return self.name, self.form, rows if isinstance(rows, range) else rows.astype(np.int64).tobytes()

    def select(self, matrix: Matrix) -> Any:
        rows = self.rows
        index = (
            slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows
        )  # It makes no copy.
        return matrix.take_rows(index) if isinstance(matrix, QuantizedWeight) else matrix[index]


class StoredMatrix(NamedTuple):
    weight: StoredRows
    columns: int
    bias: StoredRows | None = None

    @property
    def layer(self) -> str:
        """A Checkpoint calls a quantized matrix by this name."""
        return self.weight.name.removesuffix(".weight")

    def take(self, order: slice | np.ndarray) -> Self:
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
        self.packer, self._place, self._head_scheme, self._progress = packer, place, head, progress
        self._dense = frozenset(checkpoint.dense_names)
        self._used: set[str] = set()
        self._operators: dict[tuple[Any, ...], Any] = {}
        self._dense_types: Counter[str] = Counter()  # These count the matrices that the file has dense.
        self._has_dense_head = self._has_mx_experts = False
        self._kept: KeptWeights | None = None

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Within this, what is packed comes from the cache, or is added to it if all goes well."""
        options = self.packer.options | {"head": self._head_scheme}
        self._kept = KeptWeights(self.checkpoint, options, self._place)
        try:
            yield
            self._kept.finish()
        finally:
            self._kept.close()
            self._kept = None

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

    def expect(self, name: str, *shapes: Shape, dtypes: Sequence[np.dtype] = WIDE_FLOATS) -> None:
        """Check that a tensor has one of these shapes, and count it as used."""
        if (stored := self.shape(name)) not in shapes:
            shown = name.removesuffix(".weight")
            raise self._error(f"{shown} has shape {list(stored)}, but the settings imply {list(shapes[0])}")
        if name in self._dense and (dtype := self.checkpoint.tensor_dtype(name)) not in dtypes:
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
        return StoredMatrix(StoredRows(f"{name}.weight", range(rows)), columns, bias)

    def stack(
        self, name: str, count: int, rows: int, columns: int, form: Form = "plain"
    ) -> list[StoredMatrix]:
        """Find the matrices of `count` experts in one tensor, by its full name."""
        if form == "mx_blocks":
            self.expect(f"{name}_blocks", (count, rows, ceil_div(columns, BLOCK), BLOCK // 2), dtypes=[U8])
            self.expect(f"{name}_scales", (count, rows, columns // BLOCK), dtypes=[U8])
        elif form == "transposed":
            self.expect(name, (count, columns, rows))
        else:
            self.expect(name, (count, rows, columns), (count * rows, columns))
        whole = StoredMatrix(StoredRows(name, range(count * rows), form), columns)
        return [whole.take(slice(first, first + rows)) for first in range(0, count * rows, rows)]

    def with_biases(self, stack: Sequence[StoredMatrix], name: str) -> list[StoredMatrix]:
        """Give each expert its row of the tensor `name`."""
        rows = len(stack[0].weight.rows)
        self.expect(name, (len(stack), rows))
        return [
            each._replace(bias=StoredRows(name, range(at * rows, (at + 1) * rows)))
            for at, each in enumerate(stack)
        ]

    def pack(self, *matrices: StoredMatrix) -> PackedLinear:
        """Read some matrices that share an input, and pack them for a matmul."""
        return self._counted(self._pack(self.packer.linear, matrices))

    def pack_wide(self, *matrices: StoredMatrix) -> PackedLinear:
        """Pack them as bf16, with results in f32. A router needs that, as a near tie decides an expert."""
        return self._counted(self._pack(self.packer.wide, matrices))

    def pack_head(self, matrix: StoredMatrix) -> PackedLinear:
        self._has_dense_head = matrix.layer not in self.checkpoint
        return self._counted(
            self._pack(lambda parts: self.packer.head(parts[0], self._head_scheme), [matrix])
        )

    def pack_experts(self, *stacks: Sequence[StoredMatrix]) -> PackedExpertLinear:
        """Each stack has a matrix for each expert, and those of one expert share an input."""
        self._has_mx_experts |= stacks[0][0].weight.form == "mx_blocks"
        return self._counted(self._pack_experts(list(zip(*stacks, strict=True))))

    def describe(self) -> str:
        """Say how the weights are held, and above all what is quantized here that the file has dense."""
        head = self._head_scheme or ("int8" if self._has_dense_head else None)
        if self.checkpoint:
            schemes = Counter(self.checkpoint.describe(name).scheme for name in self.checkpoint)
            description = " + ".join(scheme for scheme, _ in schemes.most_common())
            held = "as bf16" if head == DENSE else f"quantized to {head} on loading"
            return f"{description}, with the head {held}" if head else description
        layers, stored = self.packer.scheme or "int8", self._dense_types.most_common(1)[0][0]
        verb = "rounded" if layers == DENSE else "quantized"
        description = "bf16, as stored" if layers == stored else f"{layers}, {verb} from {stored} on loading"
        if self._has_mx_experts:
            description = f"mxfp4 experts, and the rest {description}"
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

    def _pack(self, pack: PackFunction, matrices: Sequence[StoredMatrix]) -> PackedLinear:
        return self._packed(pack.__name__, [matrices], lambda: pack(next(self._read([matrices]))))

    def _pack_experts(self, experts: Sequence[Sequence[StoredMatrix]]) -> PackedExpertLinear:
        return self._packed("experts", experts, lambda: self.packer.experts(self._read(experts)))

    def _packed(
        self, how: str, groups: Sequence[Sequence[StoredMatrix]], pack: Callable[[], _Packed]
    ) -> _Packed:
        matrices = [each for group in groups for each in group]
        for name in {each.weight.name for each in matrices} & self._dense:
            self._dense_types[NAMES[self.checkpoint.tensor_dtype(name)]] += 1
        if self._kept is None:
            return pack()
        stored = [rows for each in matrices for rows in (each.weight, each.bias)]
        return self._kept.get(f"{how} {len(groups)} {[rows and rows.key for rows in stored]}", pack)

    def _counted(self, packed: _Packed) -> _Packed:
        self.nbytes += packed.nbytes
        return packed

    def _read(self, groups: Sequence[Sequence[StoredMatrix]]) -> Iterator[list[LinearWeights]]:
        """Read one group after another. Fused parts, and the experts of a stack, lie in one tensor."""
        keeping = functools.lru_cache(len(groups[0]))
        matrix, floats = keeping(self._read_matrix), keeping(self._read_floats)
        for group in groups:
            yield [
                LinearWeights(
                    each.weight.select(matrix(each.weight.name, each.weight.form)),
                    each.bias and each.bias.select(floats(each.bias.name).ravel()),
                    self._where(each),
                )
                for each in group
            ]

    def _where(self, matrix: StoredMatrix) -> str:
        if matrix.weight.name.endswith(".weight"):
            return self.checkpoint.where(matrix.layer)
        return f"{self.checkpoint.path}: tensor {matrix.weight.name}"

    def _read_matrix(self, name: str, form: Form) -> Matrix:
        if form == "mx_blocks":
            blocks, scales = (self.checkpoint.tensor(f"{name}_{part}") for part in ("blocks", "scales"))
            rows, groups = scales[..., 0].size, scales.shape[-1]
            codes, scales = blocks.reshape(rows, -1), scales.reshape(rows, groups)
            return QuantizedWeight((rows, groups * BLOCK), "mxfp4", codes, scales, None, BLOCK)
        if name not in self._dense:
            return self.checkpoint[name.removesuffix(".weight")]
        dense = self.checkpoint.tensor(name)
        if form == "transposed":
            dense = dense.swapaxes(1, 2)
        return dense.reshape(-1, dense.shape[-1])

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
        return cls(checkpoint, Packer(None, GROUP, floats=False, block_floats=False, **place), place)

    def table(self, name: str, shape: Shape) -> Table:
        self.expect(f"{name}.weight", shape)
        return lambda ids: np.zeros((len(ids), shape[1]), np.float32)

    def floats(self, name: str, *shapes: Shape) -> np.ndarray:
        self.expect(name, *shapes)
        return np.ones(shapes[0], np.float32)

    def _pack(self, pack: PackFunction, matrices: Sequence[StoredMatrix]) -> PackedLinear:
        return PackedLinear([])

    def _pack_experts(self, experts: Sequence[Sequence[StoredMatrix]]) -> PackedExpertLinear:
        return PackedExpertLinear([])
