"""FP8 as transformers, DeepSeek, AutoFP8 and FBGEMM save it: per tensor, per channel or in blocks."""

import numpy as np

from iron.checkpoints.readers.base import ACTIVATION_PARTS, LayerInfo, Parts, Reader, StoredLayer
from iron.checkpoints.settings import Settings
from iron.errors import IronValueError
from iron.formats import layouts
from iron.formats.checks import SCALE_DTYPES, check_size, resolve_group_size
from iron.formats.dtypes import E4M3, E8M0
from iron.formats.minifloat import decode_e8m0
from iron.formats.weight import QuantizedWeight

_SPELLINGS = ("e4m3", "e4m3fn", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3", "float8_e4m3fn")


class FP8Reader(Reader):
    markers = ("weight_scale_inv", "weight_scale")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.choice("fmt", _SPELLINGS, "e4m3")
        timing = settings.choice("activation_scheme", ["dynamic", "static", "none"], "dynamic")
        self.activation_scheme = None if timing == "none" else f"{timing} fp8"

    def layer(self, parts: Parts) -> StoredLayer:
        return FP8Layer(parts, self.settings)


class FP8Layer(StoredLayer):
    def __init__(self, parts: Parts, settings: Settings) -> None:
        self.parts, self.codes = parts, parts.need("weight", [E4M3])
        part = "weight_scale_inv" if "weight_scale_inv" in parts else "weight_scale"  # both multiply
        powers = [E8M0, np.dtype(np.uint8)] if settings.word("scale_fmt") == "ue8m0" else [E8M0]
        self.scales = parts.need(part, [*SCALE_DTYPES, *powers])
        parts.allow_only("weight", part, "act_scale", "activation_scale", *ACTIVATION_PARTS)
        if len(self.codes.shape) != 2:
            raise IronValueError(f"weight must have two axes, but has shape {list(self.codes.shape)}")
        n, k = self.codes.shape
        check_size(n, k)

        block = None if settings.get("weight_block_size") is None else settings.block("weight_block_size")
        if block is None and self.scales.shape not in ((), (1,), (1, 1), (n,), (n, 1)):
            raise IronValueError(
                f"{part} has shape {list(self.scales.shape)}, which is neither one scale nor one a row, "
                f"but {settings.file.name} gives no weight_block_size"
            )
        self.block = layouts.scale_block(part, self.scales.shape, n, k, block)
        dtype = np.dtype(np.float32) if self.scales.dtype in powers else self.scales.dtype
        self.info = LayerInfo((n, k), "fp8", resolve_group_size(self.block[1], k), dtype, False, False)

    def read(self) -> QuantizedWeight:
        scales = self.scales.read()
        if scales.dtype != self.info.scale_dtype:
            scales = decode_e8m0(scales).astype(np.float32)
        scales = layouts.expand_rows(scales, *self.info.shape, self.block)
        return QuantizedWeight(self.info.shape, "fp8", self.codes.read(), scales, None, self.info.group_size)
