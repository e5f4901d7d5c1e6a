"""Copies of the Hub's weight files that hold only their headers. The rest is a hole, and takes no disk."""

import json
import re
from pathlib import Path
from typing import IO

from iron.checkpoints.gguf_header import check_start, parse_header
from iron.checkpoints.gguf_names import SUFFIX
from iron.errors import IronValueError
from iron.limits import MAX_HEADER_BYTES, check_limit

_FIRST_BYTES = 1 << 20
# These small tensors are settings in all but name, and are read on opening a model.
_SETTINGS = re.compile(r"rope_\w+\.weight|.*\.weight_shape")
_SETTING_BYTES = 1 << 12


def copy_header(remote: IO[bytes], size: int, copy: Path) -> None:
    """Write `copy`, of the same size as the remote file, by reading only a few ranges of that."""
    header, offsets = _gguf(remote, size) if copy.suffix.lower() == SUFFIX else _safetensors(remote)
    copy.parent.mkdir(parents=True, exist_ok=True)
    with copy.open("wb") as local:
        local.write(header)
        for name, offset in offsets.items():
            if _SETTINGS.fullmatch(name):
                local.seek(remote.seek(offset))
                local.write(remote.read(_SETTING_BYTES))
        local.truncate(size)


def _safetensors(remote: IO[bytes]) -> tuple[bytes, dict[str, int]]:
    start = remote.read(8)
    length = int.from_bytes(start, "little")
    check_limit("the size of its header in bytes", length, MAX_HEADER_BYTES)
    text = remote.read(length)
    entries = {name: entry for name, entry in json.loads(text).items() if name != "__metadata__"}
    return start + text, {name: 8 + length + entry["data_offsets"][0] for name, entry in entries.items()}


def _gguf(remote: IO[bytes], size: int) -> tuple[bytes, dict[str, int]]:
    """A GGUF header does not say how long it is, so ever more is read until it parses."""
    data = remote.read(_FIRST_BYTES)
    check_start(data[:24])
    while True:
        try:
            header = parse_header(data)
            return data[: header.data_start], {entry.name: entry.offset for entry in header.entries}
        except IronValueError:
            if len(data) >= min(size, MAX_HEADER_BYTES) or not (more := remote.read(len(data))):
                raise
            data += more
