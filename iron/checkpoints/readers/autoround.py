"""AutoRound's own format: GPTQ or AWQ tensors, with per-layer settings in `extra_config`."""

import re

from iron.checkpoints.readers.awq import AWQLayer
from iron.checkpoints.readers.base import Layer, Parts
from iron.checkpoints.readers.gptq import GPTQLayer, GroupedReader
from iron.checkpoints.settings import Settings
from iron.errors import IronValueError

_LAYOUTS = {
    "auto_round:auto_gptq": "v1",
    "auto_round:gptq": "v1",
    "auto_round:gptq:exllamav2": "v1",
    "gptq:exllamav2": "v1",
    "auto": "v1",
    "auto_round": "v2",
    "auto_round:gptqmodel": "v2",
    "auto_round:exllamav2": "v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


class AutoRoundReader(GroupedReader):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        key = "packing_format" if settings.word("packing_format") else "backend"  # its earlier name
        self._layout = _LAYOUTS[settings.choice(key, _LAYOUTS, "auto")]
        for key in ("rotation_config", "hadamard_config", "transform_config"):
            if settings.get(key):
                settings.refuse(f"{key} is not supported: the weights need their inputs rotated")
        self._extra = settings.section("extra_config")
        # Keys are layer names or regular expressions, and there may be thousands of names.
        self._patterns = {
            key: settings.pattern(key) for key in self._extra.values if not re.fullmatch(r"[\w.]+", key)
        }
        if (bits := settings.integer("act_bits", 16)) < 16:
            timing = "dynamic" if settings.flag("act_dynamic", True) else "static"
            self.activation_scheme = f"{timing} {bits}-bit"

    def _extra_key(self, name: str) -> str | None:
        if name in self._extra.values:
            return name
        found = (key for key, pattern in self._patterns.items() if pattern.search(name))
        tails = (name.split(".", skip)[-1] for skip in range(1, name.count(".") + 1))
        return next(found, None) or next((tail for tail in tails if tail in self._extra.values), None)

    def layer(self, parts: Parts) -> Layer:
        settings = self.layer_settings(parts.name)
        if key := self._extra_key(parts.name):
            settings = settings.overridden(self._extra.section(key))
        if settings.integer("bits") >= 16:
            raise self.left_unquantized()
        if not (kind := settings.word("data_type", "int")).startswith("int"):
            raise IronValueError(f"AutoRound's data_type {kind!r} is not supported; we read int")
        if self._layout == "awq":
            return AWQLayer(parts, settings)
        return GPTQLayer(parts, settings, self._layout == "v2")
