"""What both readers of settings share: a key that nothing has read is refused, unless it is harmless."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from iron.checkpoints.files import brief
from iron.checkpoints.settings import Settings
from iron.errors import UnsupportedModelError, UnsupportedSettingError
from iron.formats.checks import either
from iron.llm.config import FAMILIES, Family

MAX_LAYERS = 1 << 12
MAX_HEAD_SIZE = 1 << 12


class _Watched(dict[str, Any]):
    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)


def watched(values: Mapping[str, Any], file: Path) -> Settings:
    return Settings(_Watched(values), file)


def refuse_unread(settings: Settings, harmless: str, neutral: Mapping[str, Any]) -> None:
    """`harmless` is a pattern of keys that never matter; `neutral` has the value at which a key does not."""
    assert isinstance(settings.values, _Watched)
    for key, value in settings.values.items():
        known = key in settings.values.read or re.fullmatch(harmless, key, re.VERBOSE)
        if not known and value is not None and value != neutral.get(key):
            unsupported(settings, key, value)


def unsupported(settings: Settings, key: str, value: object) -> NoReturn:
    raise UnsupportedSettingError(
        f"{settings.file}: {key} is {brief(value)}, which iron.llm does not implement, and which may change "
        "the model's results"
    )


def find_family(settings: Settings, key: str, name: str) -> Family:
    if name not in FAMILIES:
        given = f"is {brief(name)}" if name else "is missing"
        raise UnsupportedModelError(
            f"{settings.file}: {key} {given}, but iron.llm runs only {either(list(FAMILIES))}"
        )
    return FAMILIES[name]


def size(settings: Settings, key: str, default: int | None = None, most: int = 1 << 40) -> int:
    value = settings.integer(key, default)
    return value if 1 <= value <= most else settings.refuse(f"{key} must be in 1..{most:,}, but is {value}")


def check_heads(settings: Settings, heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        settings.refuse(f"{heads} attention heads cannot share {kv_heads} key and value heads evenly")


def check_rope(settings: Settings, base: float, turned: int, head_size: int) -> None:
    if base <= 1:
        settings.refuse(f"RoPE's base must be above 1, but is {base:g}")
    if turned % 2 or not 0 < turned <= head_size:
        settings.refuse(f"RoPE must turn an even number of a head's {head_size} values, but turns {turned}")
