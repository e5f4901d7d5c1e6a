"""AWQ in AutoAWQ's GEMM layout."""

from iron.checkpoints.readers.base import LayerInfo, Parts, StoredLayer
from iron.checkpoints.readers.gptq import GroupedReader
from iron.checkpoints.settings import Settings
from iron.errors import IronValueError
from iron.formats import layouts
from iron.formats.checks import SCALE_DTYPES, WORD_DTYPES
from iron.formats.weight import QuantizedWeight


class AWQReader(GroupedReader):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for key in ("version", "format", "checkpoint_format"):
            settings.choice(key, ["gemm"], "gemm")
        if settings.word("backend").replace("_", "-") == "llm-awq":
            settings.refuse("the llm-awq layout is not supported; we read AutoAWQ's gemm")

    def _build(self, parts: Parts, settings: Settings) -> StoredLayer:
        return AWQLayer(parts, settings)


class AWQLayer(StoredLayer):
    def __init__(self, parts: Parts, settings: Settings) -> None:
        if (bits := settings.integer("bits")) != 4:
            raise IronValueError(f"bits must be 4 for AWQ, but is {bits}")
        self.parts = parts
        self.qweight, self.qzeros = parts.need("qweight", WORD_DTYPES), parts.need("qzeros", WORD_DTYPES)
        self.scales = parts.need("scales", SCALE_DTYPES)
        parts.allow_only("qweight", "qzeros", "scales")
        shapes = self.qweight.shape, self.scales.shape, self.qzeros.shape
        n, k, size = layouts.awq_geometry(*shapes, settings.integer("group_size"))
        self.info = LayerInfo((n, k), "int4", size, self.scales.dtype, True, False)
        self.symmetric = False

    def read(self) -> QuantizedWeight:
        tensors = self.qweight.read(), self.scales.read(), self.qzeros.read()
        return QuantizedWeight.from_awq(*tensors, group_size=self.info.group_size)
