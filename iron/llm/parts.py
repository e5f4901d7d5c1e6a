"""How a family's layers ask for their weights and operators, by the names of parts such as "q"."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from iron.llm.config import Config
from iron.llm.names import Names
from iron.llm.packing import PackedLinear
from iron.llm.rope import Rope
from iron.llm.weights import Shape, StoredMatrix, StoredRows, Tensors
from iron.operators import RMSNorm
from iron.program import Array

_T = TypeVar("_T")


@dataclass(frozen=True)
class AttentionSpec:
    """This says how a layer attends, and so what its cache holds."""

    layer: int  # the layer whose keys and values it reads
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None
    rope: Rope | None
    query_rope: Rope | None  # This is `rope`, but for a family that also scales its queries by position.


class HistorySpec(NamedTuple):
    """A layer keeps a row of so many channels for each of the last `tokens`."""

    layer: int
    channels: int
    tokens: int


class DeltaSpec(NamedTuple):
    """A layer keeps a square matrix for each value head."""

    layer: int
    key_heads: int
    value_heads: int
    head_size: int
    in_turn: bool  # Value head h has key head h % key_heads. If not, neighbours share one.


_Spec = TypeVar("_Spec", AttentionSpec, HistorySpec, DeltaSpec)


class MemorySpecs(list[AttentionSpec | HistorySpec | DeltaSpec]):
    """This lists what the layers keep of earlier tokens."""

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [spec for spec in self if isinstance(spec, AttentionSpec)]


class Norm:
    """This is an RMSNorm with its weight. Given a residual, it also returns the sum that it normalized."""

    def __init__(self, op: RMSNorm, weight: np.ndarray) -> None:
        self.op, self.weight = op, weight

    def __call__(self, x: Array, residual: Array | None = None) -> Any:
        if residual is None:
            return self.op(x, self.weight)
        return self.op(x, self.weight, residual=residual)


@dataclass(frozen=True)
class ModelParts:
    """These are the parts of one layer, or with `index` None those of the model itself."""

    config: Config
    tensors: Tensors
    names: Names
    norm_offset: float  # This is added to the weights of norms.
    pairs_neighbours: bool  # In this file, RoPE pairs neighbouring rows of q and k.
    memory: MemorySpecs  # All layers add to this.
    index: int | None = None

    @property
    def layer(self) -> int:
        assert self.index is not None
        return self.index

    @property
    def is_gguf(self) -> bool:
        return self.tensors.checkpoint.gguf is not None

    def of_layer(self, index: int) -> Self:
        return replace(self, index=index)

    def operator(self, kind: Callable[..., _T], *settings: Any, **keywords: Any) -> _T:
        return self.tensors.operator(kind, *settings, **keywords)

    def name(self, part: str) -> str:
        return self.names.of(part, self.index)

    def has(self, part: str) -> bool:
        return self.names.has(self.name(part))

    def has_option(self, part: str, says_config: bool) -> bool:
        """Tell whether there is a part that config.json has a setting for. GGUF has only the tensor."""
        return self.has(part) if self.is_gguf else says_config

    def pass_over(self, *parts: str) -> None:
        """Let the file hold these parts, though the layer has no use for them."""
        self.tensors.pass_over(
            *(f"{self.name(part)}.{kind}" for part in parts for kind in ("weight", "bias"))
        )

    def floats(self, part: str, *shapes: Shape) -> np.ndarray:
        """Read a small tensor as f32 of the first shape. It may be stored in any."""
        return self.tensors.floats(self._whole_name(part), *shapes)

    def norm(self, part: str, size: int | None = None) -> Norm:
        weight = self.floats(part, (size or self.config.hidden,)) + np.float32(self.norm_offset)
        return Norm(self.operator(RMSNorm, self.config.eps), weight)

    def linear(self, columns: int, **rows: int) -> PackedLinear:
        """Load the matrices that share an input of so many columns, as in `linear(64, gate=96, up=96)`."""
        return self.tensors.pack(*self.matrices(columns, **rows))

    def matrices(self, columns: int, **rows: int) -> list[StoredMatrix]:
        """Find them, for a layer that must reorder their rows before `tensors.pack`."""
        weights = self._find(rows, ".weight", (columns,))
        biased = {part: count for part, count in rows.items() if self._has_bias(part, rows)}
        biases = self._find(biased, ".bias", ())
        return [StoredMatrix(found, columns, biases.get(part)) for part, found in weights.items()]

    def has_stack(self, part: str) -> bool:
        return self.tensors.has(self._whole_name(part))

    def stack(self, part: str, count: int, rows: int, columns: int) -> list[StoredMatrix]:
        """Find a matrix for each of `count` experts. They are one tensor, unless the name has a {}."""
        if "{}" in (name := self.name(part)):
            return [self.tensors.matrix(name.format(expert), rows, columns) for expert in range(count)]
        return self.tensors.stack(self._whole_name(part), count, rows, columns)

    def remember(self, spec: _Spec) -> _Spec:
        """Declare something that this layer keeps of earlier tokens."""
        self.memory.append(spec)
        return spec

    def attention(self, **differences: Any) -> AttentionSpec:
        """Declare that this layer attends. The fields that are not among `differences` are the Config's."""
        assert self.index is not None
        config, rope = self.config, differences.get("rope", self.config.ropes[self.index])
        sizes = config.heads, config.kv_heads, config.head_size
        usual = AttentionSpec(
            self.index, *sizes, config.attention_scale, config.windows[self.index], rope, rope
        )
        return self.remember(replace(usual, **differences))

    def _whole_name(self, part: str) -> str:
        """Most names end in ".weight", but not all."""
        name = self.name(part)
        return next(filter(self.tensors.has, (f"{name}.weight", name, f"{name}.bias")), f"{name}.weight")

    def _has_bias(self, part: str, rows: Mapping[str, int]) -> bool:
        """A GGUF file has no setting for biases, so there the tensors decide."""
        if part in self.config.biases:
            return True
        if not self.is_gguf:
            return False
        return self.tensors.has(f"{self.name(part)}.bias") or bool(self._fused(rows, ".bias"))

    def _find(self, rows: Mapping[str, int], suffix: str, other_axes: Shape) -> dict[str, StoredRows]:
        """Converters and quantizers fuse and split tensors as they please, so the file decides."""
        if fused := self._fused(rows, suffix):
            self.tensors.expect(fused, (sum(rows.values()), *other_axes))
            bounds = pairwise(accumulate(rows.values(), initial=0))
            return {part: StoredRows(fused, range(*each)) for part, each in zip(rows, bounds, strict=True)}
        for part, count in rows.items():
            self.tensors.expect(self.name(part) + suffix, (count, *other_axes))
        return {part: StoredRows(self.name(part) + suffix, range(count)) for part, count in rows.items()}

    def _fused(self, rows: Mapping[str, int], suffix: str) -> str | None:
        joined, own = "+".join(rows), [self.name(part) + suffix for part in rows]
        if len(rows) < 2 or joined not in self.names.parts or self.tensors.has(own[0]):
            return None
        fused = self.name(joined) + suffix
        if not self.tensors.has(fused):
            return None
        # In GGUF, fused gate and up rows have the name that up has alone.
        is_one_part = fused in own and self.tensors.shape(fused)[:1] != (sum(rows.values()),)
        return None if is_one_part else fused
