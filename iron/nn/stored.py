"""What the loader and the planner share: their options, and a checkpoint's dtype and biases."""

from typing import Any

import numpy as np

from iron.checkpoints import Checkpoint
from iron.errors import CheckpointError, IronValueError
from iron.formats.dtypes import F32, WIDE
from iron.tensors import as_dtype


def check_quantize_options(quantize: str | None, group_size: int, lm_head: bool, skip: object = ()) -> None:
    if quantize is None and (lm_head or skip or group_size != 32):
        raise IronValueError(
            "group_size, lm_head and skip go with a scheme to quantize to, but none was given"
        )


def model_dtype(checkpoint: Checkpoint, dtype: Any) -> np.dtype:
    """Take the dtype asked for, else the config's, else that of the first stored weight."""
    if dtype is not None and not (isinstance(dtype, str) and dtype == "auto"):
        if as_dtype(dtype) not in WIDE:
            raise IronValueError(f"dtype must be bfloat16, float16 or float32, but got {dtype}")
        return as_dtype(dtype)
    for config in (checkpoint.config, checkpoint.config.get("text_config") or {}):
        stated = str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")
        if stated in map(str, WIDE):
            return as_dtype(stated)
    stored = (checkpoint.tensor(name).dtype for name in checkpoint.dense_names if name.endswith(".weight"))
    return next((found for found in stored if found in WIDE), F32)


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
