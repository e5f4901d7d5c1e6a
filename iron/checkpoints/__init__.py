"""The checkpoints that hold quantized weights: safetensors folders and GGUF files. NumPy only."""

from iron.checkpoints.checkpoint import Checkpoint, load_weights
from iron.checkpoints.readers.base import LayerInfo

__all__ = ["Checkpoint", "LayerInfo", "load_weights"]
