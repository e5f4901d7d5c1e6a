"""Running jobs in a child process, which may crash or hang. A thread would not do: pyxrt holds the GIL."""

import multiprocessing
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from iron.backends.cache import stop_compilers
from iron.errors import IronError

_STOP_SECONDS = 2


class WorkerError(IronError):
    """The job raised, killed its process, or took too long."""


class Worker:
    """`worker(argument)` is `job(argument)` in the child. A new child takes the place of one that is lost.

    It is forked, so that `job` may be any closure. The parent must therefore leave the NPU unopened.
    """

    def __init__(self, job: Callable[[Any], Any], timeout: float) -> None:
        self._job, self._timeout = job, timeout
        self._child: tuple[Any, Connection] | None = None

    def __call__(self, argument: Any) -> Any:
        process, pipe = self._child = self._child or self._start()
        try:
            pipe.send(argument)
            if not pipe.poll(self._timeout):
                self.close()
                raise WorkerError(f"it hung: no result after {self._timeout:g} s")
            result, error = pipe.recv()
        except (EOFError, OSError):
            process.join(_STOP_SECONDS)
            code = process.exitcode or 0
            self.close()
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise WorkerError(f"it crashed its process: {how}") from None
        if error is not None:
            raise WorkerError(error)
        return result

    def close(self) -> None:
        if self._child:
            (process, pipe), self._child = self._child, None
            pipe.close()
            process.terminate()
            process.join(_STOP_SECONDS)
            process.kill()
            process.join(_STOP_SECONDS)  # one that is stuck in the driver may never end

    def _start(self) -> tuple[Any, Connection]:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        process = context.Process(target=self._serve, args=(theirs, ours), daemon=True)
        process.start()
        theirs.close()
        return process, ours

    def _serve(self, pipe: Connection, parents: Connection) -> None:
        parents.close()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
        signal.signal(signal.SIGTERM, _leave)
        with suppress(EOFError, OSError):
            while True:
                argument = pipe.recv()
                answer: tuple[Any, str | None]
                try:
                    answer = self._job(argument), None
                except Exception as error:
                    answer = None, str(error) if isinstance(error, IronError) else repr(error)
                pipe.send(answer)


def _leave(*_: object) -> None:
    stop_compilers()
    raise SystemExit(1)
