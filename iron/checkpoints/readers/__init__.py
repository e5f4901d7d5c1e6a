"""One reader for each quantization method, and the sorting of a model's tensors into layers."""

import numpy as np

from iron.checkpoints.files import blaming, brief, warn
from iron.checkpoints.readers.autoround import AutoRoundReader
from iron.checkpoints.readers.awq import AWQReader
from iron.checkpoints.readers.base import Parts, Reader, StoredLayer
from iron.checkpoints.readers.compressed_tensors import CompressedTensorsReader
from iron.checkpoints.readers.fp8 import FP8Reader
from iron.checkpoints.readers.gptq import GPTQReader
from iron.checkpoints.safetensors import StoredTensor
from iron.checkpoints.settings import Settings
from iron.errors import IronValueError
from iron.formats.checks import either
from iron.formats.minifloat import WIDE_FLOATS

READERS: dict[str, type[Reader] | None] = {
    "gptq": GPTQReader,
    "awq": AWQReader,
    "auto-round": AutoRoundReader,
    "compressed-tensors": CompressedTensorsReader,
    "fp8": FP8Reader,
    "fbgemm-fp8": FP8Reader,
    "mxfp4": None,  # gpt-oss: stacks of experts, which stay as stored
}
_SYNONYMS = {"intel/auto-round": "auto-round", "autoround": "auto-round", "sparseml": "compressed-tensors"}
_SIGNS = {
    "qweight",
    "qzeros",
    "weight_packed",
    "weight_scale",
    "weight_scale_inv",
    "weight_zero_point",
    "SCB",
}


def choose_reader(settings: Settings) -> Reader | None:
    if not settings.values:
        return None
    stated = settings.word("quant_method") or settings.word("method") or _implied_method(settings)
    method = stated.replace("_", "-")
    method = _SYNONYMS.get(method, method)
    if method not in READERS:
        given = f"{brief(stated)} is not supported" if stated else "is missing"
        settings.refuse(f"quant_method {given}; we read {either(list(READERS))}")
    reader = READERS[method]
    return reader(settings) if reader else None


def _implied_method(settings: Settings) -> str:
    """Tell the method of a file from before `quant_method` existed by its keys."""
    keys = settings.values.keys()
    if keys & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    if keys & {"config_groups", "sparsity_config"}:
        return "compressed-tensors"
    if keys & {"w_bit", "q_group_size", "zero_point"}:
        return "awq"
    return "gptq" if "bits" in keys else ""


def find_layers(
    tensors: dict[str, StoredTensor], reader: Reader | None, settings: Settings
) -> dict[str, StoredLayer]:
    """Return the quantized layers.

    Anything else that looks quantized is refused, so it cannot pass for dense.
    """
    modules: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if module and part != "bias":
            modules.setdefault(module, {})[part] = tensor

    markers = set(reader.markers if reader else ())
    if reader:
        reader.match_rules([name for name, found in modules.items() if markers.intersection(found)])
    layers = {}
    for name, found in modules.items():
        parts = Parts(name, found)
        with blaming(parts):
            if reader and markers.intersection(found):
                layers[name] = reader.layer(parts)
            else:
                _check_dense(parts, settings)
    if reader and reader.expects_layers and not layers:
        settings.refuse("the settings describe a quantized model, but none of its layers is stored quantized")
    stacks = [
        tensor
        for name, found in modules.items()
        for tensor in found.values()
        if reader and name not in layers and tensor.dtype.itemsize == 1 and _holds_codes(tensor)
    ]
    if stacks:
        warn(
            f"{stacks[0].file}: {stacks[0].name} holds {stacks[0].dtype} codes but is no linear layer; "
            f"leaving such tensors ({len(stacks)} in all) as they are stored, without their scales applied"
        )
    return layers


def _holds_codes(tensor: StoredTensor) -> bool:
    return len(tensor.shape) >= 2 and tensor.dtype not in (*WIDE_FLOATS, np.bool_, np.complex64)


def _check_dense(parts: Parts, settings: Settings) -> None:
    signs = sorted(_SIGNS.intersection(parts.tensors))
    if "weight" in parts and _holds_codes(weight := parts.need("weight")):
        signs.append(f"a weight of {weight.dtype}")
    if not signs:
        return
    if settings.values:
        cause = f"that is not a whole layer of the format in {settings.file.name}"
    else:
        cause = (
            "there is no quantization_config in config.json, nor a quantize_config.json or quant_config.json"
        )
    raise IronValueError(f"it has {' and '.join(signs)}, so it is quantized, but {cause}")
