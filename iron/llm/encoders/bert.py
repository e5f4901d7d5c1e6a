"""BERT, and RoBERTa, which differs only in how it numbers positions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from iron.checkpoints import Checkpoint, side_files
from iron.llm.config import MAX_LAYERS, refuse_unread, size, unsupported, watched
from iron.llm.json_config import HARMLESS, NEUTRAL
from iron.llm.packing import PackedLinear
from iron.llm.rope import positive
from iron.llm.weights import Tensors
from iron.operators import GELU, Attention, LayerNorm
from iron.program import Array

MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")

_IS_APPROXIMATE = {"gelu": False, "gelu_python": False, "gelu_new": True, "gelu_pytorch_tanh": True}
_HARMLESS_SETTINGS = rf"{HARMLESS} | directionality | pooler_.* | sbert_ce_.* | sentence_transformers"
# These are the heads of other tasks, and a table of 0, 1, 2 and so on.
HARMLESS_TENSORS = (
    r"(\w+\.)?(pooler|cls|lm_head|classifier|qa_outputs)\..* | .*embeddings\.(position|token_type)_ids"
)


class BertConfig(NamedTuple):
    family: str
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    positions: int
    token_types: int
    eps: float
    approximates_gelu: bool
    padding: int | None  # RoBERTa counts positions from after this token's number, and skips the token.

    @property
    def context(self) -> int:
        return self.positions if self.padding is None else self.positions - self.padding - 1


def read_bert_config(checkpoint: Checkpoint) -> BertConfig:
    stored = side_files.model_settings(checkpoint)
    settings, family = watched(stored.values, stored.file), stored.word("model_type")
    activation = settings.word("hidden_act", "gelu")
    if activation not in _IS_APPROXIMATE:
        unsupported(settings, "hidden_act", activation)
    if settings.flag("is_decoder", False):
        unsupported(settings, "is_decoder", True)
    config = BertConfig(
        family=family,
        vocabulary=size(settings, "vocab_size"),
        hidden=size(settings, "hidden_size", 768),
        intermediate=size(settings, "intermediate_size", 3072),
        layers=size(settings, "num_hidden_layers", 12, MAX_LAYERS),
        heads=size(settings, "num_attention_heads", 12),
        positions=size(settings, "max_position_embeddings", 512),
        token_types=size(settings, "type_vocab_size", 2),
        eps=positive(settings, "layer_norm_eps", 1e-12),
        approximates_gelu=_IS_APPROXIMATE[activation],
        padding=None if family == "bert" else settings.integer("pad_token_id", 1),
    )
    if config.hidden % config.heads:
        settings.refuse(f"{config.heads} attention heads cannot share {config.hidden} values evenly")
    if not 0 < config.context <= config.positions:
        settings.refuse(
            f"pad_token_id is {config.padding}, which leaves none of {config.positions} positions"
        )
    neutral = NEUTRAL | {"position_embedding_type": "absolute"}
    refuse_unread(settings, f"{_HARMLESS_SETTINGS} | tie_word_embeddings", neutral)
    return config


class _BertNorm:
    def __init__(self, tensors: Tensors, name: str, config: BertConfig) -> None:
        is_old = tensors.has(f"{name}.gamma")  # The first checkpoints have TensorFlow's names.
        parts = ("gamma", "beta") if is_old else ("weight", "bias")
        self.weight, self.bias = (tensors.floats(f"{name}.{part}", (config.hidden,)) for part in parts)
        self.op = tensors.operator(LayerNorm, config.eps)

    def __call__(self, x: Array, residual: Array) -> Array:
        return self.op(x, self.weight, self.bias, residual=residual)[0]


class _Layer:
    def __init__(self, tensors: Tensors, name: str, config: BertConfig) -> None:
        def linear(rows: int, columns: int, *parts: str) -> PackedLinear:
            matrices = (tensors.matrix(f"{name}.{part}", rows, columns, has_bias=True) for part in parts)
            return tensors.pack(*matrices)

        hidden, self.heads = config.hidden, config.heads
        self.qkv = linear(
            hidden, hidden, "attention.self.query", "attention.self.key", "attention.self.value"
        )
        self.attention = tensors.operator(Attention, causal=False)
        self.o = linear(hidden, hidden, "attention.output.dense")
        self.attention_norm = _BertNorm(tensors, f"{name}.attention.output.LayerNorm", config)
        self.up = linear(config.intermediate, hidden, "intermediate.dense")
        self.gelu = tensors.operator(GELU, approximate=config.approximates_gelu)
        self.down = linear(hidden, config.intermediate, "output.dense")
        self.mlp_norm = _BertNorm(tensors, f"{name}.output.LayerNorm", config)

    def __call__(self, h: Array, lengths: Array) -> Array:
        q, k, v = (each.reshape(len(h), self.heads, -1) for each in self.qkv(h))
        mixed = self.attention(q, k, v, lengths=lengths).reshape(h.shape)
        h = self.attention_norm(self.o(mixed)[0], h)
        return self.mlp_norm(self.down(self.gelu(*self.up(h)))[0], h)


class Bert:
    def __init__(self, config: BertConfig, tensors: Tensors) -> None:
        self.config = config
        last = "embeddings.word_embeddings.weight"
        root = next((root for root in ("bert.", "roberta.") if tensors.has(root + last)), "")
        self.words = tensors.table(f"{root}embeddings.word_embeddings", (config.vocabulary, config.hidden))
        places = tensors.floats(
            f"{root}embeddings.position_embeddings.weight", (config.positions, config.hidden)
        )
        types = tensors.floats(
            f"{root}embeddings.token_type_embeddings.weight", (config.token_types, config.hidden)
        )
        self.places = places + types[0]  # A single text is all of the first type.
        self.norm = _BertNorm(tensors, f"{root}embeddings.LayerNorm", config)
        self.layers = tensors.layers(
            config.layers, lambda i: _Layer(tensors, f"{root}encoder.layer.{i}", config)
        )

    def inputs(self, texts: Sequence[Sequence[int]]) -> list[np.ndarray]:
        words = self.words([token for ids in texts for token in ids])
        return [words, self.places[np.concatenate([self._positions(ids) for ids in texts])]]

    def __call__(self, inputs: Sequence[Array], lengths: Array) -> Array:
        h = self.norm(*inputs)
        for layer in self.layers:
            h = layer(h, lengths)
        return h

    def _positions(self, ids: Sequence[int]) -> np.ndarray:
        if self.config.padding is None:
            return np.arange(len(ids))
        counts = np.not_equal(ids, self.config.padding)
        return self.config.padding + np.where(counts, np.cumsum(counts), 0)
