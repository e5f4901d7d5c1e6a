"""What every reader provides: layers that are checked from their headers and read on demand."""

import abc
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import numpy as np

from iron.checkpoints.files import warn
from iron.checkpoints.safetensors import StoredTensor
from iron.checkpoints.settings import Settings
from iron.checkpoints.tables import Table
from iron.errors import IronTypeError, IronValueError
from iron.formats.block_weight import BlockWeight
from iron.formats.checks import either
from iron.formats.dtypes import U8
from iron.formats.packing import ceil_div
from iron.formats.schemes import SCHEME_TABLE
from iron.formats.weight import QuantizedWeight

ACTIVATION_PARTS = ("input_scale", "input_scale_ub", "input_zero_point", "output_scale", "output_zero_point")


class LayerInfo(NamedTuple):
    """This is what the headers and settings say of a layer."""

    shape: tuple[int, int]
    scheme: str
    group_size: int
    scale_dtype: np.dtype
    has_zeros: bool  # always if the scheme has a zero point; for int8, when the settings say asymmetric
    act_order: bool


class Parts:
    """These are the tensors stored directly under one layer's name, apart from its bias."""

    def __init__(self, name: str, tensors: dict[str, StoredTensor]) -> None:
        self.name = name
        self.tensors = tensors

    def __str__(self) -> str:
        files = sorted({tensor.file for tensor in self.tensors.values()})
        return " and ".join([str(files[0]), *(file.name for file in files[1:])]) + f": layer {self.name}"

    def __contains__(self, part: str) -> bool:
        return part in self.tensors

    def need(self, part: str, dtypes: Sequence[Any] | None = None) -> StoredTensor:
        if part not in self.tensors:
            raise IronValueError(f"its {part} is missing; it has only {', '.join(sorted(self.tensors))}")
        tensor = self.tensors[part]
        if dtypes is not None and tensor.dtype not in dtypes:
            raise IronTypeError(
                f"{part} must be {either([np.dtype(d) for d in dtypes])}, but is {tensor.dtype}"
            )
        return tensor

    def allow_only(self, *known: str) -> None:
        """A tensor that we do not know may well change the layer's meaning."""
        if unknown := sorted(set(self.tensors) - set(known)):
            raise IronValueError(
                f"it has {', '.join(unknown)}, which is no part of the format in the settings"
            )

    def warn(self, message: str) -> None:
        warn(f"{self}: {message}")


class StoredLayer(abc.ABC):
    """A stored layer is read on demand. Constructing one checks its tensors against the settings."""

    parts: Parts
    info: LayerInfo
    symmetric = True  # Every zero point is the middle code.

    @abc.abstractmethod
    def read(self) -> QuantizedWeight: ...

    def blank(self, rows: int) -> QuantizedWeight:
        """Make up a weight of so many rows, which a matmul packs as it would this one."""
        info, spec = self.info, SCHEME_TABLE[self.info.scheme]
        columns = info.shape[1]
        if spec.block:
            return BlockWeight(
                spec.name, np.zeros((rows, columns // spec.block.values * spec.block.nbytes), U8)
            )
        groups = ceil_div(columns, info.group_size)
        codes = np.zeros((rows, ceil_div(columns * spec.bits, 8)), spec.code_dtype)
        scales = np.ones((rows, groups), info.scale_dtype)
        zeros = None if self.symmetric else np.ones((rows, groups), spec.code_dtype)
        order = np.arange(columns)[::-1] // info.group_size if info.act_order else None
        return QuantizedWeight((rows, columns), spec.name, codes, scales, zeros, info.group_size, order)

    def table(self) -> Table:
        """Return a function that gives some rows as f32. Unless a format can do better, it holds them all."""
        weight = self.read()
        return lambda ids: weight.take_rows(ids).dequantize(np.float32)


class Reader(abc.ABC):
    """A reader knows one quantization method. Constructing one refuses the settings that it cannot honour."""

    markers: ClassVar[tuple[str, ...]]  # a layer with any of these parts is quantized
    expects_layers = True
    activation_scheme: str | None = None

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def match_rules(self, names: Sequence[str]) -> None:  # noqa: B027
        """Find the rule for each quantized layer. This is called once, before any layer is asked for."""

    @abc.abstractmethod
    def layer(self, parts: Parts) -> StoredLayer: ...

    def left_unquantized(self) -> IronValueError:
        return IronValueError(f"it is stored quantized, but {self.settings.file.name} leaves it unquantized")


def distinct(rules: Iterable[Settings]) -> list[Settings]:
    """Drop the rules that differ from another only in their targets."""
    by_content = {json.dumps(rule.values | {"targets": None}): rule for rule in rules}
    return list(by_content.values())


def fitting(build: Callable[[Settings], StoredLayer], strays: Iterable[Settings]) -> StoredLayer | None:
    """Return the layer under those of `strays` that fit its tensors, if they agree on how to read it.

    Rules name modules as the quantizer saw them, and transformers may have renamed these when saving. So a
    rule that matches no stored name may be meant for any layer.
    """
    layers = []
    for settings in strays:
        with suppress(IronValueError, IronTypeError):
            layers.append(build(settings))
    readings = {(layer.info.shape, layer.info.scheme, layer.info.group_size) for layer in layers}
    return layers[0] if len(readings) == 1 else None
