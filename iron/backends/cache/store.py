"""The cache folder. An entry is built once, under a lock, in a staging folder that is then renamed."""

import errno
import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from iron.backends.cache.entry import NAME, Entry, damage, describe, entry_folders, entry_name, seal
from iron.errors import CacheError

# All that we ever put in the folder: entries, and their locks, staging folders and logs of failed builds.
_OURS = re.compile(rf"(?P<entry>{NAME.pattern})(\.lock|\.log|\.[0-9a-f]{{16}}\.tmp)?")
_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def cache_dir() -> Path:
    """IRON_CACHE_DIR, or the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("IRON_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    import platformdirs

    try:
        return platformdirs.user_cache_path("iron-quant")
    except RuntimeError as error:
        raise CacheError(f"there is no home folder for the cache ({error}): set IRON_CACHE_DIR") from error


def unusable(root: Path, reason: object) -> CacheError:
    if root != cache_dir():  # a bundle
        return CacheError(f"cannot write to the folder {root}: {reason}")
    return CacheError(
        f"cannot write to the cache folder {root}: {reason}. "
        "Set IRON_CACHE_DIR to a writable folder with free space."
    )


def _removed(root: Path) -> CacheError:
    kind = "cache folder" if root == cache_dir() else "folder"
    return CacheError(f"the {kind} {root} was removed or emptied during a build; try again")


@contextmanager
def _writing(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unusable(root, error.strerror or error) from error


@contextmanager
def _locked(entry: Path) -> Iterator[Callable[[], bool]]:
    """Excludes threads and processes alike. The kernel drops the lock of a process that is killed.

    It gives a function that says whether the lock's file is still there.
    """
    path = entry.with_suffix(".lock")
    while True:
        with _writing(entry.parent):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            with _writing(entry.parent):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            # The last holder removed the file that we waited on: lock its successor instead.
            if not _is_linked(descriptor, path):
                continue
            try:
                yield partial(_is_linked, descriptor, path)
                return
            finally:
                with suppress(OSError):
                    path.unlink()
        finally:
            with suppress(OSError):  # closing is not enough: a forked child may share the descriptor
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


def _is_linked(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def install(entry: Path, fill: Callable[[Path], None]) -> None:
    """Unless `entry` is sound already, have `fill` write a sealed folder, and move that into its place."""
    root = entry.parent
    with _writing(root):
        root.mkdir(parents=True, exist_ok=True)
    with _locked(entry) as is_held:
        if damage(entry, entry.name) is None:
            return
        for abandoned in root.glob(f"{entry.name}.*.tmp"):
            shutil.rmtree(abandoned, ignore_errors=True)
        # A fresh name, since the compiler of a killed build may still be writing to the last one.
        staging = entry.with_suffix(f".{os.urandom(8).hex()}.tmp")
        try:
            with _writing(root):
                staging.mkdir()
            try:
                fill(staging)
            except Exception as error:
                if not (is_held() and staging.exists()):
                    raise _removed(root) from error
                if isinstance(error, OSError) and error.errno in _STORAGE_ERRORS:
                    raise unusable(root, error.strerror) from error
                raise
            if not (is_held() and staging.exists()):  # what was sealed may be only a part of the build
                raise _removed(root)
            with _writing(root):
                _remove(entry)
                staging.rename(entry)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def lookup(kind: str, key_parts: Sequence[object]) -> Path | None:
    """The entry's folder, if it is there and every checksum holds."""
    entry = cache_dir() / entry_name(kind, key_parts)
    return entry if damage(entry, entry.name) is None else None


def get_or_build(
    kind: str, key_parts: Sequence[object], build: Callable[[Path], None], label: str = ""
) -> Path:
    """The entry's folder. If it is missing or damaged, `build` first fills an empty one with plain files."""
    if found := lookup(kind, key_parts):
        return found
    entry = cache_dir() / entry_name(kind, key_parts)

    def fill(staging: Path) -> None:
        build(staging)
        seal(staging, entry.name, label)

    install(entry, fill)
    return entry


def entries() -> list[Entry]:
    return [describe(folder) for folder in entry_folders(cache_dir())]


def verify() -> dict[Entry, str]:
    """The damaged entries, and what is wrong with each. They are rebuilt when next needed."""
    return {entry: problem for entry in entries() if (problem := damage(entry.path, entry.path.name))}


def clear() -> int:
    """Remove our entries and what failed builds left, and nothing else. Returns the number of entries."""
    root = cache_dir()
    count = len(entry_folders(root))
    for path in sorted(root.glob("iron-*")):
        if match := _OURS.fullmatch(path.name):
            with _locked(root / match["entry"]), _writing(root):
                if path.suffix != ".lock":  # which goes when it is released
                    _remove(path)
    return count
