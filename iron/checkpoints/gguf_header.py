"""Parsing a GGUF header. Every count is checked against the bytes that are left before it is acted on."""

import mmap
import os
import struct
from pathlib import Path
from typing import Any, NamedTuple

from iron.checkpoints.files import blaming, brief, check_not_stand_in
from iron.errors import IronValueError
from iron.formats.packing import round_up
from iron.limits import MAX_GGUF_ENTRIES, MAX_GGUF_ITEMS, MAX_HEADER_BYTES, check_limit

_MAGIC = b"GGUF"
_OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg")  # GGML, GGMF and GGJT
_VERSIONS = (2, 3)  # 3 only allowed big-endian files
_AGAIN = "convert the model again with a current llama.cpp"
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_AXES, _MAX_DEPTH = 4, 8
_LENGTH = struct.Struct("<Q")


class TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]  # outermost first, as in NumPy
    type: int
    offset: int  # in the file


class Header(NamedTuple):
    metadata: dict[str, Any]
    entries: list[TensorInfo]
    data_start: int
    alignment: int


def is_gguf(path: Path) -> bool:
    """Tell a GGUF file by its magic. Its forerunners count too, so that they are refused by name."""
    if not os.path.isfile(path):
        return False
    with blaming(path), path.open("rb") as stream:
        return stream.read(4) in (_MAGIC, *_OLD_MAGICS)


def check_start(start: bytes) -> None:
    """Refuse a file by its first 24 bytes, unless they begin a header that we can read."""
    check_not_stand_in(start)
    if start[:4] in _OLD_MAGICS:
        raise IronValueError(f"this is an old GGML file, from before GGUF; {_AGAIN}")
    if not _MAGIC.startswith(start[:4]):
        raise IronValueError(f"this is not a GGUF file: it starts with {start!r}, not with the magic GGUF")
    if len(start) < 24:
        raise IronValueError(f"the file is truncated: it has only {len(start)} bytes")
    version = int.from_bytes(start[4:8], "little")
    if int.from_bytes(start[4:8], "big") in (1, *_VERSIONS):
        raise IronValueError("this GGUF file is big-endian, but we read only little-endian ones")
    if version == 1:
        raise IronValueError(f"GGUF version 1 is too old; {_AGAIN}")
    if version not in _VERSIONS:
        raise IronValueError(f"GGUF version {version} is unknown, or the file is damaged; we read 2 and 3")


def parse_header(data: mmap.mmap | bytes) -> Header:
    """Parse the header of a file that has passed `check_start`."""
    cursor = _Cursor(data)
    _, _, tensors, keys = cursor.numbers("IIQQ")
    for count, least, what in ((tensors, 24, "tensors"), (keys, 13, "keys")):
        cursor.subject = f"its list of {count:,} {what}"
        cursor.need(count * least)
        check_limit(f"the number of {what}", count, MAX_GGUF_ENTRIES)

    metadata: dict[str, Any] = {}
    for index in range(keys):
        cursor.subject = f"the name of key {index}"
        (key,) = cursor.strings(1)
        cursor.subject = f"key {brief(key)}"
        if key in metadata:
            raise IronValueError(f"the header is damaged: {cursor.subject} comes twice")
        # A name or a licence may be in any encoding, since nothing depends on it.
        is_decisive = key == "general.architecture" or key.startswith("tokenizer.")
        cursor.errors = "strict" if is_decisive else "replace"
        (metadata[key],) = cursor.values(cursor.numbers("I")[0], 1)
        cursor.errors = "strict"

    entries = []
    for index in range(tensors):
        cursor.subject = f"the name of tensor {index}"
        (name,) = cursor.strings(1)
        cursor.subject = f"tensor {brief(name)}"
        (axes,) = cursor.numbers("I")
        check_limit(f"the number of axes of {cursor.subject}", axes, _MAX_AXES)
        *sizes, kind, offset = cursor.numbers(f"{axes}QIQ")
        entries.append(TensorInfo(name, tuple(reversed(sizes)), kind, offset))

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise IronValueError(f"general.alignment must be a power of two, but is {brief(alignment)}")
    start = round_up(cursor.position, alignment)
    entries = [entry._replace(offset=start + entry.offset) for entry in entries]
    return Header(metadata, entries, start, alignment)


class _Cursor:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self.data, self.position, self.items = data, 0, 0
        self.subject = "the header"  # what is being read, for messages
        self.errors = "strict"  # what becomes of a string that is not UTF-8

    def need(self, size: int) -> None:
        end = self.position + size
        if end > len(self.data):
            raise IronValueError(
                f"the file is truncated or damaged: {self.subject} reaches byte {end:,} of {len(self.data):,}"
            )
        check_limit(f"the header's size in bytes, up to {self.subject},", end, MAX_HEADER_BYTES)

    def numbers(self, layout: str) -> tuple[Any, ...]:
        size = struct.calcsize(f"<{layout}")
        self.need(size)
        self.position += size
        return struct.unpack_from(f"<{layout}", self.data, self.position - size)

    def strings(self, count: int) -> list[str]:
        """Opening a file spends its time in this loop, on the vocabulary."""
        self.need(8 * count)
        data, end, limit = self.data, self.position, min(len(self.data), MAX_HEADER_BYTES)
        length, errors, texts = _LENGTH.unpack_from, self.errors, []
        try:
            for _ in range(count):
                start = end + 8
                end = start + length(data, end)[0]
                if end > limit:
                    break
                texts.append(data[start:end].decode("utf-8", errors))
        except struct.error:
            end += 8
        except UnicodeDecodeError as error:
            raise IronValueError(f"the header is damaged: {self.subject} is not UTF-8: {error}") from None
        self.need(end - self.position)
        self.position = end
        return texts

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind == _ARRAY:
            check_limit(f"the nesting of arrays in {self.subject}", depth + 1, _MAX_DEPTH)
            return [self._array(depth + 1) for _ in range(count)]
        if kind not in _NUMBERS:
            raise IronValueError(f"the header is damaged: {self.subject} has the unknown value type {kind}")
        return list(self.numbers(f"{count}{_NUMBERS[kind]}"))

    def _array(self, depth: int) -> list[Any]:
        kind, count = self.numbers("IQ")
        self.need(count)
        # An array takes far longer to read than a string or a number does, and no model nests many.
        self.items += count * (MAX_GGUF_ITEMS // MAX_GGUF_ENTRIES if kind == _ARRAY else 1)
        check_limit(f"the number of array items, up to {self.subject},", self.items, MAX_GGUF_ITEMS)
        return self.values(kind, count, depth)
