"""Finds what a kernel is built from, and runs a compiler on it."""

import errno
import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from iron.backends.cache.store import cache_dir, unusable
from iron.dataflow import KernelSource
from iron.errors import BuildError, IronValueError
from iron.linux import kill_process_group

_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*(["<])([^">\n]+)[">]')
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_WORD = re.compile(r"[A-Za-z0-9_]+(::[A-Za-z0-9_]+)*")


def define_flags(source: KernelSource) -> list[str]:
    """Return the -D flags. A value is an integer or a C++ name, so that it can never be code."""
    flags = []
    for name, value in source.defines:
        if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name):
            raise IronValueError(f"expected a C identifier as the name of a define, got {name!r}")
        if not (isinstance(value, int) or (isinstance(value, str) and _WORD.fullmatch(value))):
            raise IronValueError(f"expected an integer or a C++ name for the define {name}, got {value!r}")
        flags.append(f"-D{name}={int(value) if isinstance(value, int) else value}")
    return flags


def _walk(source: KernelSource, include_dirs: Sequence[Path]) -> Iterator[tuple[str, bytes]]:
    """Yield each file's name as it was included, and its text.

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
    """Digest the file, the headers that it reaches and the defines, but not where any of them is."""
    files = [(name, hashlib.sha256(text).hexdigest()) for name, text in _walk(source, include_dirs)]
    return hashlib.sha256(json.dumps([files, define_flags(source)]).encode()).hexdigest()


def mentions(source: KernelSource, include_dirs: Sequence[Path], word: str) -> bool:
    """Say whether the file, a header that it reaches or a define holds `word`."""
    texts = [text for _, text in _walk(source, include_dirs)]
    return word.encode() in b"\n".join([*texts, *map(str.encode, define_flags(source))])


def copy_sources(source: KernelSource, include_dirs: Sequence[Path], folder: Path) -> None:
    """Keep the file and its headers in `folder`, for whoever wonders what a binary was built from."""
    for name, text in _walk(source, include_dirs):
        copy = folder.joinpath(*(part for part in name.split("/") if part != ".."))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(text)


LOG = "build.log"
_KEPT_FAILURES = 16
_QUOTED_LINES = 12
_ERROR = re.compile(r"\berror\b|undefined", re.IGNORECASE)
_NO_SPACE = re.compile(r"No space left on device|NoSpaceLeft|Disk quota exceeded|DiskQuota")
# It was killed, as for a lack of memory, or the loader could not start it.
_STOPPED = (-signal.SIGKILL, -signal.SIGTERM, 126, 127)

# A child forked while a compiler is being started would keep its pipes open, and the build would never end.
_starting = threading.RLock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)
_running: set[subprocess.Popen[bytes]] = set()
os.register_at_fork(after_in_child=_running.clear)


class CompilerStoppedError(BuildError):
    """A compiler could not do its work, which says nothing about what it was given."""


def stop_compilers() -> None:
    """Kill the compilers of all threads. Ctrl-C reaches neither them nor the threads that wait for them."""
    for process in _running.copy():
        kill_process_group(process.pid)


def run_compiler(
    command: Sequence[str | os.PathLike[str]], folder: Path, env: Mapping[str, str] | None = None
) -> str:
    """Run `command` in `folder`, add its output to the log there, and return that output.

    `env` is laid over our environment. Nothing that the command started survives an interruption.
    """
    words = [os.fspath(word) for word in command]
    try:
        with _starting:
            process = subprocess.Popen(
                words,
                cwd=folder,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
    except OSError as error:
        raise CompilerStoppedError(f"cannot run the compiler {words[0]}: {error.strerror}") from error
    with process:
        try:
            _running.add(process)
            output = process.communicate()[0].decode(errors="replace")
        except BaseException:
            kill_process_group(process.pid)
            process.wait()
            raise
        finally:
            _running.discard(process)
    with (folder / LOG).open("ab") as log:
        log.write(f"$ {shlex.join(words)}\n{output}".encode(errors="replace"))
    if process.returncode == 0:
        return output
    if full := _NO_SPACE.search(output):
        raise unusable(cache_dir(), full[0])
    # A linker that maps its output dies of SIGBUS on a full disk, without a word.
    if process.returncode == -signal.SIGBUS and shutil.disk_usage(folder).free < 1 << 20:
        raise unusable(cache_dir(), os.strerror(errno.ENOSPC))
    lines = output.splitlines()
    quoted = [line for line in lines if _ERROR.search(line)][:_QUOTED_LINES] or lines[-_QUOTED_LINES:]
    kind = CompilerStoppedError if process.returncode in _STOPPED else BuildError
    raise kind(
        "\n".join(
            [
                f"{Path(words[0]).name} failed with exit status {process.returncode}:",
                *(f"  {line}" for line in quoted),
                f"Command: {shlex.join(words)}",
                f"Full log: {_keep(folder / LOG)}",
            ]
        )
    )


def _keep(log: Path) -> Path:
    """A failed build's folder is removed, so its log moves to the cache folder, which keeps the last few."""
    text, root = log.read_bytes(), cache_dir()
    kept = root / f"iron-failed-{hashlib.sha256(text).hexdigest()[:32]}.log"
    try:
        root.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(text)
    except OSError:
        return log
    with suppress(OSError):  # another process may be pruning too
        logs = sorted(root.glob(f"iron-failed-{'[0-9a-f]' * 32}.log"), key=os.path.getmtime)
        for old in logs[:-_KEPT_FAILURES]:
            old.unlink()
    return kept
