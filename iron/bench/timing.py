"""Timing several implementations against each other, so that none disturbs another."""

import math
import time
from collections.abc import Callable, Mapping

from iron.backends.host import get_num_threads

Thunk = Callable[[], object]

_TURN_SECONDS = 0.05
_NAP_SECONDS = 0.004
_MOST_NAPS = 100


def race(calls: Mapping[str, Thunk], rounds: int, waits: bool = False) -> dict[str, float]:
    """Find the best time of each call, in seconds. They take turns, so that a busy spell hits all alike.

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


def best_time(call: Thunk, rounds: int) -> float:
    return race({"alone": call}, rounds)["alone"]


def _turn(call: Thunk, clock: Callable[[], float]) -> float:
    """A turn has at least two calls, since the first wakes the library's threads and fills the caches."""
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
