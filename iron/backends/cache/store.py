"""The cache folder, and the bundles that carry its entries to a machine without a compiler.

An entry is a folder named after its key, with a manifest of its files' checksums. It is built once, under a
lock, in a staging folder that is then renamed.
"""

import errno
import hashlib
import io
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from iron.errors import CacheError, IronValueError

FORMAT = 1
MANIFEST = "manifest.json"
NAME = re.compile(r"iron-(?P<kind>[a-z0-9_-]+)-[0-9a-f]{32}")


@dataclass(frozen=True)
class Entry:
    path: Path
    kind: str
    label: str
    nbytes: int


def entry_name(kind: str, key_parts: Sequence[object]) -> str:
    """The parts of a key are anything that JSON can hold."""
    key = hashlib.sha256(json.dumps([FORMAT, kind, *key_parts], sort_keys=True).encode()).hexdigest()
    name = f"iron-{kind}-{key[:32]}"
    if not NAME.fullmatch(name):
        raise IronValueError(f"expected a kind of lower-case letters, digits, '_' and '-', got {kind!r}")
    return name


def _files(folder: str | Path, prefix: str = "") -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Walk a folder on plain strings, since every start-up checks a thousand files."""
    for file in sorted(os.scandir(folder), key=lambda file: file.name):
        if file.is_dir(follow_symlinks=False):
            yield from _files(file.path, f"{prefix}{file.name}/")
        else:
            yield prefix + file.name, file


def _checksums(folder: Path) -> dict[str, str]:
    """Names come from the folder and never from a manifest, so none can lead outside it."""
    checksums = {}
    for name, file in _files(folder):
        if not file.is_file(follow_symlinks=False):
            raise ValueError(f"{name} is not a plain file")
        with open(file, "rb", buffering=0) as stream:
            checksums[name] = _digest(stream, file.stat().st_size)
    checksums.pop(MANIFEST, None)
    return checksums


def _digest(stream: io.FileIO, nbytes: int) -> str:
    """Most files are small, and for those a buffer costs more than it saves."""
    return (
        hashlib.sha256(stream.read()) if nbytes < 1 << 24 else hashlib.file_digest(stream, "sha256")
    ).hexdigest()


def is_sealed(folder: Path, name: str, content: bytes) -> bool:
    """Say whether the manifest lists this file of the entry with this content."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    return bool(manifest["files"][name] == hashlib.sha256(content).hexdigest())


def seal(folder: Path, name: str, label: str) -> None:
    manifest = {"format": FORMAT, "name": name, "label": label, "files": _checksums(folder)}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def damage(folder: Path, name: str) -> str | None:
    """Say why `folder` is not a sound copy of the entry called `name`, or return None if it is."""
    try:
        found = _checksums(folder)
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            return f"expected format {FORMAT}, got {manifest['format']!r}"
        if manifest["name"] != name:
            return f"its manifest belongs to {manifest['name']!r}"
        changed = sorted({file for file, _ in found.items() ^ manifest["files"].items()})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        return f"it cannot be read ({error})"
    return f"the checksum does not match for {', '.join(changed)}" if changed else None


def describe(folder: Path) -> Entry:
    try:
        label = str(json.loads((folder / MANIFEST).read_bytes())["label"])
        nbytes = sum(file.stat(follow_symlinks=False).st_size for _, file in _files(folder))
    except (OSError, ValueError, KeyError, TypeError):
        label, nbytes = "(damaged)", 0
    return Entry(folder, folder.name.removeprefix("iron-").rpartition("-")[0], label, nbytes)


def entry_folders(root: Path) -> list[Path]:
    """List the folders that are named like entries, sound or not."""
    ours = (path for path in root.glob("iron-*") if NAME.fullmatch(path.name))
    return sorted(path for path in ours if path.is_dir() and not path.is_symlink())


