"""What the names of GGUF files say: the parts of a split one, and the type that a tag asks for."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from iron.errors import IronValueError

SUFFIX = ".gguf"
_PART = re.compile(r"(?P<stem>.*)-[0-9]{5}-of-(?P<total>[0-9]{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_DRAFT = re.compile(
    r"(mtp|dflash|eagle3|dspark)-"
)  # in capitals, MTP marks a whole model that has such layers
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # as in llama.cpp


def part_names(name: str) -> list[str]:
    """Return all parts of the file that `name` is any part of."""
    part = _PART.fullmatch(name)
    total = max(int(part["total"]), 1) if part else 1
    return [_part_name(name, number) for number in range(1, total + 1)]


def _part_name(name: str, number: int) -> str:
    part = _PART.fullmatch(name)
    return f"{part['stem']}-{number:05}-of-{part['total']}{part['suffix']}" if part else name


def models(files: Iterable[str]) -> list[str]:
    """Return the first part of each model among these GGUF files."""
    return sorted({_part_name(name, 1) for name in files if not _is_companion(PurePosixPath(name).name)})


def is_draft(name: str) -> bool:
    """Tell whether the file only guesses tokens for another model, as llama.cpp tells it."""
    return bool(_DRAFT.search(PurePosixPath(name).name))


def _is_companion(name: str) -> bool:
    """Tell whether the file is a draft, a vision tower or calibration data, and so no model."""
    if is_draft(name):
        return True
    # A model that was quantized with such data may say so beside its type: Model-Q4_0-imatrix.gguf.
    name = name.lower()
    return "mmproj" in name or ("imatrix" in name and not re.search(r"q[0-9]_", name))


def tagged(names: list[str], tag: str | None) -> str:
    """Return the one model that a tag, or a file's own name, picks. Without a tag it is the usual one."""
    matches = names
    for wanted in [tag] if tag else _DEFAULT_TAGS:
        pattern = re.compile(rf"(^|[-_./]){re.escape(wanted)}[-./]", re.IGNORECASE)
        exact = [name for name in names if wanted in (name, PurePosixPath(name).name)]
        found = exact or [name for name in names if pattern.search(name)]
        if found:
            matches = found
            break
        if tag:
            raise IronValueError(f"no GGUF model has the tag {tag}; there are {', '.join(names)}")
    if len(matches) > 1:
        raise IronValueError(
            f"any of {', '.join(matches)} could be the model; put its tag or its name after a colon"
        )
    return matches[0]
