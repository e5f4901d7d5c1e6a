"""A decoder's tensors under one set of names, in one layout, whatever the checkpoint."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from iron.checkpoints import Checkpoint, side_files
from iron.errors import CheckpointError
from iron.formats.minifloat import WIDE_FLOATS
from iron.formats.weight import QuantizedWeight
from iron.llm import gguf_config, json_config
from iron.llm.config import FAMILIES, Config
from iron.llm.names import PROJECTIONS, Names

Matrix = QuantizedWeight | np.ndarray  # [out, in]; a dense one keeps its stored dtype

# In turn: a vision tower; RoPE's tables, which the Config has; scales for a quantized KV cache.
_HARMLESS = re.compile(
    r"""(model\.)?(vision_tower|multi_modal_projector)\..* | (v|mm)\..*
    | .*\.rotary_emb\.(inv_freq|cos_cached|sin_cached) | rope_(freqs|factors_long|factors_short)\.weight
    | .*\.self_attn\.(attn\.)?(q|k|v|kv|prob)_(scale|zero_point)""",
    re.VERBOSE,
)


class Projection(NamedTuple):
    weight: Matrix
    bias: np.ndarray | None  # f32


class LayerWeights(NamedTuple):
    """Norm weights are f32, and multiply as they are. RoPE pairs the two halves of what it turns."""

    attention_norm: np.ndarray
    q: Projection
    k: Projection
    v: Projection
    o: Projection
    mlp_norm: np.ndarray
    gate: Projection
    up: Projection
    down: Projection
    q_norm: np.ndarray | None = None
    k_norm: np.ndarray | None = None
    post_attention_norm: np.ndarray | None = None
    post_mlp_norm: np.ndarray | None = None


def read_config(checkpoint: Checkpoint) -> Config:
    side_files.check_no_adapter(checkpoint)
    return (gguf_config if checkpoint.gguf else json_config).read_config(checkpoint)


class DecoderWeights:
    """Opening checks every name and shape against the config. Each call reads afresh, and keeps nothing."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config = c = read_config(checkpoint)
        self._family = FAMILIES[c.family]
        self._names = names = Names(checkpoint, self._family)
        q, kv, mlp = c.heads * c.head_size, c.kv_heads * c.head_size, c.intermediate
        self._rows = dict(zip(PROJECTIONS, (q, kv, kv, c.hidden, mlp, mlp, c.hidden), strict=True))
        self._norms = dict.fromkeys(("attention_norm", "mlp_norm"), c.hidden)
        if c.qk_norm:
            self._norms |= dict.fromkeys(("q_norm", "k_norm"), c.head_size)
        if c.sandwich_norms:
            self._norms |= dict.fromkeys(("post_attention_norm", "post_mlp_norm"), c.hidden)
        only_head = c.tied_head and names.has(names.head) and not names.has(names.embedding)
        self._embedding = names.head if only_head else names.embedding
        self._head = self._embedding if c.tied_head else names.head
        self._check()

    def embedding(self) -> Matrix:
        """Return the table [vocabulary, hidden], not yet scaled.

        A dense or GGUF one is a view of the file.
        """
        if (name := self._embedding) in self.checkpoint:
            return self.checkpoint[name]
        return self._dense(f"{name}.weight", self.checkpoint.mapped)

    def head(self) -> Matrix:
        """Return the head [vocabulary, hidden]. If it is tied, this reads the embedding once more."""
        return self._matrix(self._head)

    def norm(self) -> np.ndarray:
        """Return the weight of the norm before the head."""
        return self._norm(self._names.norm)

    def layer(self, index: int) -> LayerWeights:
        parts: dict = {part: self._norm(self._names.of(index, part)) for part in self._norms}
        for name, members in self._projections(index).items():
            weight, start = self._matrix(name), 0
            bias = self._vector(f"{name}.bias") if members[0] in self.config.biases else None
            for part in members:
                rows = self._select(part, start, index)
                taken = weight.take_rows(rows) if isinstance(weight, QuantizedWeight) else weight[rows]
                parts[part] = Projection(taken, None if bias is None else bias[rows])
                start += self._rows[part]
        return LayerWeights(**parts)

    def _projections(self, index: int) -> dict[str, list[str]]:
        """Return each stored matrix of a layer, with the parts that lie in it."""
        found: dict[str, list[str]] = {}
        for part in PROJECTIONS:
            found.setdefault(self._names.of(index, part), []).append(part)
        return found

    def _select(self, part: str, start: int, index: int) -> slice | np.ndarray:
        stop = start + self._rows[part]
        if not (self.checkpoint.gguf and self._family.interleaved and part in ("q", "k")):
            return slice(start, stop)
        size, turned = self.config.head_size, 2 * len(self.config.ropes[index].frequencies)
        # The file pairs neighbouring rows of a head, and RoPE pairs its halves.
        evens_first = np.r_[0:turned:2, 1:turned:2, turned:size]
        heads = np.arange(start, stop).reshape(-1, size)
        return heads[:, evens_first].ravel()

    def _matrix(self, name: str) -> Matrix:
        return self.checkpoint[name] if name in self.checkpoint else self._dense(f"{name}.weight")

    def _dense(self, name: str, read: Callable[[str], np.ndarray] | None = None) -> np.ndarray:
        tensor = (read or self.checkpoint.tensor)(name)
        if tensor.dtype not in WIDE_FLOATS:
            raise self._error(f"tensor {name} is {tensor.dtype}, but nothing says how it was quantized")
        return tensor

    def _vector(self, name: str) -> np.ndarray:
        return self._dense(name).astype(np.float32)

    def _norm(self, name: str) -> np.ndarray:
        return self._vector(f"{name}.weight") + (0 if self.checkpoint.gguf else self._family.norm_offset)

    def _error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.checkpoint.path}: {cause}")

    def _check(self) -> None:
        c, names = self.config, self._names
        columns = {"o": self._rows["q"], "down": c.intermediate}
        shapes: dict[str, tuple[int, ...]] = {names.norm: (c.hidden,)}
        shapes |= dict.fromkeys((self._embedding, self._head), (c.vocabulary, c.hidden))
        biases = {}
        for index in range(c.layers):
            shapes |= {names.of(index, part): (size,) for part, size in self._norms.items()}
            for name, members in self._projections(index).items():
                rows = sum(self._rows[part] for part in members)
                shapes[name] = rows, columns.get(members[0], c.hidden)
                if members[0] in c.biases:
                    biases[f"{name}.bias"] = (rows,)

        if missing := [name for name in biases if name not in names.stored]:
            raise self._error(f"tensor {missing[0]} is missing")
        for name, shape in (shapes | biases).items():
            stored = self.checkpoint.tensor_shape(name) if name in biases else names.shape(name)
            if stored != shape:
                raise self._error(f"{name} has shape {list(stored)}, but the settings imply {list(shape)}")

        used = {*biases, *(f"{name}.weight" for name in (*shapes, names.head))}
        for name in (*self.checkpoint.dense_names, *(f"{layer}.weight" for layer in self.checkpoint)):
            if name in used or _HARMLESS.fullmatch(name):
                continue
            # Early GPTQ tools gave every layer a bias, of zeros.
            if name.removesuffix(".bias") not in shapes or self.checkpoint.tensor(name).any():
                raise self._error(
                    f"tensor {name} is no part of a {c.family} model with these settings, "
                    "and leaving it out may change the results"
                )
