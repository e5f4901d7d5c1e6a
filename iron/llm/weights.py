"""A decoder's tensors under one set of names, in one layout, whatever the checkpoint."""

import re
from typing import NamedTuple

import numpy as np

from iron.checkpoints import Checkpoint, side_files
from iron.checkpoints.files import warn
from iron.checkpoints.tables import Table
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


class LinearWeights(NamedTuple):
    weight: Matrix
    bias: np.ndarray | None  # f32
    source: str = "a weight"  # its file and layer, for errors


class LayerWeights(NamedTuple):
    """Norm weights are f32, and multiply as they are. RoPE pairs the two halves of what it turns."""

    attention_norm: np.ndarray
    q: LinearWeights
    k: LinearWeights
    v: LinearWeights
    o: LinearWeights
    mlp_norm: np.ndarray
    gate: LinearWeights
    up: LinearWeights
    down: LinearWeights
    q_norm: np.ndarray | None = None
    k_norm: np.ndarray | None = None
    post_attention_norm: np.ndarray | None = None
    post_mlp_norm: np.ndarray | None = None


def read_config(checkpoint: Checkpoint) -> Config:
    side_files.check_no_adapter(checkpoint)
    return (gguf_config if checkpoint.gguf else json_config).read_config(checkpoint)


def read_matrix(checkpoint: Checkpoint, layer: str) -> Matrix:
    return checkpoint[layer] if layer in checkpoint else _read_dense(checkpoint, f"{layer}.weight")


def read_floats(checkpoint: Checkpoint, name: str) -> np.ndarray:
    """Read a small tensor, such as a bias, as f32."""
    values = _read_dense(checkpoint, name).astype(np.float32)
    if not np.isfinite(values).all():
        warn(f"{checkpoint.path}: tensor {name} holds NaN or Inf, so the model's results will too")
    return values


def read_table(checkpoint: Checkpoint, layer: str) -> Table:
    if layer not in checkpoint:
        _check_dense(checkpoint, f"{layer}.weight")
    return checkpoint.table(layer)


def _read_dense(checkpoint: Checkpoint, name: str) -> np.ndarray:
    _check_dense(checkpoint, name)
    return checkpoint.tensor(name)


def _check_dense(checkpoint: Checkpoint, name: str) -> None:
    if (dtype := checkpoint.tensor_dtype(name)) not in WIDE_FLOATS:
        raise CheckpointError(
            f"{checkpoint.path}: tensor {name} is {dtype}, but nothing says how it was quantized"
        )


class DecoderWeights:
    """Opening checks every name and shape against the config. Each call reads afresh, and keeps nothing."""

    def __init__(self, checkpoint: Checkpoint, config: Config | None = None) -> None:
        self.checkpoint = checkpoint
        self.config = c = config or read_config(checkpoint)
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

    def embedding(self) -> Table:
        """Return a function from token ids to their rows, not yet scaled."""
        return read_table(self.checkpoint, self._embedding)

    def head(self) -> LinearWeights:
        """Return the head [vocabulary, hidden]. If it is tied, this reads the embedding."""
        return LinearWeights(
            read_matrix(self.checkpoint, self._head), None, self.checkpoint.where(self._head)
        )

    def norm(self) -> np.ndarray:
        """Return the weight of the norm before the head."""
        return self._norm(self._names.norm)

    def layer(self, index: int) -> LayerWeights:
        parts: dict = {part: self._norm(self._names.of(index, part)) for part in self._norms}
        biases: dict[str, np.ndarray] = {}
        for name, members in self._tensors(index, "bias").items():
            bias = read_floats(self.checkpoint, f"{name}.bias")
            biases |= {part: bias[self._select(part, members, index)] for part in members}
        for name, members in self._tensors(index, "weight").items():
            weight = read_matrix(self.checkpoint, name)
            for part in members:
                rows = self._select(part, members, index)
                taken = weight.take_rows(rows) if isinstance(weight, QuantizedWeight) else weight[rows]
                parts[part] = LinearWeights(taken, biases.get(part), self.checkpoint.where(name))
        return LayerWeights(**parts)

    def _tensors(self, index: int, kind: str) -> dict[str, list[str]]:
        """Return each stored "weight" or "bias" of a layer's products, with the parts that lie in it."""
        found: dict[str, list[str]] = {}
        for part in PROJECTIONS:
            if kind == "weight" or part in self.config.biases:
                found.setdefault(self._names.of(index, part, kind), []).append(part)
        return found

    def _select(self, part: str, members: list[str], index: int) -> slice | np.ndarray:
        """Return the rows of a part, in a tensor that holds all of `members`."""
        start = sum(self._rows[before] for before in members[: members.index(part)])
        stop = start + self._rows[part]
        if not (self.checkpoint.gguf and self._family.interleaved and part in ("q", "k")):
            return slice(start, stop)
        size, turned = self.config.head_size, 2 * len(self.config.ropes[index].frequencies)
        # The file pairs neighbouring rows of a head, and RoPE pairs its halves.
        evens_first = np.r_[0:turned:2, 1:turned:2, turned:size]
        heads = np.arange(start, stop).reshape(-1, size)
        return heads[:, evens_first].ravel()

    def _norm(self, name: str) -> np.ndarray:
        return read_floats(self.checkpoint, f"{name}.weight") + (
            0 if self.checkpoint.gguf else self._family.norm_offset
        )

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
            for name, members in self._tensors(index, "weight").items():
                shapes[name] = sum(self._rows[part] for part in members), columns.get(members[0], c.hidden)
            for name, members in self._tensors(index, "bias").items():
                biases[f"{name}.bias"] = (sum(self._rows[part] for part in members),)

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
