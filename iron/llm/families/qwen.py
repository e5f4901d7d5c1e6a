"""Qwen2 has biases on q, k and v, and Qwen3 normalizes their heads. Upper layers may have a window."""

from iron.llm.config import Config, ModelSettings, Windows
from iron.llm.family import Family
from iron.llm.layers import MLP, BlockFunction, NormedAttention, PreNormBlock
from iron.llm.parts import ModelParts

_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}


class Qwen2(Family):
    model_types = ("qwen2",)
    architectures = ("qwen2",)
    defaults = _DEFAULTS

    def configure(self, settings: ModelSettings) -> Config:
        biases = settings.biases() - {"o"} | {"q", "k", "v"}
        return settings.config(biases=biases, windows=_upper_windows(settings))


class Qwen3(Family):
    model_types = ("qwen3",)
    architectures = ("qwen3",)
    defaults = _DEFAULTS | {"head_dim": 128}

    def configure(self, settings: ModelSettings) -> Config:
        return settings.config(windows=_upper_windows(settings))

    def block(self, parts: ModelParts) -> BlockFunction:
        return PreNormBlock(parts, NormedAttention(parts), MLP(parts))


def _upper_windows(settings: ModelSettings) -> Windows:
    if settings.is_gguf:
        return settings.no_windows()
    first = settings.integer("max_window_layers", None, 28)
    windows = settings.windows([layer >= first for layer in range(settings.layers)])
    return windows if settings.flag("use_sliding_window", None, False) else (None,) * settings.layers
