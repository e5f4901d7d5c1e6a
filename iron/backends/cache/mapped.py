"""Cache entries that are mapped rather than read: the packed weights of a model.

They are large, and can always be made again. So unlike all other entries they have a limit, beyond which the
least recently used go, and any trouble with the disk only means that they are not kept.
"""

import json
import math
import mmap
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from iron.backends.cache import store
from iron.errors import CacheError, IronValueError
from iron.linux import map_file

KIND = "weights"
_DEFAULT_LIMIT_GB = 32
_LEFT_FREE = 2 << 30  # We never take the last of a disk.
_DATA, _INDEX = "data", "index.json"
_ALIGNMENT = 4096

Spans = list[list[int]]  # Each is the offset and the length of one buffer.


def limit_bytes() -> int:
    setting = os.environ.get("IRON_WEIGHTS_CACHE_GB", "").strip()
    try:
        gigabytes = float(setting or _DEFAULT_LIMIT_GB)
    except ValueError:
        gigabytes = math.nan
    if not 0 <= gigabytes < math.inf:
        raise IronValueError(f"expected a number of gigabytes in IRON_WEIGHTS_CACHE_GB, got {setting!r}")
    return int(gigabytes * 1e9)


class MappedEntry:
    """Holds lists of buffers by name. If it is not in the cache, `keep` writes it, and `finish` adds it."""

    def __init__(self, key_parts: Sequence[object], label: str) -> None:
        self._name, self._label, self._limit = store.entry_name(KIND, key_parts), label, limit_bytes()
        self._index: dict[str, Spans] = {}
        self._data: BinaryIO | None = None
        self._whole: memoryview | None = None
        self._staging: Path | None = None
        self._resources = ExitStack()
        with suppress(OSError, CacheError):
            self._folder = store.cache_dir() / self._name
            if self._limit and not self._open():
                self._begin()

    def find(self, name: str) -> list[memoryview] | None:
        if self._whole is None or name not in self._index:
            return None
        return [self._whole[offset : offset + length] for offset, length in self._index[name]]

    def keep(self, name: str, buffers: Sequence[memoryview]) -> list[memoryview] | None:
        """Write these, and return them mapped, so that the system can drop them. Return None on failure."""
        if self._data is None:
            return None
        try:
            if (
                self._staging is None
            ):  # The entry lacks something that is asked for, so the next load makes another.
                store.discard(self._folder)
                raise FileNotFoundError(name)
            spans = self._index[name] = [self._append(self._data, each) for each in buffers]
            start = spans[0][0] - spans[0][0] % mmap.ALLOCATIONGRANULARITY
            mapped = map_file(self._data.fileno(), start)
            return [mapped[offset - start :][:length] for offset, length in spans]
        except (OSError, CacheError):
            self.close()
            return None

    def finish(self) -> None:
        """Move what was written into its place, at once."""
        with suppress(OSError, CacheError):
            if self._data and self._staging:
                os.fsync(self._data.fileno())
                index = {"file": _version(self._data), "buffers": self._index}
                (self._staging / _INDEX).write_text(json.dumps(index))
                store.seal(self._staging, self._name, self._label)
                _make_room(self._data.tell(), self._limit)
                shutil.rmtree(self._folder, ignore_errors=True)
                self._staging.rename(self._folder)
        self.close()

    def close(self) -> None:
        """Drop what is not finished. What is mapped stays valid, even if its file goes."""
        self._data = self._whole = None
        with suppress(OSError):
            self._resources.close()

    def _open(self) -> bool:
        """Checking every byte would take as long as packing. A file that was written to has another time."""
        try:
            text = (self._folder / _INDEX).read_bytes()
            data = self._resources.enter_context((self._folder / _DATA).open("rb"))
            index = json.loads(text)
            if not store.is_sealed(self._folder, _INDEX, text) or index["file"] != _version(data):
                return False
            self._whole = map_file(data.fileno(), 0)
        except (OSError, ValueError, KeyError, TypeError):
            return False
        self._data, self._index = data, index["buffers"]
        with suppress(OSError):  # The cache may be read-only.
            os.utime(self._folder)
        return True

    def _begin(self) -> None:
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned()
        if self._resources.enter_context(_if_free(self._folder)):  # Else another process is writing it.
            staging = self._folder.with_suffix(f".{os.urandom(8).hex()}.tmp")
            staging.mkdir(mode=0o700)  # The model may be private.
            self._resources.callback(shutil.rmtree, staging, ignore_errors=True)
            self._data, self._staging = self._resources.enter_context((staging / _DATA).open("w+b")), staging

    def _append(self, data: BinaryIO, buffer: memoryview) -> list[int]:
        offset = -(-data.tell() // _ALIGNMENT) * _ALIGNMENT
        if (
            offset + buffer.nbytes > self._limit
            or shutil.disk_usage(self._folder.parent).free < buffer.nbytes + _LEFT_FREE
        ):
            raise OSError("there is no room")
        data.seek(offset)
        data.write(buffer)
        data.flush()
        return [offset, buffer.nbytes]


def _version(file: BinaryIO) -> list[int]:
    status = os.fstat(file.fileno())
    return [status.st_size, status.st_mtime_ns]


@contextmanager
def _if_free(entry: Path) -> Iterator[bool]:
    """Lock an entry, unless another has. Say which."""
    with ExitStack() as stack:
        try:
            stack.enter_context(store.locked(entry, wait=False))
        except CacheError:
            yield False
        else:
            yield True


def _remove_abandoned() -> None:
    """Remove what killed processes were writing."""
    for staging in store.cache_dir().glob(f"iron-{KIND}-*.tmp"):
        with _if_free(staging.with_name(staging.name.partition(".")[0])) as is_free:
            if is_free:
                shutil.rmtree(staging, ignore_errors=True)


def _make_room(nbytes: int, limit: int) -> None:
    """Remove the least recently used, until so many more bytes fit."""
    ours = [
        folder for folder in store.entry_folders(store.cache_dir()) if folder.name.startswith(f"iron-{KIND}-")
    ]
    for folder in sorted(ours, key=lambda folder: -folder.stat().st_mtime_ns):
        nbytes += store.describe(folder).nbytes
        if nbytes > limit:
            shutil.rmtree(folder, ignore_errors=True)
