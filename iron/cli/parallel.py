"""Building on several threads, under a progress bar."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from typing import TypeVar

from iron.backends.cache import stop_compilers
from iron.backends.host.cpus import usable_cpus
from iron.cli.output import progress_bar

Item = TypeVar("Item")
Result = TypeVar("Result")


def build_all(
    build: Callable[[Item], Result], items: Sequence[Item], jobs: int | None = None
) -> list[Result]:
    """`build(item)` for each item. The first error, or Ctrl-C, stops the rest."""
    with progress_bar() as bar, ThreadPoolExecutor(jobs or usable_cpus()) as pool:
        futures: list[Future[Result]] = []
        try:
            futures += (pool.submit(build, item) for item in items)
            for future in bar.track(as_completed(futures), len(futures), description="Building"):
                future.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            while wait([future for future in futures if future.running()], timeout=0.05).not_done:
                stop_compilers()
            raise
    return [future.result() for future in futures]
