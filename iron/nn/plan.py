"""The NPU designs that a model needs, for compiling ahead of time. Imports without torch."""

import os
from collections.abc import Iterable
from typing import Any

from iron.checkpoints import Checkpoint, load_weights
from iron.checkpoints.side_files import check_no_adapter
from iron.dataflow import Design
from iron.errors import CheckpointError
from iron.nn.extra import require
from iron.nn.fusion import WeightAndBias, pack_layers
from iron.nn.stack import Matmuls, Stack
from iron.nn.stored import check_quantize_options, model_dtype, stored_bias


def model_designs(
    folder_or_hub_id: str | os.PathLike[str],
    target: str | None,
    activations: str | None = None,
    dtype: Any = None,
    quantize: str | None = None,
    *,
    group_size: int = 32,
    lm_head: bool = False,
    revision: str | None = None,
) -> list[Design]:
    """List each design that `load_model` with these options can run on the NPU.

    `quantize` needs the torch extra: only the model's code says which dense tensors are linear layers.
    """
    matmuls = Matmuls(activations, "npu", target)
    check_quantize_options(quantize, group_size, lm_head)
    checkpoint = load_weights(folder_or_hub_id, revision=revision)
    check_no_adapter(checkpoint)
    dtype = model_dtype(checkpoint, dtype)
    if quantize is None:
        stacks = _stored_stacks(checkpoint, matmuls)
    else:
        require("quantizing a model", "torch", "transformers")
        from iron.nn.linear import Linear
        from iron.nn.load import load_model

        model = load_model(
            checkpoint,
            backend="npu",
            target=target,
            activations=activations,
            dtype=dtype,
            quantize=quantize,
            group_size=group_size,
            lm_head=lm_head,
        )
        stacks = dict.fromkeys(each.projection.stack for each in model.modules() if isinstance(each, Linear))
    return list(dict.fromkeys(design for stack in stacks for design in stack.designs(dtype)))


def _stored_stacks(checkpoint: Checkpoint, matmuls: Matmuls) -> Iterable[Stack]:
    if not checkpoint:
        raise CheckpointError(
            f"{checkpoint.folder} has no quantized layer, so nothing in it runs on the NPU; "
            "name a scheme to quantize it to"
        )

    def read(name: str) -> WeightAndBias:
        weight = checkpoint[name]
        return WeightAndBias(weight, stored_bias(checkpoint, name, weight.shape[0]))

    return (stack for _, stack in pack_layers(checkpoint, read, matmuls))
