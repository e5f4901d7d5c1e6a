"""A whole model, raced against llama.cpp on the same file, threads and tokens."""

import importlib.util
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from iron.backends.host import get_num_threads
from iron.bench.llm import OURS, PEER
from iron.bench.llm.processes import Process, seconds_to_output, started
from iron.bench.llm.trials import Trial
from iron.bench.measured import machine
from iron.bench.targets import PEAK_MEMORY, RATIOS, START_UP, subject
from iron.checkpoints import Checkpoint
from iron.errors import IronError, IronWarning
from iron.llm.config import Config
from iron.llm.state import BLOCKS

RATE = "tokens/s"
_PROMPT = "Once upon a time"
_PAUSE_SECONDS = 0.1  # for the threads of the last turn to stop spinning
# As /proc/cpuinfo names them, and as llama.cpp does.
_AVX = {"avx2": "AVX2", "avx512f": "AVX512", "avx512_vnni": "AVX512_VNNI", "avx512_bf16": "AVX512_BF16"}


@dataclass(frozen=True)
class Result:
    name: str
    unit: str
    rounds: dict[str, list[float]]  # of each engine
    difference: float | None = None  # of the two engines' last logits, relative, in the 2-norm

    def judged(self, targets: Mapping[str, float]) -> dict[str, Any]:
        best = {name: (max if self.unit == RATE else min)(values) for name, values in self.rounds.items()}
        ratio = best[OURS] / best[PEER] if PEER in best else None
        target, met = targets.get(self.name), None
        if ratio is not None and target is not None:
            met = ratio >= target if self.unit == RATE else ratio <= target
        return asdict(self) | {"best": best, "ratio": ratio, "target": target, "met": met}


def has_peer() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def measure(
    checkpoint: Checkpoint,
    config: Config,
    trials: Sequence[Trial],
    rounds: int,
    options: dict[str, Any],
    progress: Callable[[str], None] = lambda _: None,
) -> dict[str, Any]:
    """The report. `options` are keywords of `iron.llm.load`, and `progress` is told what comes next."""
    here, path, threads = machine(), str(checkpoint.path.absolute()), get_num_threads()
    context = max(trial.context for trial in trials)
    engines: dict[str, Any] = {}
    workers: dict[str, Process] = {}
    with ExitStack() as stack:
        for name in (OURS, PEER) if checkpoint.gguf and has_peer() else (OURS,):
            progress(f"Loading in {name}")
            worker = stack.enter_context(started(name, [f"{__package__}.worker"], threads))
            try:
                engines[name] = worker.ask("load", name, path, context, threads, options)
                workers[name] = worker
            except IronError as error:
                if name == OURS:
                    raise
                warnings.warn(f"{PEER} is left out. {error}", IronWarning, stacklevel=1)
        block = BLOCKS[engines[OURS]["backend"]]
        results = [_race(workers, trial, config.vocabulary, block, rounds, progress) for trial in trials]
        results += _memory(workers)
    progress(START_UP)
    results += _start_up(list(workers), path, threads, rounds, options)

    is_fair = False
    if peer := engines.get(PEER):
        peer["unused_avx"] = [
            _AVX[f] for f in here["features"] if f in _AVX and _AVX[f] not in peer["features"]
        ]
        is_fair = engines[OURS]["backend"] == "cpu" and not peer["unused_avx"]
    targets = RATIOS.get(subject(checkpoint, config, options), {}) if is_fair else {}
    return {
        "machine": here,
        "engines": engines,
        "context": context,
        "results": [result.judged(targets) for result in results],
    }


def _race(
    workers: Mapping[str, Process],
    trial: Trial,
    vocabulary: int,
    block: int,
    rounds: int,
    progress: Callable[[str], None],
) -> Result:
    for name, worker in workers.items():
        progress(f"{trial.label}: warming up {name}")
        worker.ask("prepare", asdict(trial), vocabulary, block)
    rates: dict[str, list[float]] = {name: [] for name in workers}
    logits = {}
    for number in range(rounds):
        for name, worker in workers.items():
            progress(f"{trial.label}: {name}, round {number + 1} of {rounds}")
            time.sleep(_PAUSE_SECONDS)
            seconds, logits[name] = worker.ask("run")
            rates[name].append(trial.tokens / seconds)
    if PEER not in logits:
        return Result(trial.label, RATE, rates)
    difference = np.linalg.norm(np.subtract(logits[OURS], logits[PEER])) / np.linalg.norm(logits[PEER])
    return Result(trial.label, RATE, rates, float(difference) if np.isfinite(difference) else None)


def _memory(workers: Mapping[str, Process]) -> Iterator[Result]:
    sizes = {name: worker.ask("memory") for name, worker in workers.items()}
    for index, label in enumerate((PEAK_MEMORY, "Memory at the end, less mapped files")):
        yield Result(label, "MB", {name: [each[index] / 1e6] for name, each in sizes.items()})


def _start_up(
    engines: Sequence[str], path: str, threads: int, rounds: int, options: dict[str, Any]
) -> list[Result]:
    """Nothing, with a warning, if a command fails: as it does for a model without a tokenizer."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]
    commands = {
        OURS: ["iron", "generate", path, _PROMPT, "--engine=iron", "--raw", "-n1", "--temperature=0", *flags],
        PEER: [f"{__package__}.llama_cpp_engine", path, str(threads), _PROMPT],
    }
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    try:
        for _ in range(1 + rounds):  # the first fills the caches
            for name in engines:
                seconds[name].append(seconds_to_output(name, commands[name], threads))
    except IronError as error:
        warnings.warn(f"start-up is left out. {error}", IronWarning, stacklevel=1)
        return []
    return [Result(START_UP, "s", {name: each[1:] for name, each in seconds.items()})]
