"""AutoRound's own format: GPTQ or AWQ tensors, with per-layer settings in `extra_config`."""

import re
from collections.abc import Sequence

from iron.checkpoints.patterns import first_matches
from iron.checkpoints.readers.awq import AWQLayer
from iron.checkpoints.readers.base import Parts, StoredLayer, distinct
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
        self._extra_keys: dict[str, str] = {}
        if (bits := settings.integer("act_bits", 16)) < 16:
            timing = "dynamic" if settings.flag("act_dynamic", True) else "static"
            self.activation_scheme = f"{timing} {bits}-bit"

    def match_rules(self, names: Sequence[str]) -> None:
        """A key is a layer's name, a regular expression, or the end of a name, in order of precedence."""
        super().match_rules(names)
        keys = self._extra.values
        patterns = [key for key in keys if not re.fullmatch(r"[\w.]+", key)]
        unlisted = [name for name in names if name not in keys]
        matches = first_matches(self.settings, patterns, unlisted, anywhere=True)
        for name in names:
            tails = [name.split(".", skip)[-1] for skip in range(name.count(".") + 1)]
            known_tails = [tail for tail in tails if tail in keys]
            if name in matches:
                self._extra_keys[name] = patterns[matches[name]]
            elif known_tails:
                self._extra_keys[name] = known_tails[0]
        used = set(self._extra_keys.values())
        self._strays += distinct(self._extra.section(key) for key in keys if key not in used)

    def layer_settings(self, name: str) -> Settings:
        settings, key = super().layer_settings(name), self._extra_keys.get(name)
        return settings.overridden(self._extra.section(key)) if key else settings

    def _build(self, parts: Parts, settings: Settings) -> StoredLayer:
        if settings.integer("bits") >= 16:
            raise self.left_unquantized()
        if not (kind := settings.word("data_type", "int")).startswith("int"):
            raise IronValueError(f"AutoRound's data_type {kind!r} is not supported; we read int")
        if self._layout == "awq":
            return AWQLayer(parts, settings)
        return GPTQLayer(parts, settings, self._layout == "v2")
