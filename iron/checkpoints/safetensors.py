"""Reading and writing safetensors, one tensor at a time.

The safetensors package maps the whole file, so every page that it has read stays resident, and
it writes only from tensors that are all in memory.
"""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from iron.checkpoints.files import (
    CHANGED,
    blaming,
    brief,
    check_not_stand_in,
    check_regular,
    file_version,
    parse_object,
)
from iron.errors import IronValueError
from iron.limits import MAX_ELEMENTS, MAX_HEADER_BYTES, check_limit
from iron.tensors import as_bytes

_MAX_AXES = 32
_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "C64": np.complex64,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_NAMES = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}
_ENTRY_BYTES = 160  # of a header's entry, apart from its name


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    file: Path
    offset: int
    version: tuple[int, int]  # of the file, when its header was read

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        """Return a fresh, writable array.

        Each read opens the file anew, so threads and forks share no position.
        """
        with blaming(f"{self.file}: tensor {self.name}"):
            check_regular(self.file)
            with self.file.open("rb") as stream:
                data = np.empty(self.nbytes, np.uint8)
                stream.seek(self.offset)
                if stream.readinto(data.data) != data.size or file_version(stream.fileno()) != self.version:
                    raise IronValueError(CHANGED)
        return data.view(self.dtype).reshape(self.shape)


def read_header(file: Path) -> dict[str, StoredTensor]:
    """Return the tensors of one file, which must cover its data exactly."""
    with blaming(file):
        check_regular(file)
        with file.open("rb") as stream:
            version = file_version(stream.fileno())
            size, start = version[0], stream.read(32)
            length = int.from_bytes(start[:8], "little")
            if size < 8:
                raise IronValueError(f"the file is truncated: it has only {size} bytes")
            if length > MAX_HEADER_BYTES:
                check_not_stand_in(start)
                raise IronValueError(
                    f"this is not a safetensors file, or is damaged: its header claims {length:,} bytes, "
                    f"but the most we take is {MAX_HEADER_BYTES:,}"
                )
            if 8 + length > size:
                raise IronValueError(
                    f"the file is truncated: its header needs {8 + length:,} bytes of {size:,}"
                )
            stream.seek(8)
            header = parse_object(stream.read(length), "the safetensors header", "utf-8")
        header.pop("__metadata__", None)
        tensors = {
            name: _parse_entry(name, entry, file, 8 + length, version) for name, entry in header.items()
        }
        _check_coverage(list(tensors.values()), 8 + length, size)
    return tensors


def _are_sizes(value: object) -> bool:
    return isinstance(value, list) and all(type(item) is int and 0 <= item < 1 << 64 for item in value)


def _parse_entry(name: str, entry: Any, file: Path, base: int, version: tuple[int, int]) -> StoredTensor:
    if not isinstance(entry, dict):
        raise IronValueError(f"tensor {name} needs a dtype, shape and data_offsets, but has {brief(entry)}")
    dtype, shape, offsets = entry.get("dtype"), entry.get("shape", ""), entry.get("data_offsets", "")
    if not isinstance(dtype, str) or dtype not in _DTYPES:
        raise IronValueError(f"tensor {name} has the unsupported dtype {brief(dtype)}")
    if not _are_sizes(shape) or len(shape) > _MAX_AXES:
        raise IronValueError(f"tensor {name} needs a list of sizes as its shape, but has {brief(shape)}")
    if not _are_sizes(offsets) or len(offsets) != 2:
        raise IronValueError(f"tensor {name} needs [begin, end] as data_offsets, but has {brief(offsets)}")
    check_limit(f"the number of elements of tensor {name}", math.prod(max(n, 1) for n in shape), MAX_ELEMENTS)
    tensor = StoredTensor(name, np.dtype(_DTYPES[dtype]), tuple(shape), file, base + offsets[0], version)
    if offsets[1] - offsets[0] != tensor.nbytes:
        raise IronValueError(
            f"tensor {name}, {dtype} {shape}, needs {tensor.nbytes:,} bytes, but has data_offsets {offsets}"
        )
    return tensor


def _check_coverage(tensors: list[StoredTensor], position: int, size: int) -> None:
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset != position:
            fault = "overlaps another" if tensor.offset < position else "follows a gap"
            raise IronValueError(f"the header is damaged: tensor {tensor.name} {fault}")
        position += tensor.nbytes
        if position > size:
            raise IronValueError(
                f"the file is truncated: tensor {tensor.name} ends at byte {position:,} of {size:,}"
            )
    if position != size:
        raise IronValueError(
            f"the file is damaged: its tensors end at byte {position:,}, but it has {size:,}"
        )


def write_tensors(file: Path, tensors: Iterable[tuple[str, np.ndarray]], names: Iterable[str]) -> None:
    """Write each tensor as it comes. `names` are all that may come, to leave room for the header."""
    room = (sum(len(json.dumps(name)) + _ENTRY_BYTES for name in names) + _ENTRY_BYTES) // 64 * 64 + 56
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    with file.open("wb") as stream:

        def write(name: str, array: np.ndarray) -> None:
            start = stream.tell() - 8 - room
            offsets = [start, start + stream.write(as_bytes(np.ascontiguousarray(array)).data)]
            header[name] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": offsets}

        stream.seek(8 + room)
        odd = []  # The format allows no gaps, so these go last, where they misalign nothing.
        for name, array in tensors:
            if array.nbytes % 8 and array.nbytes < 1 << 20:
                odd.append((name, array))
            else:
                write(name, array)
        for name, array in sorted(odd, key=lambda item: -item[1].itemsize):
            write(name, array)
        text = json.dumps(header, separators=(",", ":")).encode()
        check_limit("the safetensors header's size in bytes", len(text), room)
        stream.seek(0)
        stream.write(room.to_bytes(8, "little") + text.ljust(room))
