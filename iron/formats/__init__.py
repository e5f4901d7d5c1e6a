"""Quantized weights, and the number formats that they use. NumPy only."""

import importlib
from typing import TYPE_CHECKING, Any

from iron.formats.block_weight import BlockWeight
from iron.formats.schemes import BLOCK_SCHEMES, SCHEME_TABLE, SCHEMES, Scheme
from iron.formats.weight import QuantizedWeight, Unpacked

if TYPE_CHECKING:
    from iron.checkpoints import Checkpoint, LayerInfo, load_weights

__all__ = [
    "BLOCK_SCHEMES",
    "SCHEMES",
    "SCHEME_TABLE",
    "BlockWeight",
    "Checkpoint",
    "LayerInfo",
    "QuantizedWeight",
    "Scheme",
    "Unpacked",
    "load_weights",
]


def __getattr__(name: str) -> Any:
    # These live in iron.checkpoints, which imports this package.
    if name in ("Checkpoint", "LayerInfo", "load_weights"):
        return getattr(importlib.import_module("iron.checkpoints"), name)
    if name in ("checkpoint", "files", "folder", "readers", "safetensors", "settings"):
        return importlib.import_module(f"iron.formats.{name}")
    raise AttributeError(f"module 'iron.formats' has no attribute {name!r}")
