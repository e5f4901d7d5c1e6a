"""A whole model: raced against llama.cpp on the same file, profiled, or modelled for the NPU."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import numpy as np

from iron.backends.host import get_num_threads
from iron.bench.child import ChildError, ChildProcess, describe_exit
from iron.bench.llm.llama_bench import LlamaBench
from iron.bench.llm.scenarios import DECODE, OURS, PEER, PREFILL, Contestant, Feeder, Scenario
from iron.bench.measured import machine
from iron.bench.modelled import summary
from iron.checkpoints import Checkpoint
from iron.errors import IronError, IronValueError, IronWarning
from iron.llm.config import Config
from iron.llm.model import Model
from iron.llm.outlines import Outline
from iron.llm.passes import BLOCKS
from iron.program import Profile
from iron.program.timing import HOST_SECONDS, NPUS, SLOW_COMPUTE_FACTOR

RATE = "tokens/s"
PREFILLS, DEPTHS = (256, 2048), (0, 4096)
MODELLED_POSITIONS = 1024
_PROMPT = "Once upon a time"
_PAUSE_SECONDS = 0.1  # The threads of the last turn stop spinning in this time.
# These are the processor's flags, and llama.cpp's names for them.
_AVX = {"avx2": "AVX2", "avx512f": "AVX512", "avx512_vnni": "AVX512_VNNI", "avx512_bf16": "AVX512_BF16"}


def choose_scenarios(
    prefills: Sequence[int] | None, depths: Sequence[int] | None, decode: int, is_modelled: bool, context: int
) -> list[Scenario]:
    """None takes the default lengths, less those that the model's context cannot hold."""
    default_prefills: Sequence[int] = PREFILLS
    default_depths: Sequence[int] = DEPTHS
    if is_modelled:
        default_prefills = default_depths = (MODELLED_POSITIONS,)
        decode = min(decode, 1)
    chosen = []

    def add(scenario: Scenario, is_default: bool) -> None:
        cause = f'"{scenario.label}" needs a context of {scenario.context}, but the model has {context}'
        if scenario.context <= context:
            chosen.append(scenario)
        elif is_default:
            warnings.warn(f"{cause}, so it is left out.", IronWarning, stacklevel=1)
        else:
            raise IronValueError(cause)

    for tokens in prefills or default_prefills:
        if tokens:
            add(Scenario(PREFILL, tokens), prefills is None)
    for depth in depths or default_depths:
        if decode:
            add(Scenario(DECODE, decode, depth), depths is None)
    return chosen


def describe_weights(checkpoint: Checkpoint, config: Config) -> dict[str, Any]:
    """Tell which model a report is about, whatever its file is called."""
    sizes = {name: getattr(config, name) for name in ("hidden", "intermediate", "layers", "vocabulary")}
    return sizes | {"gguf_file_type": checkpoint.config.get("general.file_type")}


def has_peer() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def measure(
    checkpoint: Checkpoint,
    config: Config,
    scenarios: Sequence[Scenario],
    rounds: int,
    options: dict[str, Any],
    announce: Callable[[str], None],
    llama_benches: Sequence[Sequence[str]] = (),
) -> dict[str, Any]:
    """Race the engines. `options` are keywords of `iron.llm.load`, and `announce` is told what comes next."""
    here, path, threads = machine(), str(checkpoint.path.absolute()), get_num_threads()
    context = max(scenario.context for scenario in scenarios)
    names = (OURS, PEER) if checkpoint.gguf and has_peer() else (OURS,)
    further = {
        f"llama-bench {number}": LlamaBench(command, path, threads)
        for number, command in enumerate(llama_benches, 1)
    }
    engines, children = {}, {}
    with ExitStack() as stack:
        for name in names:
            announce(f"Loading in {name}")
            child = stack.enter_context(ChildProcess(Contestant(), start="spawn"))
            try:
                engines[name] = child("load", name, path, context, threads, options)
                children[name] = child
            except ChildError as error:
                if name == OURS:
                    raise
                warnings.warn(f"{PEER} is left out: {error}", IronWarning, stacklevel=1)
        block = BLOCKS[engines[OURS]["backend"]]
        results = []
        for scenario in scenarios:
            for name, child in children.items():
                announce(f"{scenario.label}: warming up {name}")
                child("prepare", scenario, config.vocabulary, block)
            results.append(_race(children, further, scenario, rounds, announce))
        results += _memory(children)
    announce("Start-up")
    results += _start_up(list(children), path, threads, rounds, options)
    if peer := engines.get(PEER):
        offered = [_AVX[flag] for flag in here["features"] if flag in _AVX]
        peer["unused_avx"] = [name for name in offered if name not in peer["features"]]
    engines |= {name: {"command": bench.command} for name, bench in further.items()}
    return {"rounds": rounds, "machine": here, "engines": engines, "context": context, "results": results}


def compare(name: str, unit: str, rounds: Mapping[str, list[float]]) -> dict[str, Any]:
    """Make a row of the report from each engine's rounds: the best of each, and ours over llama.cpp's."""
    best_of = max if unit == RATE else min
    best = {engine: best_of(values) for engine, values in rounds.items()}
    ratio = best[OURS] / best[PEER] if PEER in best else None
    return {"name": name, "unit": unit, "rounds": rounds, "difference": None, "best": best, "ratio": ratio}


