"""The processes that the engines run in."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from iron.errors import IronError


class Process:
    def __init__(self, name: str, process: subprocess.Popen[bytes], log: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self._name, self._process, self._log = name, process, log
        self._input, self._output = process.stdin, process.stdout

    def ask(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the worker's `Session`."""
        with suppress(BrokenPipeError):  # it has ended, and there will be no answer
            self._input.write(json.dumps([method, arguments]).encode() + b"\n")
        if not (line := self._output.readline()):
            raise self._failure()
        if "error" in (answer := json.loads(line)):
            raise IronError(f"{self._name}: {answer['error']}")
        return answer["result"]

    def first_output(self) -> float:
        """The clock at its first byte. It must then go on to succeed."""
        first, now = self._output.read(1), time.perf_counter()
        self._process.communicate()
        if self._process.returncode or not first:
            raise self._failure()
        return now

    def _failure(self) -> IronError:
        status = self._process.wait()
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        return IronError(f"{self._name} {how}. {last}".strip())


@contextmanager
def started(name: str, arguments: Sequence[str], threads: int) -> Iterator[Process]:
    """`python -m` with these arguments."""
    command, pipe = [sys.executable, "-P", "-m", *arguments], subprocess.PIPE
    environment = os.environ | {"IRON_NUM_THREADS": str(threads)}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=log, env=environment) as process,
    ):
        try:
            yield Process(name, process, log)
        finally:
            process.kill()


def seconds_to_output(name: str, arguments: Sequence[str], threads: int) -> float:
    start = time.perf_counter()
    with started(name, arguments, threads) as process:
        return process.first_output() - start
