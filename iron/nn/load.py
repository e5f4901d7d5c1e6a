"""load_model: a transformers model whose quantized layers are `iron.nn.Linear`."""

import os
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from iron.checkpoints import Checkpoint, load_weights
from iron.checkpoints.files import blaming
from iron.checkpoints.side_files import check_no_adapter
from iron.errors import CheckpointError, IronWarning
from iron.formats import QuantizedWeight
from iron.nn import activation_scales, surgery
from iron.nn.blueprint import Blueprint, listing
from iron.nn.fusion import WeightAndBias, pack_layers
from iron.nn.linear import Linear
from iron.nn.overflow import warn_of_overflow
from iron.nn.quantize import Recipe, patterns, quantize_modules
from iron.nn.stack import Matmuls, Projection
from iron.nn.stored import check_quantize_options, model_dtype, stored_bias
from iron.tensors import as_dtype, as_numpy, to_torch

_CACHE_SCALES = ("k_scale", "v_scale", "kv_scale", "q_scale", "k_zero_point", "v_zero_point", "q_zero_point")


def load_model(
    folder_or_hub_id: str | os.PathLike[str] | Checkpoint,
    backend: str | None = None,
    *,
    target: str | None = None,
    activations: str | None = None,
    dtype: Any = None,
    quantize: str | None = None,
    group_size: int = 32,
    lm_head: bool = False,
    skip: str | Iterable[str] = (),
    fuse: bool = True,
    strict: bool = True,
    revision: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Any:
    """Load a model of the config's architecture, for inference, never holding all its dense weights.

    `quantize` names a scheme for a dense checkpoint, with `group_size`, `lm_head` and `skip` as in
    `quantize_model`. `strict=False` lets through weights that the model has no place for.
    `progress(done, total)` is called as layers are packed.
    """
    matmuls = Matmuls(activations, backend, target)
    recipe = None if quantize is None else Recipe(quantize, group_size, lm_head, patterns(skip))
    check_quantize_options(quantize, group_size, lm_head, skip)
    checkpoint = folder_or_hub_id
    if not isinstance(checkpoint, Checkpoint):
        checkpoint = load_weights(checkpoint, revision=revision)
    check_no_adapter(checkpoint)
    if recipe and checkpoint:
        raise CheckpointError(
            f"{checkpoint.folder} is quantized already, so it cannot be quantized to {quantize}"
        )

    blueprint = Blueprint(checkpoint, getattr(torch, model_dtype(checkpoint, dtype).name), apart=bool(recipe))
    if recipe:
        places = _dense_places(checkpoint, blueprint, recipe)
    else:
        places = _quantized_places(checkpoint, blueprint)
    model, unused = blueprint.build(_tensors(checkpoint, blueprint, places))
    _check_unused(checkpoint, model, activation_scales.attach(model, checkpoint, unused), strict)
    modules = {layer: model.get_submodule(place) for layer, place in places.items()}

    def read(layer: str) -> WeightAndBias:
        module = modules[layer]
        if recipe:
            dense = checkpoint.tensor(f"{layer}.weight")
            _check_shape(checkpoint, layer, dense.shape, module.weight.shape)
            if surgery.is_transposed(module):
                dense = dense.T
            with blaming(checkpoint.where(layer)):
                weight = QuantizedWeight.quantize(dense, recipe.scheme, recipe.group_size)
        else:
            weight = checkpoint[layer]
        bias = stored_bias(checkpoint, layer, weight.shape[0])
        if bias is None and module.bias is not None:  # tied to a tensor that is stored under another name
            bias = as_numpy(module.bias, "bias")
        return WeightAndBias(weight, bias)

    layers: dict[torch.nn.Module, Linear] = {}
    for names, stack in pack_layers(places, read, matmuls, fuse):
        for member, name in enumerate(names):
            module = modules[name]
            layers[module] = Linear.from_projection(Projection(stack, member), surgery.dtype_of(module))
        if progress:
            progress(len(layers), len(places))
    surgery.replace(model, layers | _tied_layers(checkpoint, model, layers))
    if recipe:  # what is left has no tensor of its own: it is tied, or cut from a larger one
        quantize_modules(model, recipe.select(model), recipe, matmuls, fuse)
    if blueprint.dtype == torch.float16:
        model.register_forward_hook(warn_of_overflow)
    return model


def _quantized_places(checkpoint: Checkpoint, blueprint: Blueprint) -> dict[str, str]:
    """Find the module of each quantized layer that transformers uses as a linear layer of its own."""
    places = {}
    for layer in checkpoint:
        name, converted = blueprint.destination(f"{layer}.weight")
        if name is None:
            continue
        place = name.rpartition(".")[0]
        module = blueprint.skeleton.get_submodule(place)
        if converted or not surgery.is_linear(module):
            continue
        expected = module.weight.shape[::-1] if surgery.is_transposed(module) else module.weight.shape
        _check_shape(checkpoint, layer, checkpoint.describe(layer).shape, expected)
        places[layer] = place
    return places


def _dense_places(checkpoint: Checkpoint, blueprint: Blueprint, recipe: Recipe) -> dict[str, str]:
    """Find the module of each dense layer that can be quantized straight from the file."""
    wanted = {f"{place}.weight": place for place in recipe.select(blueprint.skeleton)}
    for tied in blueprint.skeleton.all_tied_weights_keys.items():
        for name in tied:
            wanted.pop(name, None)
    places = {}
    for key in checkpoint.dense_names:
        name, converted = blueprint.destination(key)
        if name in wanted and not converted and key.endswith(".weight"):
            places[key.removesuffix(".weight")] = wanted[name]
    return places


def _tensors(checkpoint: Checkpoint, blueprint: Blueprint, places: dict[str, str]) -> dict[str, torch.Tensor]:
    """transformers loads the dense tensors, and for each layer of ours a blank that takes no memory."""
    zero = torch.zeros((), dtype=blueprint.dtype)
    tensors = _unplaced(checkpoint, blueprint, [layer for layer in checkpoint if layer not in places])
    left_out = set()
    for layer, place in places.items():
        module = blueprint.skeleton.get_submodule(place)
        tensors[f"{layer}.weight"] = zero.expand(module.weight.shape)
        if module.bias is None:  # AutoGPTQ stores a bias for every layer
            left_out.add(f"{layer}.bias")
    for key in checkpoint.dense_names:
        if key in tensors or key in left_out or blueprint.is_spare(key):
            continue
        array = checkpoint.tensor(key)
        if array.dtype.itemsize == 1 and array.ndim >= 2 and array.dtype != bool:
            _refuse_codes(checkpoint, blueprint, key)
        tensors[key] = to_torch(array)
    return tensors


def _unplaced(checkpoint: Checkpoint, blueprint: Blueprint, layers: list[str]) -> dict[str, torch.Tensor]:
    """Quantized routers, embeddings and the like become dense. A stray one is only a name."""
    tensors, rearranged = {}, []
    for layer in layers:
        name, converted = blueprint.destination(key := f"{layer}.weight")
        if name is not None:
            dtype = blueprint.skeleton.get_parameter_or_buffer(name).dtype
            tensors[key] = to_torch(checkpoint[layer].dequantize(as_dtype(dtype)))
            if converted:
                rearranged.append(layer)
        elif not blueprint.is_spare(key):
            tensors[key] = torch.zeros(())
    if rearranged:
        warnings.warn(
            f"{checkpoint.folder}: transformers joins or splits {listing(rearranged)}, so they run dense",
            IronWarning,
            stacklevel=4,
        )
    return tensors


def _tied_layers(
    checkpoint: Checkpoint, model: torch.nn.Module, layers: dict[torch.nn.Module, Linear]
) -> dict[torch.nn.Module, Linear]:
    """A module that transformers tied to a blank shares its layer, since no blank may pass for a weight."""
    owners = {id(module.weight): module for module in layers}
    tied = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner, module = owners.get(id(parameter)), model.get_submodule(name.rpartition(".")[0])
        if owner is None or module in layers:
            continue
        if not surgery.is_linear(module) or module.bias is not owner.bias:
            raise CheckpointError(
                f"{checkpoint.folder} lacks {name}, which cannot be tied to a quantized layer"
            )
        tied[module] = layers[owner]
    return tied


def _refuse_codes(checkpoint: Checkpoint, blueprint: Blueprint, key: str) -> None:
    """Codes that are no linear layer, such as stacked experts, would load as if they were values."""
    name, _ = blueprint.destination(key.removesuffix("_blocks"))
    if name is not None and blueprint.skeleton.get_parameter_or_buffer(name).requires_grad:
        raise CheckpointError(f"{checkpoint.folder}: {key} is quantized, but is not a linear layer's weight")


def _check_shape(checkpoint: Checkpoint, layer: str, stored: Iterable[int], expected: Iterable[int]) -> None:
    if list(stored) != list(expected):
        raise CheckpointError(
            f"{checkpoint.folder}: {layer} has shape {list(stored)}, "
            f"but config.json calls for {list(expected)}"
        )


def _check_unused(checkpoint: Checkpoint, model: Any, unused: Collection[str], strict: bool) -> None:
    """A stray weight means that the config describes another model. Old checkpoints also hold stray masks."""
    unused = [name for name in unused if name.rpartition(".")[2] not in _CACHE_SCALES]
    if not unused:
        return
    weights = [name for name in unused if name.endswith((".weight", ".scales"))]
    message = f"{checkpoint.folder}: {type(model).__name__} has no place for {listing(weights or unused)}"
    if strict and weights:
        error = CheckpointError(f"{message}; check the architecture and the sizes in config.json")
        # Commands have no such option, and show no notes.
        error.add_note("If the model does not need them, strict=False leaves them out.")
        raise error
    warnings.warn(f"{message}; leaving them out", IronWarning, stacklevel=3)
