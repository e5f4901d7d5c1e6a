"""PyTorch modules and transformers models on the operators.

Names are imported on first use, so that `iron.nn.plan` works without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from iron.nn.extra import require

if TYPE_CHECKING:
    from iron.nn.linear import Linear
    from iron.nn.load import load_model
    from iron.nn.quantize import quantize_model

__all__ = ["Linear", "load_model", "quantize_model"]

_HOMES = {
    "Linear": ("linear", ["torch"]),
    "load_model": ("load", ["torch", "transformers"]),
    "quantize_model": ("quantize", ["torch"]),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, packages = _HOMES[name]
    require(f"iron.nn.{name}", *packages)
    value = globals()[name] = getattr(importlib.import_module(f"iron.nn.{module}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
