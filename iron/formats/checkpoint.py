"""load_weights: a model's quantized layers, read one at a time."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from iron.errors import MissingLayerError
from iron.formats.files import blaming
from iron.formats.folder import locate, stored_tensors
from iron.formats.minifloat import decode_e8m0
from iron.formats.readers import choose_reader, find_layers
from iron.formats.readers.base import Layer, LayerInfo
from iron.formats.settings import read_config
from iron.formats.weight import MX_ELEMENTS, QuantizedWeight


class Checkpoint(Mapping[str, QuantizedWeight]):
    """Maps each quantized layer's name, without ".weight", to its QuantizedWeight.

    Opening one checks every header. Each look-up reads its layer afresh, and nothing is kept.
    """

    folder: Path
    config: dict[str, Any]  # config.json, with its keys in snake case
    activation_scheme: str | None  # how the model expects its activations quantized, if at all
    tensor_names: tuple[str, ...]  # everything stored
    dense_names: tuple[str, ...]  # what is no part of a quantized weight, biases included

    def __init__(self, path: Path) -> None:
        self.folder = path if path.is_dir() else path.parent
        self.config, settings = read_config(self.folder)
        reader = choose_reader(settings)
        self.activation_scheme = reader.activation_scheme if reader else None

        tensors = stored_tensors(path, settings.get("model_file_base_name"))
        self._tensors = {name: tensors[name] for name in sorted(tensors, key=_natural_order)}
        self._layers = find_layers(self._tensors, reader, settings)
        used = {tensor.name for layer in self._layers.values() for tensor in layer.parts.tensors.values()}
        self.tensor_names = tuple(self._tensors)
        self.dense_names = tuple(name for name in self._tensors if name not in used)

    def __getitem__(self, name: str) -> QuantizedWeight:
        layer = self._layer(name)
        with blaming(layer.parts):
            weight = layer.read()
        scales = decode_e8m0(weight.scales.max(initial=0)) if weight.scheme in MX_ELEMENTS else weight.scales
        with np.errstate(invalid="ignore"):
            if not np.isfinite(scales).all():
                layer.parts.warn(
                    "some scales are NaN or Inf; reading them as stored, so their weights are too"
                )
        return weight

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    # Mapping's own versions of these would read the weights.
    def __contains__(self, name: object) -> bool:
        return name in self._layers

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.folder)!r}, {len(self)} quantized layers)"

    def describe(self, name: str) -> LayerInfo:
        """A layer's shape and format, without reading its weights."""
        return self._layer(name).info

    def tensor(self, name: str) -> np.ndarray:
        """Any stored tensor, by its full name, as a fresh and writable array."""
        if name in self._tensors:
            return self._tensors[name].read()
        layer = str(name).removesuffix(".weight")
        hint = f"; that layer is quantized, so use [{layer!r}]" if layer in self else ""
        raise MissingLayerError(f"{self.folder} has no tensor {name!r}{hint}")

    def _layer(self, name: str) -> Layer:
        if name in self._layers:
            return self._layers[name]
        layer, hint = str(name).removesuffix(".weight"), ""
        if layer in self:
            hint = f"; did you mean {layer!r}?"
        elif f"{layer}.weight" in self._tensors:
            hint = f"; it is stored unquantized, so use .tensor({layer + '.weight'!r})"
        elif self._layers:
            hint = f"; its layers have names like {next(iter(self))!r}"
        raise MissingLayerError(f"{self.folder} has no quantized layer {name!r}{hint}")


def load_weights(source: str | os.PathLike[str], *, revision: str | None = None) -> Checkpoint:
    """Opens a folder, a safetensors file beside its config, or a Hub id. No weights are read yet."""
    return Checkpoint(locate(source, revision))


def _natural_order(name: str) -> str:
    """Puts layer 2 before layer 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(8), name)
