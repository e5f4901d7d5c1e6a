"""One entry: a folder named after its key, with a manifest of its files' checksums."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from iron.errors import IronValueError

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
    """On plain strings, since every start-up checks a thousand files."""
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
            checksums[name] = hashlib.sha256(stream.read()).hexdigest()
    checksums.pop(MANIFEST, None)
    return checksums


def seal(folder: Path, name: str, label: str) -> None:
    manifest = {"format": FORMAT, "name": name, "label": label, "files": _checksums(folder)}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")


def damage(folder: Path, name: str) -> str | None:
    """Why `folder` is not a sound copy of the entry called `name`, or None if it is."""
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
    """Those that are named like entries, sound or not."""
    ours = (path for path in root.glob("iron-*") if NAME.fullmatch(path.name))
    return sorted(path for path in ours if path.is_dir() and not path.is_symlink())
