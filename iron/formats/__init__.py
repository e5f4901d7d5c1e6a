"""Quantized weights, and the number formats that they use. NumPy only."""

from iron.formats import migrations
from iron.formats.block_weight import BlockWeight
from iron.formats.schemes import BLOCK_SCHEMES, SCHEME_TABLE, SCHEMES, Scheme
from iron.formats.weight import QuantizedWeight, Unpacked

__all__ = ["BLOCK_SCHEMES", "SCHEMES", "SCHEME_TABLE", "BlockWeight", "QuantizedWeight", "Scheme", "Unpacked"]

migrations.redirect_moved_modules()
