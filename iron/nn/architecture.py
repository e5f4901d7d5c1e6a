"""Which transformers class a checkpoint is loaded as, and which of its tensors that class does without."""

import json
import os
import re
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from iron.checkpoints import Checkpoint
from iron.checkpoints.files import read_object
from iron.checkpoints.side_files import model_settings
from iron.errors import CheckpointError

# While it builds a model, transformers changes torch's default dtype and patches its own classes.
BUILDING = threading.RLock()

_COUNT = re.compile(r"(num|n)_(\w+_)?layers?|(en|de)coder_layers")
_TOWER = re.compile(r"(.*\.)?(\w*(vision|visual|audio)\w*|multi_modal_projector)\.")
_PRETRAINING = re.compile(r"(.*\.)?(pooler|cls|lm_head|quantizer|project_(q|hid))\.")


def read_config(checkpoint: Checkpoint) -> Any:
    """Read transformers' own config, less the settings that would make it look for a quantizer."""
    if checkpoint.gguf:
        raise CheckpointError(
            f"{checkpoint.gguf} is a GGUF file, but a transformers model needs a folder of safetensors"
        )
    file = checkpoint.folder / "config.json"
    if not os.path.lexists(file):
        raise CheckpointError(f"{file} is missing, and a model cannot be built without it")
    _check_model_type(checkpoint.config, str(file))
    _check_counts(checkpoint, checkpoint.config)
    # transformers reads only plain UTF-8, so it gets a copy. That has our keys, in snake case, and also the
    # file's own, since a few models have capitals in theirs.
    with BUILDING, tempfile.TemporaryDirectory(prefix="iron-config-") as folder:
        Path(folder, "config.json").write_text(json.dumps(checkpoint.config | read_object(file)))
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # A bad value can fail anywhere in its checks.
            raise CheckpointError(f"{file}: transformers cannot build this model: {error}") from error
    for owner in (config, config.get_text_config()):
        for section in ("quantization_config", "compression_config"):
            vars(owner).pop(section, None)
        if "flash" in str(owner._attn_implementation):  # its author's GPU
            owner._attn_implementation = None
    return config


def _check_model_type(config: dict[str, Any], file: str) -> None:
    kind = config.get("model_type")
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        return
    if "auto_map" in config:
        raise CheckpointError(
            f"{file}: model type {kind!r} needs remote code, shipped with the checkpoint, which we never "
            "run; in Python, load it densely with transformers and use iron.nn.quantize_model"
        )
    if kind is None:
        raise CheckpointError(f"{file}: model_type is missing")
    raise CheckpointError(
        f"{file}: model_type {kind!r} is unknown to transformers {transformers.__version__}"
    )


def _check_counts(checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    """transformers would build every layer before any is missed. A few models share theirs."""
    for key, value in config.items():
        if isinstance(value, dict):
            _check_counts(checkpoint, value)
        elif _COUNT.fullmatch(key) and isinstance(value, int) and value > len(checkpoint.tensor_names) + 1024:
            raise CheckpointError(
                f"{checkpoint.folder / 'config.json'}: {key} is {value:,}, but the model has only "
                f"{len(checkpoint.tensor_names)} tensors"
            )


def skeleton(checkpoint: Checkpoint, config: Any, dtype: torch.dtype) -> Any:
    """Build the model on the meta device, where its weights take no memory."""
    with BUILDING:
        make = _maker(checkpoint, config)
        try:
            with torch.device("meta"):
                return make(config, dtype=dtype)
        except Exception as error:  # a bad value can fail anywhere in a model's constructor
            file = checkpoint.folder / "config.json"
            raise CheckpointError(f"{file}: transformers cannot build this model: {error}") from error


def _maker(checkpoint: Checkpoint, config: Any) -> Callable[..., Any]:
    """Take the config's architecture. A decoder is its causal LM, even if it was saved with more or less."""
    kind, named = type(config), _named_class(checkpoint, config)
    is_decoder = (
        kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and not config.is_encoder_decoder
        and (kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_decoder", False))
    )
    if named:
        is_bare = named is transformers.MODEL_MAPPING.get(kind, None)
        has_head = getattr(config, "tie_word_embeddings", False) or any(
            name.startswith("lm_head.") for name in checkpoint.tensor_names
        )
        if not (is_decoder and (named.can_generate() or (is_bare and has_head))):
            return named._from_config
    auto = transformers.AutoModel
    if is_decoder:
        auto = transformers.AutoModelForCausalLM
    elif kind in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        auto = transformers.AutoModelForSpeechSeq2Seq
    elif kind in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        auto = transformers.AutoModelForSeq2SeqLM
    elif kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    return lambda config, dtype: auto.from_config(config, dtype=dtype, trust_remote_code=False)


def _named_class(checkpoint: Checkpoint, config: Any) -> Any:
    """Old configs name classes that have since been renamed."""
    for name in model_settings(checkpoint).strings("architectures"):
        found = getattr(transformers, name, None) if name[:1].isupper() else None
        if isinstance(found, type) and getattr(found, "config_class", None) is type(config):
            return found
    return None


def is_spare(config: Any, model: Any, name: str) -> bool:
    """Tell whether a tensor with no place in `model` belongs to a part that its class leaves out."""
    if type(model.config) is not type(config) and _TOWER.match(name):  # the text model of a multimodal one
        return True
    return not model.can_generate() and bool(_PRETRAINING.match(name))
