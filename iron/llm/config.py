"""A decoder's settings, whatever they were read from, and the families as rows of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from iron.llm.rope import Rope


@dataclass(frozen=True)
class Config:
    family: str
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    activation: str  # as GLU names it: "silu", or "gelu" in its tanh form
    biases: frozenset[str]  # which of q, k, v, o, gate, up and down have one
    qk_norm: bool  # an RMSNorm on each head of q and k, before RoPE
    sandwich_norms: bool  # an RMSNorm on the results of attention and the MLP, before they are added
    embedding_scale: float
    attention_scale: float
    tied_head: bool
    context: int
    windows: tuple[int | None, ...] = field(repr=False)  # for each layer; a token counts in its own window
    ropes: tuple[Rope, ...] = field(repr=False)  # for each layer


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any]  # transformers', for the keys that a config.json may leave out
    windows: str = "none"  # which layers have one: "all", "upper", or all but every nth, "pattern"
    biases: tuple[str, ...] = ()
    activation: str = "silu"
    qk_norm: bool = False
    sandwich_norms: bool = False
    scaled_embedding: bool = False  # by the root of the hidden size
    norm_offset: float = 0  # added to the norm weights of safetensors; GGUF's have it already
    fused: bool = False  # q, k and v are one tensor, and so are gate and up
    partial_rope: bool = False
    interleaved: bool = False  # in GGUF, RoPE pairs neighbouring rows of q and k


_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_PHI3 = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_GEMMA3 = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}

# By config.json's model_type, which is GGUF's general.architecture too. There Mistral is a llama.
FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}, interleaved=True),
    "mistral": Family(_MISTRAL, "all", interleaved=True),
    "qwen2": Family(_QWEN, "upper", biases=("q", "k", "v")),
    "qwen3": Family(_QWEN | {"head_dim": 128}, "upper", qk_norm=True),
    "gemma3": Family(
        _GEMMA3,
        "pattern",
        activation="gelu",
        qk_norm=True,
        sandwich_norms=True,
        scaled_embedding=True,
        norm_offset=1,
    ),
    "phi3": Family(_PHI3, "all", fused=True, partial_rope=True),
}
