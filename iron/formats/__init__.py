"""Quantized weights, the number formats that they use, and the checkpoints that hold them. NumPy only."""

from iron.formats.checkpoint import Checkpoint, load_weights
from iron.formats.readers.base import LayerInfo
from iron.formats.weight import SCHEMES, QuantizedWeight

__all__ = ["SCHEMES", "Checkpoint", "LayerInfo", "QuantizedWeight", "load_weights"]
