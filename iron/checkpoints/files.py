"""Reading a checkpoint's files, with errors that name the file."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from iron.errors import CheckpointError, IronTypeError, IronValueError, IronWarning
from iron.limits import MAX_HEADER_BYTES, check_limit

CHANGED = "the file has changed since it was opened; load it again"
_LFS_POINTER = b"version https://git-lfs"
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02\x8a\x0a")  # torch.save's zip and legacy forms


@contextmanager
def blaming(where: object) -> Iterator[None]:
    """Turn a complaint about a value into a CheckpointError that says where the value came from."""
    try:
        yield
    except CheckpointError:
        raise
    except (IronValueError, IronTypeError) as error:
        raise CheckpointError(f"{where}: {error}") from None
    except OSError as error:
        raise CheckpointError(f"{where}: cannot be read: {error.strerror or error}") from error


def warn(message: str) -> None:
    warnings.warn(message, IronWarning, stacklevel=2)


def brief(value: object) -> str:
    """Show a value from a file, cut short enough for a message."""
    text = repr(value)
    return text if len(text) <= 120 else text[:117] + "..."


def check_regular(path: Path) -> None:
    if not os.path.isfile(path):  # opening a pipe would wait for ever
        raise IronValueError("is not a regular file" if os.path.exists(path) else "the file is missing")


def check_not_stand_in(start: bytes) -> None:
    """Refuse, by its first bytes, what is often found in a real file's place."""
    if start.startswith(_LFS_POINTER):
        raise IronValueError("this is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if start.startswith(_PICKLE_STARTS):
        raise IronValueError("this is a pickle, which we never load; convert it to safetensors")


def parse_object(data: bytes, what: str, encoding: str | None = None) -> dict[str, Any]:
    """Parse a JSON object. Without an `encoding`, it may be UTF-8, -16 or -32, and have a BOM."""
    value = parse_json(data, what, encoding)
    if not isinstance(value, dict):
        raise IronValueError(f"{what} must be a JSON object, but is {brief(value)}")
    return value


def parse_json(data: bytes, what: str, encoding: str | None = None) -> Any:
    try:
        return json.loads(data.decode(encoding) if encoding else data)
    except UnicodeDecodeError as error:
        raise IronValueError(f"{what} is damaged, or was not saved as UTF-8: {error}") from None
    except (ValueError, RecursionError) as error:
        raise IronValueError(f"{what} is not valid JSON: {error}") from None


def file_version(file: int | Path) -> tuple[int, int]:
    status = os.stat(file)
    return status.st_size, status.st_mtime_ns


def read_bytes(path: Path) -> bytes:
    with blaming(path):
        check_regular(path)
        check_limit("its size in bytes", path.stat().st_size, MAX_HEADER_BYTES)
        data = path.read_bytes()
        check_not_stand_in(data)
        return data


def read_object(path: Path) -> dict[str, Any]:
    with blaming(path):
        return parse_object(read_bytes(path), "the file")