def _race(
    children: Mapping[str, ChildProcess],
    further: Mapping[str, LlamaBench],
    scenario: Scenario,
    rounds: int,
    announce: Callable[[str], None],
) -> dict[str, Any]:
    rates: dict[str, list[float]] = {name: [] for name in (*children, *further)}
    logits = {}
    for number in range(rounds):
        for name, child in children.items():
            announce(f"{scenario.label}: {name}, round {number + 1} of {rounds}")
            time.sleep(_PAUSE_SECONDS)
            lap = child("run")
            rates[name].append(scenario.tokens / lap.seconds)
            logits[name] = lap.logits
        for name in [name for name in further if name in rates]:
            announce(f"{scenario.label}: {name}, round {number + 1} of {rounds}")
            try:
                rates[name].append(further[name].tokens_per_second(scenario))
            except IronError as error:
                warnings.warn(f'{name} is left out of "{scenario.label}": {error}', IronWarning, stacklevel=1)
                del rates[name]
    result = compare(scenario.label, RATE, rates)
    if PEER in logits:
        difference = np.linalg.norm(logits[OURS] - logits[PEER]) / np.linalg.norm(logits[PEER])
        if np.isfinite(difference):
            result["difference"] = float(difference)
    return result


def _memory(children: Mapping[str, ChildProcess]) -> list[dict[str, Any]]:
    uses = {name: child("memory") for name, child in children.items()}
    peaks = {name: [use.peak_bytes / 1e6] for name, use in uses.items()}
    ends = {name: [use.anonymous_bytes / 1e6] for name, use in uses.items()}
    return [compare("Peak memory", "MB", peaks), compare("Memory at the end, less mapped files", "MB", ends)]


def _start_up(
    engines: Sequence[str], path: str, threads: int, rounds: int, options: dict[str, Any]
) -> list[dict[str, Any]]:
    """A command that fails, as it does for a model without a tokenizer, gives a warning and no row."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]
    commands = {
        OURS: ["iron", "generate", path, _PROMPT, "--engine=iron", "--raw", "-n1", "--temperature=0", *flags],
        PEER: ["iron.bench.llm.llama_cpp_engine", path, str(threads), _PROMPT],
    }
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    try:
        for name in engines:  # This untimed run fills the caches.
            seconds_to_output(commands[name], threads)
        for _ in range(rounds):
            for name in engines:
                seconds[name].append(seconds_to_output(commands[name], threads))
    except IronError as error:
        warnings.warn(f"start-up is left out: {error}", IronWarning, stacklevel=1)
        return []
    return [compare("Start-up", "s", seconds)]


def seconds_to_output(arguments: Sequence[str], threads: int) -> float:
    """Time `python -m` with these arguments up to its first byte. It must then go on to succeed."""
    command = [sys.executable, "-P", "-m", *arguments]
    environment = os.environ | {"IRON_NUM_THREADS": str(threads)}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        with subprocess.Popen(command, 0, stdout=subprocess.PIPE, stderr=log, env=environment) as process:
            assert process.stdout
            first_byte = process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.communicate()
        if process.returncode or not first_byte:
            log.seek(0)
            last_line = log.read().strip().rpartition("\n")[2]
            raise IronError(f"{arguments[0]} failed ({describe_exit(process.returncode)}). {last_line}")
    return seconds


def profile(
    model: Model, scenarios: Sequence[Scenario], rounds: int, progress: Callable[[int, int], None]
) -> dict[str, Any]:
    """Time each kind of step on `cpu`, in the fastest round of each scenario."""
    here = machine()
    results: list[dict[str, Any]] = []
    for scenario in scenarios:
        progress(len(results), len(scenarios))
        feeder = Feeder(model.new_state(), scenario, model.config.vocabulary, BLOCKS[model.backend])
        best = min((_profile_round(feeder) for _ in range(rounds)), key=lambda each: each.seconds)
        steps = [asdict(step) for step in best.steps]
        results.append({"name": scenario.label, **asdict(scenario), "seconds": best.seconds, "steps": steps})
    return {"rounds": rounds, "machine": here, "results": results}


def _profile_round(feeder: Feeder) -> Profile:
    feeder.rewind()
    with Profile() as times:
        feeder.run()
    return times


def modelled(
    model: Outline, scenarios: Sequence[Scenario], progress: Callable[[int, int], None]
) -> dict[str, Any]:
    """Report `model.cost` of each scenario, with the steps that are alike added up."""
    results: list[dict[str, Any]] = []
    for scenario in scenarios:
        progress(len(results), len(scenarios))
        cost = model.cost(scenario.tokens, scenario.depth)
        alike = defaultdict(list)
        for step in cost.steps:
            alike[step.operator, step.limit].append(step.seconds)
        steps: list[dict[str, Any]] = [
            {"operator": operator, "limit": limit, "count": len(times), "seconds": sum(times)}
            for (operator, limit), times in alike.items()
        ]
        steps.sort(key=lambda step: step["seconds"], reverse=True)
        rate = {"tokens": scenario.tokens, "tokens_per_second": scenario.tokens / cost.seconds}
        slow_seconds = cost.seconds_at(SLOW_COMPUTE_FACTOR) + cost.calls * HOST_SECONDS
        rate["slow_tokens_per_second"] = scenario.tokens / slow_seconds
        cache = {"cache_bytes": model.cache_nbytes(scenario.context)}
        results.append({"name": scenario.label, **rate, **summary(cost), **cache, "steps": steps})
    npu = asdict(NPUS[model.target])
    return {"target": model.target, "npu": npu, "weight_bytes": model.nbytes, "results": results}
