"""Running a compiler."""

import errno
import hashlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from iron.backends.cache.store import cache_dir, unusable
from iron.errors import BuildError

LOG = "build.log"
_KEPT_FAILURES = 16
_QUOTED_LINES = 12
_ERROR = re.compile(r"\berror\b|undefined", re.IGNORECASE)
_NO_SPACE = re.compile(r"No space left on device|NoSpaceLeft|Disk quota exceeded|DiskQuota")

# A child forked while a compiler is being started would keep its pipes open, and the build would never end.
_starting = threading.RLock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)
_running: set[subprocess.Popen[bytes]] = set()
os.register_at_fork(after_in_child=_running.clear)


def stop_compilers() -> None:
    """Kill the compilers of all threads. Ctrl-C reaches neither them nor the threads that wait for them."""
    for process in _running.copy():
        _kill(process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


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
        raise BuildError(f"cannot run the compiler {words[0]}: {error.strerror}") from error
    with process:
        try:
            _running.add(process)
            output = process.communicate()[0].decode(errors="replace")
        except BaseException:
            _kill(process)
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
    raise BuildError(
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
