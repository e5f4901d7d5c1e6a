"""What the loader and the planner both need to know about a checkpoint."""

from typing import Any

import numpy as np

from iron.errors import CheckpointError, IronValueError
from iron.formats import Checkpoint
from iron.tensors import as_dtype

_DTYPES = [as_dtype(name) for name in ("bfloat16", "float16", "float32")]


def model_dtype(checkpoint: Checkpoint, dtype: Any) -> np.dtype:
    """The dtype asked for, else the config's, else that of the first stored weight."""
    if dtype is not None and not (isinstance(dtype, str) and dtype == "auto"):
        if as_dtype(dtype) not in _DTYPES:
            raise IronValueError(f"dtype must be bfloat16, float16 or float32, but got {dtype}")
        return as_dtype(dtype)
    for config in (checkpoint.config, checkpoint.config.get("text_config") or {}):
        stated = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
        if stated in map(str, _DTYPES):
            return as_dtype(stated)
    stored = (checkpoint.tensor(name).dtype for name in checkpoint.dense_names if name.endswith(".weight"))
    return next((found for found in stored if found in _DTYPES), np.dtype(np.float32))


def stored_bias(checkpoint: Checkpoint, layer: str, rows: int) -> np.ndarray | None:
    name = f"{layer}.bias"
    if name not in checkpoint.dense_names:
        return None
    bias = checkpoint.tensor(name)
    if bias.shape != (rows,):
        raise CheckpointError(
            f"{checkpoint.folder}: {name} must have shape {[rows]}, but has {list(bias.shape)}"
        )
    return bias
