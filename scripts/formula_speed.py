"""Time some formulas on `cpu` beside NumPy and torch.compile, all in f32 at 4096 x 4096.

Each function is written once for all three. They take turns, and a time is the best of the rounds.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import iron
from iron.backends.host import get_num_threads

SIZE = 4096


def layer_norm(library: Any, x: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / library.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


def softmax(library: Any, x: Any) -> Any:
    weights = library.exp(x - library.amax(x, -1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


FORMULAS: dict[str, Callable[[Any, Any], Any]] = {
    "2 * x + 1": lambda library, x: 2 * x + 1,
    "30 * tanh(x / 30)": lambda library, x: 30 * library.tanh(x / 30),
    "x / (1 + exp(-x))": lambda library, x: x / (1 + library.exp(-x)),
    "layer norm": layer_norm,
    "softmax": softmax,
}


def best_seconds(calls: list[Callable[[], Any]], rounds: int) -> list[float]:
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(get_num_threads())
    x = np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)
    print(f"{'Formula':20}{'Ours, ms':>10}{'Over NumPy':>12}{'Over torch.compile':>20}")
    for name, formula in FORMULAS.items():
        plain = partial(formula, np)
        calls: list[Callable[[], Any]] = [
            partial(iron.Program(plain, backend="cpu"), x),
            partial(plain, x),
            partial(torch.compile(partial(formula, torch)), torch.from_numpy(x)),
        ]
        ours, *peers = (np.asarray(call()) for call in calls)
        for peer in peers:
            np.testing.assert_allclose(ours, peer, rtol=2e-3, atol=1e-5)
        own, numpy, compiled = best_seconds(calls, rounds)
        print(f"{name:20}{1e3 * own:10.1f}{numpy / own:12.2f}{compiled / own:20.2f}")


if __name__ == "__main__":
    main()
