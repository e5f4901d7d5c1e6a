"""GPTQ, as AutoGPTQ, GPTQModel, Optimum and AutoRound save it."""

import abc
from collections.abc import Sequence

import numpy as np

from iron.checkpoints.files import warn
from iron.checkpoints.patterns import first_matches
from iron.checkpoints.readers.base import LayerInfo, Parts, Reader, StoredLayer, distinct, fitting
from iron.checkpoints.settings import Settings
from iron.errors import IronTypeError, IronValueError
from iron.formats import layouts
from iron.formats.checks import SCALE_DTYPES, either
from iron.formats.packing import transposed, unpack_fields
from iron.formats.schemes import SCHEME_TABLE
from iron.formats.weight import QuantizedWeight

_FORMATS = ("gptq", "gptq_v2")
_WORDS = ("int32", "int16", "int8", "int64")


class GroupedReader(Reader):
    """GPTQ, AWQ and AutoRound share their tensor names, and GPTQModel's per-layer `dynamic` rules."""

    markers = ("qweight", "qzeros")

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._dynamic = settings.section("dynamic")
        self._keys: dict[str, str] = {}  # the first rule that matches each layer
        self._strays: list[Settings] = []

    def match_rules(self, names: Sequence[str]) -> None:
        keys = list(self._dynamic.values)
        patterns = [key[2:] if key.startswith(("-:", "+:")) else key for key in keys]
        self._keys = {name: keys[i] for name, i in first_matches(self.settings, patterns, names).items()}
        used = set(self._keys.values())
        self._strays = distinct(
            self._dynamic.section(key) for key in keys if key not in used and not key.startswith("-:")
        )

    def layer_settings(self, name: str) -> Settings:
        if (key := self._keys.get(name)) is None:
            return self.settings
        if key.startswith("-:"):
            raise self.left_unquantized()
        return self.settings.overridden(self._dynamic.section(key))

    def layer(self, parts: Parts) -> StoredLayer:
        settings = self.layer_settings(parts.name)
        try:
            return self._build(parts, settings)
        except (IronValueError, IronTypeError):
            if layer := fitting(lambda rule: self._build(parts, settings.overridden(rule)), self._strays):
                return layer
            raise

    @abc.abstractmethod
    def _build(self, parts: Parts, settings: Settings) -> StoredLayer: ...


class GPTQReader(GroupedReader):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        if settings.flag("is_marlin_format", False):
            settings.refuse(f"the marlin layout is not supported; we read {either(_FORMATS)}")
        stated = [
            settings.choice(key, _FORMATS) for key in ("checkpoint_format", "format") if settings.word(key)
        ]
        if len(set(stated)) > 1:
            warn(
                f"{settings.file}: checkpoint_format is {stated[0]} but format is {stated[1]}; "
                f"reading every layer as {stated[0]}"
            )
        self._v2 = stated[:1] == ["gptq_v2"]

    def _build(self, parts: Parts, settings: Settings) -> StoredLayer:
        return GPTQLayer(parts, settings, self._v2)


class GPTQLayer(StoredLayer):
    def __init__(self, parts: Parts, settings: Settings, v2: bool) -> None:
        self.parts, self.v2, self.bits = parts, v2, settings.integer("bits")
        self.symmetric = settings.flag("sym", True)
        self.said_symmetric = settings.flag("sym", False)
        self.by_gptqmodel = "gptqmodel" in str(settings.section("meta").get("quantizer")).lower()

        word = np.dtype(settings.choice("pack_dtype", _WORDS, "int32"))
        if self.bits == 3 and word != np.int32:
            raise IronValueError(f"3-bit codes must be packed in int32, but pack_dtype is {word}")
        words = [word, np.dtype(f"u{word}")]
        self.qweight, self.qzeros = parts.need("qweight", words), parts.need("qzeros", words)
        self.scales = parts.need("scales", SCALE_DTYPES)
        has_order = "g_idx" in parts and parts.need("g_idx").shape != (0,)
        self.g_idx = parts.need("g_idx", [np.int32, np.int64, np.int16]) if has_order else None
        parts.allow_only("qweight", "qzeros", "scales", "g_idx")

        n, k, size = layouts.gptq_geometry(
            self.qweight.shape,
            self.scales.shape,
            self.qzeros.shape,
            self.g_idx.shape if self.g_idx else None,
            self.bits,
            settings.integer("group_size"),
            8 * word.itemsize,
        )
        act_order = (
            settings.flag("desc_act", False) and not settings.flag("static_groups", False) and size < k
        )
        if act_order and not self.g_idx:
            raise IronValueError("desc_act is set, but g_idx, which gives each column's group, is missing")
        scheme = "int8" if self.bits == 8 else "int4"
        has_zeros = SCHEME_TABLE[scheme].zero_point != 0 or not self.said_symmetric
        self.info = LayerInfo((n, k), scheme, size, self.scales.dtype, has_zeros, act_order)

    def read(self) -> QuantizedWeight:
        info = self.info
        codes = layouts.gptq_codes(self.qweight.read(), self.bits, info.shape[1])
        scales = transposed(self.scales.read())
        return QuantizedWeight(
            info.shape, info.scheme, codes, scales, self._zeros(), info.group_size, self._order()
        )

    def _order(self) -> np.ndarray | None:
        g_idx = self.g_idx.read() if self.g_idx else None
        if g_idx is None or g_idx.any() or self.scales.shape[0] <= 1:
            return g_idx
        if self.info.act_order:
            raise IronValueError("desc_act is set, but g_idx is all zeros, so the columns' groups are lost")
        self.parts.warn("g_idx is all zeros though there are several groups; reading the groups in order")
        return None

    def _zeros(self) -> np.ndarray:
        qzeros, bits, n = self.qzeros.read(), self.bits, self.info.shape[0]
        stored, middle = unpack_fields(qzeros, bits, n), 1 << (bits - 1)
        usual, other = (middle, middle - 1) if self.v2 else (middle - 1, middle)
        if self.symmetric and stored.size and (stored == other).all():
            self.parts.warn(
                f"a symmetric GPTQ {'v2' if self.v2 else 'v1'} layer stores its zero points as {usual}, but "
                f"these are all {other}; reading them as {'v1' if self.v2 else 'v2'}, "
                f"for a zero point of {middle}"
            )
            return layouts.gptq_zeros(qzeros, bits, n, not self.v2)
        if not self.v2 and not self.by_gptqmodel and (wrapped := np.count_nonzero(stored == (1 << bits) - 1)):
            self.parts.warn(
                f"{wrapped} stored zero points are all ones, which GPTQ v1 writers disagree on, and AutoGPTQ "
                "damages their neighbours beyond repair; reading them as GPTQModel does, wrapping around to 0"
            )
        elif self.said_symmetric and (stored != usual).any():
            self.parts.warn(
                "the settings say symmetric, but the zero points are not; reading the stored ones"
            )
        return layouts.gptq_zeros(qzeros, bits, n, self.v2)
