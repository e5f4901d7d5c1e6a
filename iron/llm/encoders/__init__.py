"""Models that turn texts into vectors, on programs of the public operators."""

from iron.llm.encoders.encoder import Encoder
from iron.llm.encoders.loading import is_encoder, load_encoder

__all__ = ["Encoder", "is_encoder", "load_encoder"]