# All that we ever put in the folder: entries, and their locks, staging folders and logs of failed builds.
_OURS = re.compile(rf"(?P<entry>{NAME.pattern})(\.lock|\.log|\.[0-9a-f]{{16}}\.tmp)?")
_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def cache_dir() -> Path:
    """Return IRON_CACHE_DIR, or else the user's cache folder. It may not exist yet."""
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
def locked(entry: Path, wait: bool = True) -> Iterator[Path]:
    """Keep other threads and processes from the entry, and yield the lock's file.

    Without `wait`, it raises CacheError if another has the lock.
    """
    import filelock  # Only a build needs it, and it is slow to import.

    path = entry.with_suffix(".lock")
    lock = filelock.FileLock(path)
    with _writing(entry.parent):
        lock.acquire(blocking=wait)
    try:
        yield path
    finally:
        with suppress(OSError):
            path.unlink()  # Whoever waits on it notices, and locks a new one.
        lock.release()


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
    with locked(entry) as lock:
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
                if not (lock.exists() and staging.exists()):
                    raise _removed(root) from error
                if isinstance(error, OSError) and error.errno in _STORAGE_ERRORS:
                    raise unusable(root, error.strerror) from error
                raise
            if not (lock.exists() and staging.exists()):  # what was sealed may be only a part of the build
                raise _removed(root)
            with _writing(root):
                _remove(entry)
                staging.rename(entry)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def lookup(kind: str, key_parts: Sequence[object]) -> Path | None:
    """Return the entry's folder, if it is there and every checksum holds."""
    entry = cache_dir() / entry_name(kind, key_parts)
    return entry if damage(entry, entry.name) is None else None


def get_or_build(
    kind: str, key_parts: Sequence[object], build: Callable[[Path], None], label: str = ""
) -> Path:
    """Return the entry's folder. If it is missing or damaged, `build` first fills an empty one with files."""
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


def sound_entries(kind: str, having: str = MANIFEST) -> list[Path]:
    """List the folders of one kind that have this file, and whose checksums hold."""
    folders = (path.parent for path in sorted(cache_dir().glob(f"iron-{kind}-*/{having}")))
    return [folder for folder in folders if damage(folder, folder.name) is None]


def discard(entry: Path) -> None:
    with locked(entry), _writing(entry.parent):
        _remove(entry)


def verify() -> dict[Entry, str]:
    """Say what is wrong with each damaged entry. They are rebuilt when next needed."""
    return {entry: problem for entry in entries() if (problem := damage(entry.path, entry.path.name))}


def clear() -> int:
    """Remove our entries and what failed builds left, and nothing else. Returns the number of entries."""
    root = cache_dir()
    count = len(entry_folders(root))
    for path in sorted(root.glob("iron-*")):
        if match := _OURS.fullmatch(path.name):
            with locked(root / match["entry"]), _writing(root):
                if path.suffix != ".lock":  # which goes when it is released
                    _remove(path)
    return count


def _require_sound(folder: Path, name: str) -> None:
    if problem := damage(folder, name):
        raise CacheError(f"the entry {folder} is damaged: {problem}")


def _copy(source: Path, staging: Path) -> None:
    # File by file: copytree would bring along the modes of a read-only bundle.
    for path in sorted(source.rglob("*")):
        copy = staging / path.relative_to(source)
        if path.is_dir():
            copy.mkdir()
        else:
            shutil.copyfile(path, copy)
    _require_sound(staging, source.name)


def _transfer(sources: list[Path], root: Path) -> list[Entry]:
    for source in sources:
        _require_sound(source, source.name)
    for source in sources:
        install(root / source.name, partial(_copy, source))
    return [describe(root / source.name) for source in sources]


def export(entries: Iterable[Entry | Path], folder: str | os.PathLike[str]) -> list[Entry]:
    """Copy entries, or the folders that `get_or_build` returned, into `folder`."""
    paths = (entry.path if isinstance(entry, Entry) else entry for entry in entries)
    return _transfer(list(dict.fromkeys(paths)), Path(folder))


def import_bundle(folder: str | os.PathLike[str]) -> list[Entry]:
    """Copy a bundle's entries into the cache: all of them, or none if any is damaged."""
    sources = entry_folders(Path(folder))
    if not sources:
        raise CacheError(f"expected a folder of exported cache entries, but found none in {folder}")
    return _transfer(sources, cache_dir())
