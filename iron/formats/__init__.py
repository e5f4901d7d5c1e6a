"""Quantized weights, the number formats that they use, and the checkpoints that hold them. NumPy only."""

from iron.formats.block_weight import BlockWeight
from iron.formats.checkpoint import Checkpoint, load_weights
from iron.formats.readers.base import LayerInfo
from iron.formats.schemes import BLOCK_SCHEMES, SCHEME_TABLE, SCHEMES, Scheme
from iron.formats.weight import QuantizedWeight, Unpacked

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
