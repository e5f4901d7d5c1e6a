"""config.json and the quantization settings, however they were spelled and wherever they were saved."""

import math
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

from iron.checkpoints.files import brief, read_object, warn
from iron.errors import CheckpointError
from iron.formats.checks import either

_SIDE_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
_SECTIONS = ("quantization_config", "compression_config")
_KEYED_BY_NAME = {"dynamic", "extra_config", "config_groups", "auto_map", "label2id", "id2label"}
_ALIASES = {
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "groupsize": "group_size",
    "act_order": "desc_act",
}
_DECISIVE = ("quant_method", "bits", "group_size", "sym", "desc_act", "checkpoint_format", "version")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[ -]")
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}
_MAX_DEPTH = 64


@dataclass(frozen=True)
class Settings:
    """Settings give typed access to a JSON object. Null counts as absent, and numbers may be quoted."""

    values: dict[str, Any]
    file: Path

    def refuse(self, cause: str) -> NoReturn:
        raise CheckpointError(f"{self.file}: {cause}")

    def _wrong(self, key: str, expected: str, value: object) -> NoReturn:
        self.refuse(f"{key} must be {expected}, but is {'missing' if value is None else brief(value)}")

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def integer(self, key: str, default: int | None = None) -> int:
        return self._as_integer(key, self.get(key, default))

    def _as_integer(self, key: str, value: object) -> int:
        number = re.fullmatch(r"([+-]?[0-9]{1,18})(\.0*)?", str(value).strip())
        return int(number[1]) if number else self._wrong(key, "an integer", value)

    def integers(self, key: str) -> list[int]:
        """Return one integer, or a list of them."""
        value = self.get(key, [])
        return [self._as_integer(key, item) for item in (value if isinstance(value, list) else [value])]

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        try:
            number = float(str(value))
        except ValueError:
            number = math.nan
        return number if math.isfinite(number) else self._wrong(key, "a finite number", value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        truth = _TRUTHS.get(str(value).strip().lower())
        return self._wrong(key, "true or false", value) if truth is None else truth

    def word(self, key: str, default: str = "") -> str:
        value = self.get(key, default)
        return value.strip().lower() if isinstance(value, str) else self._wrong(key, "a string", value)

    def choice(self, key: str, options: Collection[str], default: str = "") -> str:
        word = self.word(key, default)
        if word not in options:
            given = f"{brief(word)} is not supported" if word else "is missing"
            self.refuse(f"{key} {given}; we read {either(list(options))}")
        return word

    def strings(self, key: str) -> list[str]:
        value = self.get(key, [])
        items = [value] if isinstance(value, str) else value
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            self._wrong(key, "a list of strings", value)
        return [item.strip() for item in items]

    def block(self, key: str) -> tuple[int, int]:
        """Return a [rows, columns] pair, which old configs write as "128x128"."""
        value = self.get(key)
        items = value.split("x") if isinstance(value, str) else value
        sizes = [self._as_integer(key, item) for item in items] if isinstance(items, list) else []
        if len(sizes) != 2 or min(sizes) < 1:
            self._wrong(key, "two positive sizes", value)
        return sizes[0], sizes[1]

    def section(self, key: str) -> Self:
        value = self.get(key, {})
        if not isinstance(value, dict):
            self._wrong(key, "an object", value)
        return type(self)(value, self.file)

    def overridden(self, overrides: "Settings") -> Self:
        given = {key: value for key, value in overrides.values.items() if value is not None}
        return type(self)(self.values | given, self.file)


def read_config(folder: Path) -> tuple[dict[str, Any], Settings]:
    """Read config.json, and the quantization settings in it or beside it, which a dense model lacks."""
    path = folder / "config.json"
    config = _read(path) if os.path.lexists(path) else Settings({}, path)
    owners = (config, config.section("text_config"))
    found = [owner.section(key) for owner in owners for key in _SECTIONS if owner.get(key) is not None][:1]
    for name in _SIDE_FILES:
        if os.path.lexists(folder / name):
            side = _read(folder / name)
            found.append(side.section(_SECTIONS[0]) if side.get(_SECTIONS[0]) else side)

    found = [_unaliased(settings) for settings in found if settings.values]
    if not found:
        return config.values, Settings({}, path)
    first, *others = found
    values = dict(first.values)
    for other in others:
        for key in _DECISIVE:
            if key in values and key in other.values and _plain(values[key]) != _plain(other.values[key]):
                warn(
                    f"{other.file} gives {key} as {brief(other.values[key])}, which disagrees with "
                    f"{first.file.name}; reading every layer with {brief(values[key])}"
                )
        values = other.values | values
    return config.values, Settings(values, first.file)


def _plain(value: object) -> object:
    text = str(value).strip().lower().removesuffix(".0")
    return _TRUTHS.get(text, text)


def _unaliased(settings: Settings) -> Settings:
    given = {key: value for key, value in settings.values.items() if value is not None}
    renamed = {_ALIASES[key]: value for key, value in given.items() if key in _ALIASES}
    return Settings(renamed | given, settings.file)


def _read(path: Path) -> Settings:
    return Settings(_normalised(read_object(path), path), path)


def _normalised(value: Any, file: Path, keep_keys: bool = False, depth: int = 0) -> Any:
    """Put keys in snake case, apart from those that name layers, labels or classes."""
    if depth > _MAX_DEPTH:
        raise CheckpointError(f"{file}: values are nested more than {_MAX_DEPTH} deep")
    if isinstance(value, list):
        return [_normalised(item, file, False, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    result: dict[str, Any] = {}
    for key, item in value.items():
        name = key if keep_keys or "." in key else _WORD_BREAK.sub("_", key.strip()).lower()
        item = _normalised(item, file, not keep_keys and name in _KEYED_BY_NAME, depth + 1)
        if name in result and result[name] != item:
            raise CheckpointError(
                f"{file}: {name} is given twice, as {brief(result[name])} and {brief(item)}"
            )
        result[name] = item
    return result
