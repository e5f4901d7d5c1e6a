"""Running jobs in a child process, which may crash or hang. A thread would not do: pyxrt holds the GIL."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Literal, Self

from iron.errors import IronError

_STOP_SECONDS = 2


class ChildError(IronError):
    """The job raised an error, killed its process, or took too long."""


class ChildProcess:
    """`child(*arguments)` runs `job(*arguments)` in another process, which is replaced if it is lost.

    After a "fork" the job may be any closure, but the parent must have left the NPU unopened. After a "spawn"
    the child's memory and threads are its own, but the job must pickle.
    """

    def __init__(
        self,
        job: Callable[..., Any],
        timeout: float | None = None,
        start: Literal["fork", "spawn"] = "fork",
        clean_up: Callable[[], None] | None = None,
    ) -> None:
        """`clean_up` runs in the child when it is told to stop."""
        self._job, self._timeout, self._clean_up = job, timeout, clean_up
        self._context: Any = multiprocessing.get_context(start)
        self._process: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def __call__(self, *arguments: Any) -> Any:
        if self._process is None:
            self._start()
        try:
            self._pipe.send(arguments)
            if not self._pipe.poll(self._timeout):
                self._stop()
                raise ChildError(f"it hung: no result after {self._timeout:g} s")
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(_STOP_SECONDS)
            status = self._process.exitcode or 0
            self._stop()
            raise ChildError(f"it crashed its process: {describe_exit(status)}") from None
        if isinstance(answer, ChildError):
            raise answer
        return answer

    def _start(self) -> None:
        self._pipe, theirs = self._context.Pipe()
        arguments = self._job, theirs, self._pipe, self._clean_up
        process = self._context.Process(target=_serve, args=arguments, daemon=True)
        # A new Python would otherwise import modules from the working folder, which may be a download.
        before = os.environ.get("PYTHONSAFEPATH", "")
        os.environ["PYTHONSAFEPATH"] = "1"
        try:
            process.start()
        finally:
            os.environ["PYTHONSAFEPATH"] = before
        self._process = process
        theirs.close()

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            self._pipe.close()
            process.terminate()
            process.join(_STOP_SECONDS)
            process.kill()
            process.join(_STOP_SECONDS)  # One that is stuck in the driver may never end.


def describe_exit(status: int) -> str:
    """Name the signal or the exit status that ended a process."""
    return str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"


def describe_error(error: Exception) -> str:
    """Our own errors explain themselves. Any other is a bug, so its class is shown too."""
    return str(error) if isinstance(error, IronError) else repr(error)


def _serve(
    job: Callable[..., Any], pipe: Connection, parents_end: Connection, clean_up: Callable[[], None] | None
) -> None:
    def leave(*_: object) -> None:
        if clean_up:
            clean_up()
        sys.exit(1)

    parents_end.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the parent ends this process.
    signal.signal(signal.SIGTERM, leave)
    with suppress(EOFError, OSError):
        while True:
            arguments = pipe.recv()
            try:
                answer = job(*arguments)
            except Exception as error:
                answer = ChildError(describe_error(error))
            pipe.send(answer)
