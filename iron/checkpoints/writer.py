"""Writing a model as a compressed-tensors folder."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from iron.checkpoints import portability, roles
from iron.checkpoints.files import warn
from iron.checkpoints.safetensors import write_tensors
from iron.formats import QuantizedWeight, Scheme
from iron.formats.minifloat import pack_nibbles
from iron.formats.packing import transposed

_FORMATS = {
    "int4": "pack-quantized",
    "int8": "pack-quantized",
    "fp8": "float-quantized",
    "mxfp8": "mxfp8-quantized",
    "mxfp4": "mxfp4-pack-quantized",
}
_PARTS = ("weight", "weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx")
_OUTDATED = ("quantization_config", "compression_config", "transformers_weights")


def can_store(spec: Scheme, k: int) -> bool:
    """compressed-tensors takes only whole groups, and an MX block cannot be made smaller."""
    return spec.name in _FORMATS and k > 0 and k % (spec.group_size or 1) == 0


def write_model(
    folder: Path,
    config: dict[str, Any],
    dense: Mapping[str, Callable[[], np.ndarray]],
    layers: Mapping[str, Callable[[], QuantizedWeight]],
    ignore: Collection[str],
    iron_only: bool,
    iron_only_option: str,
) -> None:
    """Writes config.json and model.safetensors, and calls each function only when its tensor is due.

    `ignore` names the linear layers that stay dense. What transformers could not read back is refused
    unless `iron_only` is set, and the message then shows `iron_only_option`.
    """
    groups: dict[str, list[str]] = {}

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for layer, read in layers.items():
            group, parts = _encode(read())
            if not iron_only and (why := portability.obstacle(layer, group, config)):
                portability.refuse(layer, why, iron_only_option)
            groups.setdefault(json.dumps(group), []).append(layer)
            yield from ((f"{layer}.{part}", array) for part, array in parts.items())
        yield from ((name, read_dense()) for name, read_dense in dense.items())

    names = [*dense, *(f"{layer}.{part}" for layer in layers for part in _PARTS)]
    write_tensors(folder / "model.safetensors", tensors(), names)
    config = _without_settings(config)
    if not iron_only and any("scale_dtype" in json.loads(group)["weights"] for group in groups):
        _set_bfloat16(config)
    if groups:
        has_conv1d = any(roles.is_conv1d(layer, str(config.get("model_type"))) for layer in layers)
        classes = ["Linear", "Conv1D"] if has_conv1d else ["Linear"]
        config["quantization_config"] = _settings(groups, classes, ignore)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _set_bfloat16(config: dict[str, Any]) -> None:
    """transformers expands MX weights to bfloat16, and then fails in a model of any other dtype."""
    dtype = str(config.get("dtype") or config.get("torch_dtype"))
    if "bfloat16" in dtype:
        return
    warn(f'transformers runs MX only in bfloat16, so the copy has dtype="bfloat16" in place of {dtype}')
    config.pop("torch_dtype", None)
    config["dtype"] = "bfloat16"


def _without_settings(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_settings(value) if key == "text_config" and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _OUTDATED
    }


def _settings(groups: dict[str, list[str]], classes: list[str], ignore: Collection[str]) -> dict[str, Any]:
    """The largest group targets a class, which holds however a loader renames the layers."""
    sections = [
        {"targets": _targets(layers) if index else classes, **json.loads(group)}
        for index, (group, layers) in enumerate(sorted(groups.items(), key=lambda item: -len(item[1])))
    ]
    formats = {section["format"] for section in sections}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": section for index, section in enumerate(sections)},
        "ignore": sorted(ignore),
    }


def _targets(layers: list[str]) -> list[str]:
    """A base model's file lacks the prefix that its layers have in a model with a head."""
    return [name if name.startswith("model.") else rf"re:(\w+\.)?{re.escape(name)}$" for name in layers]


def _encode(weight: QuantizedWeight) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return a layer's entry in config_groups, and its tensors."""
    spec, k = weight.spec, weight.shape[1]
    size, scales, zeros = weight.group_size, weight.scales, weight.zeros
    if zeros is not None and (zeros == spec.zero_point).all():
        zeros = None
    if size < k and k % size and weight.g_idx is None:  # the same values, in smaller groups that divide K
        size = math.gcd(k, size)
        repeated = np.arange(0, k, size) // weight.group_size
        scales, zeros = scales[:, repeated], None if zeros is None else zeros[:, repeated]

    args: dict[str, Any] = {"num_bits": spec.bits, "type": "float" if spec.element else "int"}
    args |= {"symmetric": zeros is None, "dynamic": False}
    by_row = size > k or (size == k and spec.bits == 8 and not spec.mx)
    args |= {"strategy": "channel"} if by_row else {"strategy": "group", "group_size": size}
    parts = {"weight_scale": scales}
    if spec.mx:
        args["scale_dtype"] = "torch.uint8"
    if spec.element:
        parts["weight_packed" if spec.bits == 4 else "weight"] = weight.codes
    else:
        parts |= {"weight_packed": _words(weight.codes), "weight_shape": np.array(weight.shape, np.int64)}
    if zeros is not None:
        columns = transposed(zeros)
        parts["weight_zero_point"] = _words(pack_nibbles(columns) if spec.bits == 4 else columns).T
    if weight.g_idx is not None:
        args["actorder"], parts["weight_g_idx"] = "group", weight.g_idx
    return {"format": _FORMATS[spec.name], "weights": args}, parts


def _words(rows: np.ndarray) -> np.ndarray:
    """Pack rows of nibbles or of int8 as int32 words of unsigned fields."""
    fields = rows.view(np.uint8) ^ np.uint8(0x80) if rows.dtype == np.int8 else rows
    return np.ascontiguousarray(np.pad(fields, [(0, 0), (0, -rows.shape[1] % 4)])).view(np.int32)
