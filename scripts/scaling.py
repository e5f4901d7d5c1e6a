"""Check that time and memory grow linearly with size, and that calls of changing shapes leak nothing.

It runs every operator's default case on `cpu`, prints Markdown tables, and exits with 1 if a check fails.
"""

import ctypes
import gc
import inspect
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

from iron.backends import cache
from iron.backends.host import set_num_threads
from iron.bench.tables import Table, figure
from iron.linux import process_bytes
from iron.operators import OPERATORS, Operator

COLUMNS = 4096
MILLIONS = (16, 48, 160)  # of 2^20 elements; for a matmul, of weights
TIME_SLACK = 2  # the smallest size may fit the processor's cache, where the largest does not
MEMORY_SLACK = 8e6  # bytes
MOST_COLUMNS, MOST_ELEMENTS = 16384, 1 << 17  # of a changing shape
M_MMAP_THRESHOLD = -3
LIBC = ctypes.CDLL(None)


class Usage(NamedTuple):
    seconds: float
    extra_bytes: int  # at the peak, beyond the inputs and the results


class Held(NamedTuple):
    resident_bytes: int
    python_blocks: int
    cache_entries: int


def resident_bytes() -> int:
    gc.collect()
    LIBC.malloc_trim(0)
    return process_bytes("VmRSS")


def default_cases() -> list[tuple[Operator, dict[str, Any]]]:
    return [
        (kind(**kind.cases[0].options, backend="cpu"), kind.cases[0].variant) for kind in OPERATORS.values()
    ]


def cost(op: Operator, inputs: tuple[Any, ...]) -> Usage:
    times = []
    for _ in range(4):
        start = time.thread_time()
        op(*inputs)
        times.append(time.thread_time() - start)
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    result = op(*inputs)
    results = result if isinstance(result, tuple) else (result,)
    return Usage(min(times), max(process_bytes("VmHWM") - before - sum(r.nbytes for r in results), 0))


def growth() -> tuple[Table, bool]:
    # With a fixed threshold every large array is fresh memory, so all sizes pay alike for page faults.
    LIBC.mallopt(M_MMAP_THRESHOLD, 1 << 20)
    set_num_threads(1)  # whose CPU time a busy machine hardly changes
    rows, verdicts = [], []
    for op, variant in default_cases():
        costs = [cost(op, op.example(((m << 20) // COLUMNS, COLUMNS), **variant)) for m in MILLIONS]
        is_linear = True
        for millions, used in zip(MILLIONS, costs, strict=True):
            size = millions / MILLIONS[0]
            is_linear &= used.seconds <= TIME_SLACK * size * costs[0].seconds
            is_linear &= used.extra_bytes <= 1.1 * size * costs[0].extra_bytes + MEMORY_SLACK
        verdicts.append(is_linear)
        times = [figure(used.seconds * 1e3) for used in costs]
        extras = [f"{used.extra_bytes / 1e6:.0f}" for used in costs]
        rows.append([type(op).__name__, *times, *extras, "yes" if verdicts[-1] else "NO"])
    numeric = [f"{m}M, {unit}" for unit in ("ms", "extra MB") for m in MILLIONS]
    caption = (
        "Measured on `cpu`: one thread's time, with page faults, and peak memory beyond inputs and results."
    )
    return Table(caption, ["Operator", *numeric, "Linear"], rows, numeric), all(verdicts)


def changing_calls(calls: int, seed: int) -> None:
    rng, cases = np.random.default_rng(seed), default_cases()
    for call in range(calls):
        op, variant = cases[call % len(cases)]
        columns = int(rng.integers(1, MOST_COLUMNS))
        shape = int(rng.integers(1, MOST_ELEMENTS // columns + 1)), columns
        # One row has kernels of its own, so each operator gets every count in turn.
        count = call // len(cases) % 5 + 1
        rows = {"rows": count} if "rows" in inspect.signature(op.example).parameters else {}
        op(*op.example(shape, **(variant | rows)))


def held() -> Held:
    entries = len(cache.entries())
    return Held(resident_bytes(), sys.getallocatedblocks(), entries)


def leaks(calls: int) -> tuple[Table, bool]:
    """The bounded caches of designs fill during the first half, so the second half must add nothing."""
    states = []
    for quarter in range(4):
        changing_calls(calls // 4, seed=quarter)
        states.append(held())
    half, end = states[1], states[3]
    is_flat = (
        end.cache_entries == states[0].cache_entries
        and end.resident_bytes <= half.resident_bytes + MEMORY_SLACK
        and end.python_blocks <= 1.05 * half.python_blocks
    )
    rows = [
        [f"{(i + 1) * (calls // 4):,}", figure(size / 1e6), f"{blocks:,}", str(entries)]
        for i, (size, blocks, entries) in enumerate(states)
    ]
    headers = "Calls", "Resident MB", "Python's memory blocks", "Cache entries"
    caption = f"Calls of random shapes, to each operator in turn: {'no leak' if is_flat else 'A LEAK'}."
    return Table(caption, headers, rows, headers), is_flat


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(["growth", "leaks"]), help="Run one of the two checks.")
@click.option("--calls", type=click.IntRange(100), default=10_000, show_default=True)
def main(only: str | None, calls: int) -> None:
    passed = True
    # A cache of its own, so that its entries are this run's alone.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["IRON_CACHE_DIR"] = folder
        for name, check in {"leaks": lambda: leaks(calls), "growth": growth}.items():
            if only in (None, name):
                table, ok = check()
                click.echo(f"{table.markdown()}\n")
                passed &= ok
    sys.exit(not passed)


if __name__ == "__main__":
    main()
