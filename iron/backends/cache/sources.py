"""What a kernel is built from, found without a compiler."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from iron.dataflow import KernelSource
from iron.errors import BuildError, IronValueError

_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*(["<])([^">\n]+)[">]')
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_WORD = re.compile(r"[A-Za-z0-9_]+(::[A-Za-z0-9_]+)*")


def define_flags(source: KernelSource) -> list[str]:
    """The -D flags. A value is an integer or a C++ name, so that it can never be code."""
    flags = []
    for name, value in source.defines:
        if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name):
            raise IronValueError(f"expected a C identifier as the name of a define, got {name!r}")
        if not (isinstance(value, int) or (isinstance(value, str) and _WORD.fullmatch(value))):
            raise IronValueError(f"expected an integer or a C++ name for the define {name}, got {value!r}")
        flags.append(f"-D{name}={int(value) if isinstance(value, int) else value}")
    return flags


def _walk(source: KernelSource, include_dirs: Sequence[Path]) -> Iterator[tuple[str, bytes]]:
    """Each file's name as it was included, and its text.

    Every #include counts, whatever #if it is under. One that is not found is the compiler's own.
    """
    # On plain strings, and with each header looked for once, since every start-up walks dozens of kernels.
    pending, seen, tried = [(source.path.name, str(source.path))], set(), set()
    roots = tuple(map(str, include_dirs))
    while pending:
        name, path = pending.pop()
        try:
            with open(path, "rb", buffering=0) as file:
                status, text = os.fstat(file.fileno()), file.read()
        except OSError as error:
            raise BuildError(f"cannot read the kernel source {path}: {error.strerror}") from error
        if (status.st_dev, status.st_ino) in seen:
            continue
        seen.add((status.st_dev, status.st_ino))
        yield name, text
        for quote, spelling in _INCLUDE.findall(text):
            header = spelling.decode(errors="surrogateescape")
            folders = (os.path.dirname(path), *roots) if quote == b'"' else roots
            if (header, folders) not in tried:
                tried.add((header, folders))
                paths = (os.path.join(folder, header) for folder in folders)
                pending += [(header, found) for found in islice(filter(os.path.isfile, paths), 1)]


def source_digest(source: KernelSource, include_dirs: Sequence[Path]) -> str:
    """Covers the file, the headers that it reaches and the defines, but not where any of them is."""
    files = [(name, hashlib.sha256(text).hexdigest()) for name, text in _walk(source, include_dirs)]
    return hashlib.sha256(json.dumps([files, define_flags(source)]).encode()).hexdigest()


def mentions(source: KernelSource, include_dirs: Sequence[Path], word: str) -> bool:
    """Whether the file, a header that it reaches or a define holds `word`."""
    texts = [text for _, text in _walk(source, include_dirs)]
    return word.encode() in b"\n".join([*texts, *map(str.encode, define_flags(source))])


def copy_sources(source: KernelSource, include_dirs: Sequence[Path], folder: Path) -> None:
    """Keep the file and its headers in `folder`, for whoever wonders what a binary was built from."""
    for name, text in _walk(source, include_dirs):
        copy = folder.joinpath(*(part for part in name.split("/") if part != ".."))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(text)
