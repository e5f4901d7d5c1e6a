"""What a dense checkpoint's matrices are for, as far as their names say. There is no model code to ask."""

import fnmatch
import re
from collections.abc import Collection, Iterable
from typing import Literal

from iron.errors import IronValueError

Role = Literal["linear", "head", "router", "table"]

# Output heads. A tied one has no tensor of its own, so no file shows which of these a model has.
_HEADS = (
    "lm_head",
    "embed_out",
    "proj_out",
    "output_projection",
    "vocab_projector",
    "predictions.decoder",
    "lm_head.decoder",
    "generator_lm_head",
)
_TOP_HEADS = ("decoder", "head", "lm_loss")  # names that mean something else inside a model
_TABLE = re.compile(
    r"(?!.*(proj|_fc|linear|dense|mapping|vision_embed_tokens))\w*(emb|_bias$|_table$|codebook|quer(y|ies)_feat).*"
    r"|bias_values|wte|wpe|shared|w|\w+_tokens?|\w*norm\w*"
)
_ROUTER = re.compile(r"(.*\.)?(\w*router\w*(\.\w+)?|gate(\.wg)?)")
_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")


def role(layer: str) -> Role:
    """Tell what the matrix `layer`.weight is for. A table is looked up, as an embedding is."""
    if layer in _TOP_HEADS or (
        f".{layer}".endswith(tuple(f".{head}" for head in _HEADS)) and not _in_block(layer)
    ):
        return "head"
    leaf = next((part for part in reversed(layer.split(".")) if not part.isdigit()), "")
    if _TABLE.fullmatch(leaf.lower()):
        return "table"
    return "router" if _ROUTER.fullmatch(layer) else "linear"


def head_names(layers: Collection[str]) -> tuple[str, ...]:
    """Return what transformers may call the head of a model with these matrices."""
    usual = "model.embed_tokens" in layers or any(role(layer) == "head" for layer in layers)
    return ("lm_head",) if usual else (*_HEADS, *_TOP_HEADS)


def _in_block(layer: str) -> bool:
    return any(part.isdigit() for part in layer.split("."))


def is_conv1d(layer: str, model_type: str) -> bool:
    """Tell whether the layer stores its matrix as [in, out]."""
    return model_type in _CONV1D_MODELS and layer.rpartition(".")[2] in _CONV1D_LAYERS


def skipped(layers: Collection[str], patterns: Iterable[str]) -> set[str]:
    """Return the layers in any module whose name ends in one of the glob patterns."""
    found: set[str] = set()
    for pattern in patterns:
        matches = {layer for layer in layers if fnmatch.fnmatchcase(f".{layer}.", f"*.{pattern}.*")}
        if not matches:
            raise IronValueError(f"skip names {pattern!r}, but no module's name ends that way")
        found |= matches
    return found
