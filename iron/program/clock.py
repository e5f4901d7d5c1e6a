"""A clock that stands still while its thread traces and builds a program, so that a rate counts no builds."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_stopped = threading.local()


def running_seconds() -> float:
    return time.perf_counter() - getattr(_stopped, "seconds", 0.0)


@contextmanager
def clock_stopped() -> Iterator[None]:
    start = running_seconds()
    try:
        yield
    finally:
        _stopped.seconds = time.perf_counter() - start
