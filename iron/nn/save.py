"""`save_pretrained` for a transformers model that has `iron.nn.Linear` layers."""

import copy
import json
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.core_model_loading import revert_weight_conversion

from iron.checkpoints import portability
from iron.checkpoints.companions import copy_companions
from iron.checkpoints.files import read_object, warn
from iron.checkpoints.staging import Destination
from iron.checkpoints.writer import can_store, write_model
from iron.errors import IronTypeError, IronValueError
from iron.formats import SCHEME_TABLE, QuantizedWeight
from iron.nn import experts, source
from iron.nn.activation_scales import ScaledActivation
from iron.nn.linear import Linear
from iron.tensors import as_numpy

# transformers' keywords that change nothing here: there is always one safetensors file.
_HARMLESS = ("safe_serialization", "max_shard_size", "save_original_format")
_IRON_ONLY = "iron_only=True"


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    iron_only: bool = False,
    **options: Any,
) -> None:
    if unknown := sorted(options.keys() - _HARMLESS):
        raise IronTypeError(f"save_pretrained of a model with iron.nn.Linear does not take {unknown[0]}")
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, module in modules.items():
        if isinstance(module, ScaledActivation) and not iron_only:
            portability.refuse(name, "it does not apply AWQ's activation scales", _IRON_ONLY)
    ours = {name: module for name, module in modules.items() if isinstance(module, Linear)}
    packed = {name: each for name, each in ours.items() if _can_store(name, each)}
    names = _StoredNames(model)

    dense: dict[str, Callable[[], np.ndarray]] = {
        name: partial(as_numpy, tensor, name) for name, tensor in names.revert(_dense_tensors(model)).items()
    }
    for name, layer in ours.items():
        if (bias := layer.bias) is not None:
            dense[f"{names.of(name)}.bias"] = partial(as_numpy, bias, name)
        if name not in packed:
            dense[f"{names.of(name)}.weight"] = partial(_dequantized, layer)
    layers = {names.of(name): partial(_weight, layer) for name, layer in packed.items()}
    ignore = [name for name, each in modules.items() if isinstance(each, torch.nn.Linear)]
    ignore += ours.keys() - packed.keys()

    origin, source_files = source.recall(model)
    destination = Destination(
        save_directory, overwrite, "overwrite=True", source_files, keeps_fresh_tokenizer=True
    )
    if model.name_or_path and not source_files:
        _check_replaces_no_dense_model(destination, model.name_or_path)
    with destination.staged() as folder:
        if origin:
            copy_companions(origin, folder)
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")
        write_model(folder, _config(model), dense, layers, ignore, iron_only, _IRON_ONLY)


def _check_replaces_no_dense_model(destination: Destination, source_name: str) -> None:
    """The model's own files were not found, so any dense model may be the one that it was made from."""
    config = destination.folder / "config.json"
    destination.check()
    if config.exists() and "quantization_config" not in read_object(config):
        raise IronValueError(
            f"{destination.folder} holds a dense model, which would be lost, and may be the {source_name} "
            "that this one is made from; name a new folder"
        )


def _can_store(name: str, layer: Linear) -> bool:
    if not can_store(SCHEME_TABLE[layer.scheme], layer.in_features):
        warn(
            f"{name} is saved dense: compressed-tensors has no {layer.scheme} for {layer.in_features} inputs"
        )
        return False
    if layer.projection.stack.scalings[layer.projection.member] is None:
        raise IronValueError(
            f"{name} comes from a pickle that lacks its original scales; load or quantize the model again"
        )
    return True


def _weight(layer: Linear) -> QuantizedWeight:
    stack, member = layer.projection
    scaling = stack.scalings[member]
    assert scaling is not None
    return scaling.weight(stack.op.unpack(stack.packed)[0][stack.rows[member]])


def _dequantized(layer: Linear) -> np.ndarray:
    return as_numpy(layer.dequantize(), "weight")


def _dense_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Tensors that are tied get one name, as transformers saves them."""
    tensors = {name: each for name, each in model.state_dict().items() if isinstance(each, torch.Tensor)}
    for tied, owner in model.all_tied_weights_keys.items():
        if {tied, owner} <= tensors.keys() and tensors[tied].data_ptr() == tensors[owner].data_ptr():
            del tensors[tied]
    return tensors


def _config(model: Any) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    if isinstance(model.get_output_embeddings(), Linear) and not config.is_encoder_decoder:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return json.loads(config.to_json_string())


class _StoredNames:
    """transformers renames and stacks tensors as it loads them, and checkpoints keep the original form."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._experts = {
            f"{path}.{name}": stored
            for path, module in model.named_modules()
            if isinstance(module, experts.Experts)
            for name, stored in module.stored_names.items()
        }

    def revert(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        apart = {self._experts[name]: tensors.pop(name) for name in tensors.keys() & self._experts.keys()}
        return revert_weight_conversion(self._model, tensors) | apart

    def of(self, layer: str) -> str:
        """A layer that the original form joins with others, or splits, keeps the model's name."""
        name, probe = f"{layer}.weight", torch.zeros(1, 1)
        if name in self._experts:
            return self._experts[name].removesuffix(".weight")
        try:
            ((stored, tensor),) = revert_weight_conversion(self._model, {name: probe}).items()
        except Exception:  # a conversion that wants the real tensor, or its siblings
            return layer
        return stored.removesuffix(".weight") if tensor is probe else layer
