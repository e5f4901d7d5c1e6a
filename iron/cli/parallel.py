"""Building on several threads, under a progress bar."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

from iron.backends.cache import stop_compilers
from iron.cli.output import progress_bar
from iron.linux import usable_cpus

Item = TypeVar("Item")
Result = TypeVar("Result")


def build_all(
    build: Callable[[Item], Result],
    items: Sequence[Item],
    jobs: int | None = None,
    timeout: float | None = None,
) -> list[Result]:
    """`build(item)` for each item. The first error, or Ctrl-C, stops the rest.

    When none has finished for `timeout` seconds, all the compilers that still run have hung, and are killed.
    """
    with progress_bar() as bar, ThreadPoolExecutor(jobs or usable_cpus()) as pool:
        futures: list[Future[Result]] = []
        try:
            futures += (pool.submit(build, item) for item in items)
            task, pending = bar.add_task("Building", total=len(futures)), set(futures)
            while pending:
                done, pending = wait(pending, timeout, FIRST_COMPLETED)
                if not done:
                    stop_compilers()
                for future in done:
                    future.result()
                    bar.advance(task)
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            while wait([future for future in futures if future.running()], timeout=0.05).not_done:
                stop_compilers()
            raise
    return [future.result() for future in futures]
