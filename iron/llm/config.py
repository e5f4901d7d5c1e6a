"""A decoder's settings, the families as rows of them, and the checks that both readers of them share.

A key that no reader has asked for is refused, unless it is known to be harmless.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from iron.checkpoints.files import brief, warn
from iron.checkpoints.settings import Settings
from iron.errors import UnsupportedModelError, UnsupportedSettingError
from iron.formats.checks import either
from iron.llm.rope import Rope

MAX_LAYERS = 1 << 12
MAX_HEAD_SIZE = 1 << 12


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
    causal: bool = True  # if not, a window reaches as far ahead as it does back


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


class _Watched(dict[str, Any]):
    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


def watched(values: Mapping[str, Any], file: Path) -> Settings:
    return Settings(_Watched(values), file)


def refuse_unread(settings: Settings, harmless: str, neutral: Mapping[str, Any]) -> None:
    """`harmless` is a pattern of keys that never matter; `neutral` has the value at which a key does not."""
    assert isinstance(settings.values, _Watched)
    for key, value in settings.values.items():
        known = key in settings.values.read or re.fullmatch(harmless, key, re.VERBOSE)
        if not known and value is not None and value != neutral.get(key):
            unsupported(settings, key, value)


def pass_over(settings: Settings, key: str, oracle: str) -> None:
    """Warn of a factor that the program which the file was made for does not apply either."""
    if settings.get(key, 1) != 1:
        warn(f"{settings.file}: {key} is {brief(settings.get(key))}, which is ignored, as it is in {oracle}")


def unsupported(settings: Settings, key: str, value: object) -> NoReturn:
    raise UnsupportedSettingError(
        f"{settings.file}: {key} is {brief(value)}, which iron.llm does not implement, and which may change "
        "the model's results"
    )


def find_family(settings: Settings, key: str, name: str) -> Family:
    if name not in FAMILIES:
        given = f"is {brief(name)}" if name else "is missing"
        raise UnsupportedModelError(
            f"{settings.file}: {key} {given}, but iron.llm runs only {either(list(FAMILIES))}"
        )
    return FAMILIES[name]


def size(settings: Settings, key: str, default: int | None = None, most: int = 1 << 40) -> int:
    value = settings.integer(key, default)
    return value if 1 <= value <= most else settings.refuse(f"{key} must be in 1..{most:,}, but is {value}")


def check_heads(settings: Settings, heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        settings.refuse(f"{heads} attention heads cannot share {kv_heads} key and value heads evenly")


def check_rope(settings: Settings, base: float, turned: int, head_size: int) -> None:
    if base <= 1:
        settings.refuse(f"RoPE's base must be above 1, but is {base:g}")
    if turned % 2 or not 0 < turned <= head_size:
        settings.refuse(f"RoPE must turn an even number of a head's {head_size} values, but turns {turned}")
