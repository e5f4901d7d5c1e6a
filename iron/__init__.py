"""Quantized operators for AMD Ryzen AI NPUs."""

import importlib
from typing import TYPE_CHECKING, Any

from iron.errors import IronError, IronWarning
from iron.version import __version__ as __version__

if TYPE_CHECKING:
    from iron import llm as llm
    from iron import nn as nn
    from iron import operators
    from iron import testing as testing
    from iron.checkpoints import load_weights
    from iron.formats import QuantizedWeight
    from iron.program import Array, Program

__all__ = ["Array", "IronError", "IronWarning", "Program", "QuantizedWeight", "load_weights", "operators"]
_MODULES = ("backends", "checkpoints", "dataflow", "formats", "llm", "nn", "operators", "program", "testing")


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `iron --help` does not wait for NumPy, nor `import iron` for torch.
    if name == "QuantizedWeight":
        return importlib.import_module("iron.formats").QuantizedWeight
    if name in ("Array", "Program"):
        importlib.import_module("iron.operators")  # They bring the pass that runs arithmetic on Arrays.
        return getattr(importlib.import_module("iron.program"), name)
    if name == "load_weights":
        return importlib.import_module("iron.checkpoints").load_weights
    if name in _MODULES:
        return importlib.import_module(f"iron.{name}")
    raise AttributeError(f"module 'iron' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "nn"})
