"""What transformers cannot read back from a folder that we write, with 5.27 and compressed-tensors 0.21."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from iron.checkpoints import roles
from iron.errors import CheckpointError

# While it loads these families, transformers asks their linear layers for `.weight`, which packed ones lack.
_NEED_PLAIN_WEIGHTS = re.compile(
    r"falcon(_mamba)?|mamba2?|gpt_bigcode|rwkv|xlstm|recurrent_gemma|nanochat|blt|phi4_multimodal"
    r"|(m|um|long|speech)?t5|switch_transformers|udop|pop2piano|pix2struct|kosmos-2"
    r"|modernbert(-decoder)?|siglip2?(_vision_model)?|dinov2|wav2vec2"
)


def obstacle(layer: str, group: Mapping[str, Any], config: Mapping[str, Any]) -> str | None:
    """Say why transformers could not read a layer that is stored as this entry of config_groups says."""
    family, weights = _family(layer, config), group["weights"]
    if roles.is_conv1d(layer, family):
        return "it reads no quantized Conv1D layer"
    if family in ("llama4", "llama4_text"):
        return "it wants Llama 4's experts quantized and stored apart"
    if "actorder" in weights:
        return "it reads no layer in act-order"
    if ".experts." in layer and not weights["symmetric"]:
        return "it reads no experts with zero points; int8 and fp8 have none"
    if "pack-quantized" in group["format"] and _NEED_PLAIN_WEIGHTS.fullmatch(family):
        return f"it reads the layers of {family} only in fp8 or mxfp8, or if they are skipped"
    return None


def _family(layer: str, config: Mapping[str, Any]) -> str:
    """Each tower of a multimodal model is of a family of its own."""
    tower = config.get("vision_config" if "vision" in layer else "text_config")
    own = tower.get("model_type") if isinstance(tower, dict) else None
    top = str(config.get("model_type"))
    return top if _NEED_PLAIN_WEIGHTS.fullmatch(top) else str(own or top)


def refuse(what: str, why: str, option: str) -> NoReturn:
    raise CheckpointError(
        f"transformers could not read {what} back, since {why}. To save it for iron alone, add {option}"
    )
