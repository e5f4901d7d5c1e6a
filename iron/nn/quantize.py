"""Quantizing the linear layers of a dense model."""

import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from iron.errors import IronTypeError, IronValueError
from iron.formats import QuantizedWeight
from iron.nn import surgery
from iron.nn.fusion import WeightAndBias, pack_layers
from iron.nn.linear import Linear
from iron.nn.stack import Matmuls, Projection
from iron.tensors import as_numpy

_AnyModule = TypeVar("_AnyModule", bound=torch.nn.Module)


@dataclass(frozen=True)
class Recipe:
    """Says which layers to quantize, and to what."""

    scheme: str
    group_size: int
    lm_head: bool
    skip: tuple[str, ...]

    def __post_init__(self) -> None:
        # Refuses a bad scheme or group size before any work is done.
        QuantizedWeight.quantize(np.zeros((1, 1), np.float32), self.scheme, self.group_size)

    def select(self, model: torch.nn.Module) -> dict[str, torch.nn.Module]:
        modules = dict(model.named_modules())
        kept = set() if self.lm_head else surgery.output_heads(model)
        for pattern in self.skip:
            matches = [modules[name] for name in modules if fnmatch.fnmatchcase(f".{name}", f"*.{pattern}")]
            if not matches:
                raise IronValueError(f"skip names {pattern!r}, but no module's name ends that way")
            kept.update(inner for match in matches for inner in match.modules())
        return {name: each for name, each in modules.items() if each not in kept and surgery.is_linear(each)}

    def quantize(self, name: str, dense: np.ndarray) -> QuantizedWeight:
        try:
            return QuantizedWeight.quantize(dense, self.scheme, self.group_size)
        except (IronValueError, IronTypeError) as error:
            raise type(error)(f"layer {name}: {error}") from None


def patterns(skip: str | Iterable[str]) -> tuple[str, ...]:
    return (skip,) if isinstance(skip, str) else tuple(skip)


def quantize_model(
    model: _AnyModule,
    scheme: str,
    *,
    backend: str | None = None,
    target: str | None = None,
    activations: str | None = None,
    group_size: int = 32,
    lm_head: bool = False,
    skip: str | Iterable[str] = (),
    fuse: bool = True,
) -> _AnyModule:
    """Replaces the model's linear layers with `iron.nn.Linear`, in place, and returns the model.

    The output head stays dense unless `lm_head` is set, and so does every module whose name ends in one of
    the glob patterns in `skip`. After an error the model is unchanged.
    """
    if not isinstance(model, torch.nn.Module):
        raise IronTypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")
    recipe = Recipe(scheme, group_size, lm_head, patterns(skip))
    matmuls = Matmuls(activations, backend, target)
    modules = recipe.select(model)
    if "" in modules:
        raise IronValueError(
            "a lone linear layer cannot be replaced in place; "
            "use iron.nn.Linear(QuantizedWeight.quantize(layer.weight, scheme), layer.bias)"
        )
    if not modules:
        raise IronValueError(f"this {type(model).__name__} has no dense linear layer left to quantize")
    quantize_modules(model, modules, recipe, matmuls, fuse)
    return model


def quantize_modules(
    model: torch.nn.Module, modules: dict[str, torch.nn.Module], recipe: Recipe, matmuls: Matmuls, fuse: bool
) -> None:
    def read(name: str) -> WeightAndBias:
        module = modules[name]
        dense = as_numpy(module.weight, f"{name}.weight")
        bias = None if module.bias is None else as_numpy(module.bias, f"{name}.bias")
        if surgery.is_transposed(module):
            dense = dense.T
        return WeightAndBias(recipe.quantize(name, dense), bias)

    layers = {
        modules[name]: Linear.from_projection(Projection(stack, member), surgery.dtype_of(modules[name]))
        for names, stack in pack_layers(modules, read, matmuls, fuse)
        for member, name in enumerate(names)
    }
    surgery.replace(model, layers)
