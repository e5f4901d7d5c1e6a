"""AWQ's activation scales.

Where an MLP has no layer to fold its scales into, as in Falcon, Bloom and StarCoder2, AWQ stores them on the
activation function. Its result must be divided by them, since the next layer's weights were multiplied.
"""

from collections.abc import Collection
from typing import Any

import torch

from iron.checkpoints import Checkpoint
from iron.tensors import to_torch


class ScaledActivation(torch.nn.Module):
    scales: torch.Tensor

    def __init__(self, act: torch.nn.Module, scales: torch.Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", scales)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.act(x) / self.scales


def attach(model: Any, checkpoint: Checkpoint, unused: Collection[str]) -> list[str]:
    """Wraps each activation whose scales are among the `unused` tensors. Returns those still unused."""
    still_unused = []
    for name in unused:
        is_attached = name.endswith(".scales") and _attach(model, checkpoint, name)
        if not is_attached:
            still_unused.append(name)
    return still_unused


def _attach(model: Any, checkpoint: Checkpoint, name: str) -> bool:
    modules = dict(model.named_modules(remove_duplicate=False))
    # A base model's file, or transformers' report, may have the name without the model's prefix.
    prefix = f"{model.base_model_prefix}."
    spellings = name, prefix + name, name.removeprefix(prefix)
    key = next((each for each in spellings if each in checkpoint.dense_names), None)
    paths = [each.removesuffix(".scales") for each in spellings]
    path = next((each for each in paths if each in modules), None)
    if key is None or path is None or modules[path].state_dict():
        return False
    scales = checkpoint.tensor(key)
    parent, _, leaf = path.rpartition(".")
    widths = {getattr(layer, "in_features", None) for layer in modules[parent].children()}
    if scales.ndim != 1 or len(scales) not in widths:
        return False
    setattr(modules[parent], leaf, ScaledActivation(modules[path], to_torch(scales).to(model.dtype)).eval())
    return True
