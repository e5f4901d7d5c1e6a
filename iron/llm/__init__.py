"""Language models without torch, on programs of the public operators."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from iron.llm.encoders import Encoder, load_encoder
    from iron.llm.model import Model, load
    from iron.llm.outlines import Outline, outline
    from iron.llm.state import State

__all__ = ["Encoder", "Model", "Outline", "State", "load", "load_encoder", "outline"]

_MODULES = {"Encoder": "encoders", "load_encoder": "encoders", "Outline": "outlines", "outline": "outlines"}


def __getattr__(name: str) -> Any:
    # Loaded on first use: reading a tokenizer need not wait for the operators.
    if name in __all__:
        return getattr(importlib.import_module(f"iron.llm.{_MODULES.get(name, 'model')}"), name)
    raise AttributeError(f"module 'iron.llm' has no attribute {name!r}")
