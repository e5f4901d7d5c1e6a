"""Quantizing a dense checkpoint into a new folder, one layer at a time."""

import math
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from iron.checkpoints import roles
from iron.checkpoints.checkpoint import Checkpoint, load_weights
from iron.checkpoints.companions import copy_companions
from iron.checkpoints.files import blaming, read_object, warn
from iron.checkpoints.side_files import check_no_adapter, model_settings
from iron.checkpoints.staging import Destination, fingerprints
from iron.checkpoints.writer import can_store, write_model
from iron.errors import CheckpointError
from iron.formats import SCHEME_TABLE, QuantizedWeight
from iron.formats.minifloat import WIDE_FLOATS, to_float64
from iron.formats.packing import CHUNK_ELEMENTS, row_chunks

_EMBEDDING = re.compile(r"(?P<owner>language_model\.)?.*\b(embed_tokens|wte|word_embeddings)")
_WRAPPERS = re.compile(r"^((model|language_model|transformer)\.)*")


class LayerReport(NamedTuple):
    name: str
    squared_norm: float
    squared_error: float


class QuantizeReport(NamedTuple):
    layers: list[LayerReport]
    bytes_before: int
    bytes_after: int


def relative_error(layers: Collection[LayerReport]) -> float:
    """Return the 2-norm of the change in these layers' weights, over that of the weights."""
    norm = sum(layer.squared_norm for layer in layers)
    return math.sqrt(sum(layer.squared_error for layer in layers) / norm) if norm else 0.0


def quantize_checkpoint(
    checkpoint: Checkpoint,
    destination: Destination,
    scheme: str,
    group_size: int = 32,
    lm_head: bool = False,
    skip: Iterable[str] = (),
    iron_only: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> QuantizeReport:
    """Save a compressed-tensors copy of the model, as `iron quantize` does."""
    _check_source(checkpoint)
    config = checkpoint.config | read_object(checkpoint.folder / "config.json")
    family = model_settings(checkpoint).word("model_type")
    matrices = {
        name.removesuffix(".weight"): name
        for name in checkpoint.dense_names
        if name.endswith(".weight")
        and len(checkpoint.tensor_shape(name)) == 2
        and checkpoint.tensor_dtype(name) in WIDE_FLOATS
    }
    if lm_head:
        matrices |= _untied_head(checkpoint, matrices, config)
    chosen = _choose(checkpoint, matrices, scheme, family, lm_head, skip)
    reports: list[LayerReport] = []

    def quantized(layer: str) -> QuantizedWeight:
        dense = checkpoint.tensor(matrices[layer])
        dense = dense.T if roles.is_conv1d(layer, family) else dense
        with blaming(checkpoint.where(matrices[layer].removesuffix(".weight"))):
            weight = QuantizedWeight.quantize(dense, scheme, group_size)
        reports.append(_report(layer, dense, weight))
        progress(len(reports), len(chosen))
        return weight

    replaced = {f"{layer}.weight" for layer in chosen}
    kept = {name: partial(checkpoint.tensor, name) for name in checkpoint.dense_names if name not in replaced}
    layers = {layer: partial(quantized, layer) for layer in chosen}
    with replace(destination, source_files=fingerprints(checkpoint.folder)).staged() as folder:
        copy_companions(checkpoint.folder, folder)  # These go first, so that a damaged one wastes no work.
        write_model(folder, config, kept, layers, _ignored(matrices, chosen), iron_only, "--iron-only")
        return QuantizeReport(reports, _nbytes(checkpoint), _nbytes(load_weights(folder)))


def _nbytes(checkpoint: Checkpoint) -> int:
    return sum(
        math.prod(checkpoint.tensor_shape(name)) * checkpoint.tensor_dtype(name).itemsize
        for name in checkpoint.tensor_names
    )


def _check_source(checkpoint: Checkpoint) -> None:
    if checkpoint.gguf:
        raise CheckpointError(
            f"{checkpoint.gguf} is a GGUF file, but quantizing needs the model's folder of dense safetensors"
        )
    check_no_adapter(checkpoint)
    if checkpoint or checkpoint.config.get("quantization_config"):
        raise CheckpointError(f"{checkpoint.folder} is quantized already; start from the dense model")


def _untied_head(checkpoint: Checkpoint, matrices: Collection[str], config: dict[str, Any]) -> dict[str, str]:
    """Untie the head in `config`. If it has no tensor of its own, map it to the embedding's."""
    own = any(roles.role(layer) == "head" for layer in matrices)
    causal = re.search("CausalLM|LMHead", str(config.get("architectures"))) or "text_config" in config
    embedding = next(filter(None, map(_EMBEDDING.fullmatch, matrices)), None)
    if config.get("is_encoder_decoder") or not (own or (causal and embedding)):
        raise CheckpointError(f"{checkpoint.folder} is no causal language model, so its head must stay dense")
    config["tie_word_embeddings"] = False
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = config["text_config"] | {"tie_word_embeddings": False}
    if own or not embedding:
        return {}
    owner = embedding["owner"] or ""
    return {f"{owner}lm_head": f"{embedding[0]}.weight"}


def _choose(
    checkpoint: Checkpoint,
    matrices: dict[str, str],
    scheme: str,
    family: str,
    lm_head: bool,
    skip: Iterable[str],
) -> list[str]:
    wanted = ("linear", "head") if lm_head else ("linear",)
    left = roles.skipped(matrices, skip)
    widths = {
        layer: checkpoint.tensor_shape(name)[0 if roles.is_conv1d(layer, family) else 1]
        for layer, name in matrices.items()
        if roles.role(layer) in wanted and layer not in left
    }
    chosen = [layer for layer, k in widths.items() if can_store(SCHEME_TABLE[scheme], k)]
    if ragged := sorted(widths.keys() - chosen):
        warn(
            f"{len(ragged)} layers, such as {ragged[0]}, stay dense: their inputs are no whole number of "
            f"{scheme} blocks"
        )
    if not chosen:
        raise CheckpointError(f"{checkpoint.folder} has no linear layer left to quantize to {scheme}")
    return chosen


def _ignored(matrices: Collection[str], chosen: Collection[str]) -> set[str]:
    """Name the linear layers that stay dense, by patterns that hold when transformers moves their model."""
    dense = [layer for layer in set(matrices).difference(chosen) if roles.role(layer) != "table"]
    heads = () if any(roles.role(layer) == "head" for layer in chosen) else roles.head_names(matrices)
    ignored = {*dense, *heads}
    for tail in {_WRAPPERS.sub("", layer) for layer in ignored}:
        if not any(f".{layer}".endswith(f".{tail}") for layer in chosen):
            ignored.add(rf"re:.*\.{re.escape(tail)}$")
    return ignored


def _report(layer: str, dense: np.ndarray, weight: QuantizedWeight) -> LayerReport:
    norm = error = 0.0
    for rows in row_chunks(len(dense), dense.shape[1], 8 * CHUNK_ELEMENTS):
        values = to_float64(dense[rows])
        norm += float(np.square(values).sum())
        error += float(np.square(weight.take_rows(rows).dequantize() - values).sum())
    return LayerReport(layer, norm, error)
