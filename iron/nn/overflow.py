"""Noticing that a model's results are no longer numbers."""

import warnings
from typing import Any

import torch

from iron.errors import IronWarning

OVERFLOW = "the model's results are not finite, most likely because its activations overflow float16"


def is_spoilt(output: Any) -> bool:
    """Tell whether a model's first result has NaN or +Inf. Logits may be -Inf on purpose."""
    if isinstance(output, dict):
        output = tuple(output.values())
    results = output if isinstance(output, tuple) else (output,)
    first = next((each for each in results if isinstance(each, torch.Tensor) and each.ndim), None)
    return first is not None and first.numel() > 0 and not first.detach().max() < torch.inf


def warn_of_overflow(model: Any, inputs: Any, output: Any) -> None:
    """`load_model` registers this as a forward hook of a float16 model."""
    if not torch.compiler.is_compiling() and model.dtype == torch.float16 and is_spoilt(output):
        warnings.warn(f'{OVERFLOW}; load it with dtype="bf16"', IronWarning, stacklevel=2)
