"""Timing several implementations against each other, so that none disturbs another."""

import ctypes
import math
import time
from collections.abc import Callable, Mapping

from iron.backends.host import get_num_threads

Call = Callable[[], object]

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_TURN_SECONDS = 0.05
_NAP_SECONDS = 0.004
_MOST_NAPS = 100


def keep_pages() -> bool:
    """Have malloc keep freed memory, since faulting in a fresh result costs more than computing it.

    It holds for the rest of the process. False if the C library has no such setting.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    return bool(mallopt and mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, 2**31 - 1))


def race(calls: Mapping[str, Call], rounds: int, waits: bool = False) -> dict[str, float]:
    """The best time of each call, in seconds. They take turns, so that a busy spell hits them alike.

    `waits` says that a call sleeps while a device works, which CPU time would not count.
    """
    # A long call is preempted more often than a short one. With one thread, CPU time leaves that out.
    clock = time.process_time if get_num_threads() == 1 and not waits else time.perf_counter
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            _wait_for_idle_workers()
            best[name] = min(best[name], _turn(call, clock))
    return best


def _turn(call: Call, clock: Callable[[], float]) -> float:
    """At least two calls: the first wakes the library's threads and fills the caches."""
    times: list[float] = []
    end = time.perf_counter() + _TURN_SECONDS
    while len(times) < 2 or time.perf_counter() < end:
        start = clock()
        call()
        times.append(clock() - start)
    return min(times)


def _wait_for_idle_workers() -> None:
    """Thread pools spin after a call, and would take a core from the next library."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 10:
            return
