"""Quantized weights, the number formats that they use, and the checkpoints that hold them. NumPy only."""

from iron.formats.weight import SCHEMES, QuantizedWeight

__all__ = ["SCHEMES", "QuantizedWeight"]
