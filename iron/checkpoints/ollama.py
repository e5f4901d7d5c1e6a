"""The metadata of Ollama's GGUF files, in the keys that llama.cpp writes.

Ollama has a converter of its own. It spells some keys differently, and leaves others for its engine to know.
"""

from collections.abc import Iterable
from typing import Any

from iron.checkpoints.settings import Settings

_SPELLINGS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "attention.head_dim": "attention.key_length",
}
# llama.cpp's converter writes none of these.
_GEMMA_SIGNS = (
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "gemma3.mm.tokens_per_image",
    "gemma3.vision.block_count",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
_GEMMA_EPS = "gemma3.attention.layer_norm_rms_epsilon"
_SCALED_GEMMA_LAYERS = (34, 48, 62)  # the 4B, 12B and 27B models
_SCALED_GEMMA_CONTEXT = 131072


def translated(metadata: Settings, tensor_names: Iterable[str]) -> Settings:
    """Return the metadata as llama.cpp would have it. A file of its own comes back unchanged."""
    family, values = metadata.word("general.architecture"), dict(metadata.values)
    if family == "llama" and "llama.attention.head_dim" in values:
        # Ollama writes hidden / heads here, even where a head has another size.
        values["llama.rope.dimension_count"] = values["llama.attention.head_dim"]
    for theirs, usual in _SPELLINGS.items():
        if f"{family}.{theirs}" in values:
            values.setdefault(f"{family}.{usual}", values.pop(f"{family}.{theirs}"))
    if family == "gemma3" and _is_ollamas_gemma(metadata, tensor_names):
        _complete_gemma(values, metadata)
    return Settings(values, metadata.file)


def _is_ollamas_gemma(metadata: Settings, tensor_names: Iterable[str]) -> bool:
    has_vision = any(name.startswith(("v.", "mm.")) for name in tensor_names)
    has_sign = any(key in metadata.values for key in _GEMMA_SIGNS)
    return has_vision or has_sign or _GEMMA_EPS not in metadata.values


def _complete_gemma(values: dict[str, Any], metadata: Settings) -> None:
    """Make the corrections that Ollama makes when it loads its own files."""
    values.setdefault(_GEMMA_EPS, 1e-6)
    values.setdefault("tokenizer.chat_template", "gemma")
    context = metadata.integer("gemma3.context_length", 0)
    if context >= _SCALED_GEMMA_CONTEXT or metadata.integer("gemma3.block_count", 0) in _SCALED_GEMMA_LAYERS:
        values.setdefault("gemma3.rope.scaling.factor", 8)
    # Gemma 3 has no soft-capping, but the 1B file kept Gemma 2's. Models that do have it have no window.
    has_window = metadata.integer("gemma3.attention.sliding_window", context) < context
    if has_window and values.get("gemma3.final_logit_softcapping") == 30:
        del values["gemma3.final_logit_softcapping"]
