"""Quantized operators for AMD Ryzen AI NPUs."""

from iron.errors import IronError, IronWarning

__version__ = "0.1.0"
__all__ = ["IronError", "IronWarning"]
