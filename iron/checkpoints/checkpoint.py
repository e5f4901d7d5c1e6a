"""load_weights: a model's quantized layers, read one at a time."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from iron.checkpoints.files import blaming
from iron.checkpoints.folder import find_gguf, locate, stored_tensors
from iron.checkpoints.gguf import read_gguf
from iron.checkpoints.hub import Preview
from iron.checkpoints.readers import choose_reader, find_layers
from iron.checkpoints.readers.base import LayerInfo, StoredLayer
from iron.checkpoints.safetensors import StoredTensor
from iron.checkpoints.settings import read_config
from iron.checkpoints.tables import StoredTable, Table
from iron.errors import CheckpointError, MissingLayerError, UnsupportedModelError
from iron.formats.weight import QuantizedWeight


class Checkpoint(Mapping[str, QuantizedWeight]):
    """A checkpoint maps each quantized layer's name, without ".weight", to its QuantizedWeight.

    Opening one checks every header. Each look-up reads its layer afresh, and nothing is kept. A weight
    that has been read no longer depends on its file.
    """

    folder: Path
    gguf: Path | None = None  # the GGUF file, or the first part of a split one
    config: dict[str, Any]  # config.json, with its keys in snake case; or GGUF's metadata, as stored
    activation_scheme: str | None  # how the model expects its activations quantized, if at all
    tensor_names: tuple[str, ...]  # everything stored
    dense_names: tuple[str, ...]  # what is no part of a quantized weight, biases included

    def __init__(self, path: Path) -> None:
        self.folder = path if path.is_dir() else path.parent
        if file := find_gguf(path):
            self.gguf, self.config, self._tensors, self._layers = read_gguf(file)
            self.activation_scheme = None
        else:
            self.config, settings = read_config(self.folder)
            reader = choose_reader(settings)
            self.activation_scheme = reader.activation_scheme if reader else None
            tensors = stored_tensors(
                path, settings.get("model_file_base_name"), self.config.get("transformers_weights")
            )
            self._tensors = {name: tensors[name] for name in sorted(tensors, key=_natural_order)}
            self._layers = find_layers(self._tensors, reader, settings)
        used = {tensor.name for layer in self._layers.values() for tensor in layer.parts.tensors.values()}
        self.tensor_names = tuple(self._tensors)
        self.dense_names = tuple(name for name in self._tensors if name not in used)

    def __getitem__(self, name: str) -> QuantizedWeight:
        layer = self._layer(name)
        with blaming(layer.parts):
            weight = layer.read()
        if not weight.has_finite_scales():
            layer.parts.warn("some scales are NaN or Inf; reading them as stored, so their weights are too")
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
        return f"Checkpoint({str(self.path)!r}, {len(self)} quantized layers)"

    @property
    def path(self) -> Path:
        """Messages name a checkpoint by its GGUF file, or else by its folder."""
        return self.gguf or self.folder

    def identity(self) -> list[object]:
        """Return a key that changes whenever the weights may have: each file's number, size and times."""
        opened = {tensor.file: tensor.version for tensor in self._tensors.values()}
        settings = [] if self.gguf else sorted(self.folder.glob("*.json"))
        key: list[object] = [
            list(opened.values()),
            self.tensor_names,
            None if self.gguf else repr(self.config),
        ]
        for path in [*opened, *settings]:
            with suppress(OSError):
                status = path.stat()
                key.append([path.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
        return key

    def describe(self, name: str) -> LayerInfo:
        """Return a layer's shape and format, without reading its weights."""
        return self._layer(name).info

    def blank(self, name: str, rows: int) -> QuantizedWeight:
        """Make up a weight of so many rows in a layer's format, without reading the layer."""
        return self._layer(name).blank(rows)

    def tensor(self, name: str) -> np.ndarray:
        """Return any stored tensor, by its full name, as a fresh and writable array.

        GGUF's blocks come as bytes.
        """
        return self._stored(name).read()

    def table(self, name: str) -> Table:
        """Return a function that looks up rows of a matrix, dense or quantized, as f32.

        The name has no ".weight". A dense or GGUF matrix stays in its file.
        """
        if name not in self:
            return StoredTable(self._stored(f"{name}.weight"), lambda rows: rows.astype(np.float32))
        with blaming(self._layers[name].parts):
            return self._layers[name].table()

    def where(self, name: str) -> str:
        """Name a layer and its file, for an error about it."""
        if name in self:
            return str(self._layers[name].parts)
        return f"{self._stored(f'{name}.weight').file}: layer {name}"

    def tensor_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of what `tensor` gives, without reading it."""
        return self._stored(name).shape

    def tensor_dtype(self, name: str) -> np.dtype:
        """Return the dtype of what `tensor` gives, without reading it."""
        return self._stored(name).dtype

    def _stored(self, name: str) -> StoredTensor:
        if name in self._tensors:
            return self._tensors[name]
        layer = str(name).removesuffix(".weight")
        hint = f"; that layer is quantized, so use [{layer!r}]" if layer in self else ""
        raise MissingLayerError(f"{self.path} has no tensor {name!r}{hint}")

    def _layer(self, name: str) -> StoredLayer:
        if name in self._layers:
            return self._layers[name]
        layer, hint = str(name).removesuffix(".weight"), ""
        if layer in self:
            hint = f"; did you mean {layer!r}?"
        elif f"{layer}.weight" in self._tensors:
            hint = f"; it is stored unquantized, so use .tensor({layer + '.weight'!r})"
        elif self._layers:
            hint = f"; its layers have names like {next(iter(self))!r}"
        raise MissingLayerError(f"{self.path} has no quantized layer {name!r}{hint}")


class _Unfetched(Checkpoint):
    """A model on the Hub has its settings, but no tensors yet."""

    def __init__(self, preview: Preview) -> None:
        self.folder, self.activation_scheme = preview.path, None
        self.tensor_names, self.dense_names, self._tensors, self._layers = (), (), {}, {}
        if preview.architecture:
            self.gguf, self.config = preview.path, {"general.architecture": preview.architecture}
        else:
            self.config, settings = read_config(self.folder)
            choose_reader(settings)


def load_weights(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    check: Callable[[Checkpoint], object] | None = None,
) -> Checkpoint:
    """Open a folder, a safetensors file beside its config, a GGUF file or a Hub id. No weights are read.

    `check` may refuse a model on the Hub before its weights are downloaded. It gets a checkpoint with the
    settings but no tensors. Of a GGUF file only the architecture is known by then, so there only an
    UnsupportedModelError counts.
    """
    return Checkpoint(locate(source, revision, partial(_check_preview, check)))


def load_headers(
    source: str | os.PathLike[str],
    scratch: Path,
    *,
    revision: str | None = None,
    check: Callable[[Checkpoint], object] | None = None,
) -> Checkpoint:
    """Open a model for its shapes and formats only. From the Hub, only its headers come, into `scratch`.

    A config.json, or a folder with no weights, gives a checkpoint without tensors.
    """
    path = locate(source, revision, partial(_check_preview, check), scratch)
    is_bare = (path / "config.json").is_file() and not any(path.glob("*.safetensors")) and not find_gguf(path)
    if path.name != "config.json" and not is_bare:
        return Checkpoint(path)
    checkpoint = _Unfetched(Preview(path if is_bare else path.parent))
    if read_config(checkpoint.folder)[1].values:
        raise CheckpointError(
            f"{checkpoint.folder}: the model is quantized, and only its safetensors say which layers are; "
            "give its folder with them, or its Hub id"
        )
    return checkpoint


def _check_preview(check: Callable[[Checkpoint], object] | None, preview: Preview) -> None:
    unfetched = _Unfetched(preview)
    try:
        if check:
            check(unfetched)
    except CheckpointError as error:
        if not unfetched.gguf or isinstance(error, UnsupportedModelError):
            raise


def _natural_order(name: str) -> str:
    """Make a sort key that puts layer 2 before layer 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(8), name)
