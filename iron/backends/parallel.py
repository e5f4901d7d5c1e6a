"""Building on several threads, and telling whoever waits how far it is."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

from iron.backends.cache import stop_compilers
from iron.linux import usable_cpus

_Source = TypeVar("_Source")
_Built = TypeVar("_Built")

Watcher = Callable[[str, int, int], None]  # It is told (what, done, total).

_watcher: ContextVar[Watcher] = ContextVar("watcher", default=lambda what, done, total: None)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Within this, `watcher` hears of the builds and the trials that this thread waits for."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def reporter(what: str) -> Callable[[int, int], None]:
    return partial(_watcher.get(), what)


def build_all(
    build: Callable[[_Source], _Built],
    items: Sequence[_Source],
    progress: Callable[[int, int], None],
    jobs: int | None = None,
    timeout: float | None = None,
) -> list[_Built]:
    """Call `build(item)` for each item, and `progress(done, total)`. An error or Ctrl-C stops the rest.

    When none has finished for `timeout` seconds, all the compilers that still run have hung, and are killed.
    """
    with ThreadPoolExecutor(jobs or usable_cpus()) as pool:
        futures: list[Future[_Built]] = []
        try:
            for item in items:
                futures.append(pool.submit(build, item))
            pending = set(futures)
            while pending:
                progress(len(futures) - len(pending), len(futures))
                done, pending = wait(pending, timeout, FIRST_COMPLETED)
                if not done:
                    stop_compilers()
                for future in done:
                    future.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            while wait([future for future in futures if future.running()], timeout=0.05).not_done:
                stop_compilers()
            raise
    return [future.result() for future in futures]
