"""Bundles: folders of entries that carry builds to a machine without a compiler."""

import os
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from iron.backends.cache.entry import Entry, damage, describe, entry_folders
from iron.backends.cache.store import cache_dir, install
from iron.errors import CacheError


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
