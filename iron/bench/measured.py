"""Our operators on `cpu` or the NPU, raced against the other libraries that are installed."""

import importlib
import importlib.metadata
import importlib.util
import os
import platform
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from iron.backends.host import get_num_threads
from iron.bench.overheads import overheads
from iron.bench.timing import Thunk, race
from iron.bench.workloads import LLAMA_CPP, TORCH, TORCHAO, Peer, TimedCall, Workload, workloads
from iron.errors import DeviceError, IronWarning
from iron.linux import cpu_info, keep_freed_memory
from iron.operators import GLU, Attention, RMSNorm, RoPE
from iron.operators.common.accuracy import ulps
from iron.operators.common.arrays import as_tuple
from iron.operators.matmul.base import PackedMatmul
from iron.tensors import as_numpy

_OURS = "ours"
# Results that are rounded more than once may differ by this much in the 2-norm. Rounding x to int8 moves
# each side by about 1%.
_ROUNDED_OFTEN = PackedMatmul | RMSNorm | GLU | RoPE | Attention
_DIFFERENCE = 0.03


class _Library(NamedTuple):
    package: str
    distribution: str
    peers: str  # This module of ours calls it.


_LIBRARIES = {
    TORCH: _Library("torch", "torch", "iron.bench.torch_peers"),
    TORCHAO: _Library("torchao", "torchao", "iron.bench.torch_peers"),
    LLAMA_CPP: _Library("llama_cpp", "llama-cpp-python", "iron.bench.ggml_peers"),
}


@dataclass(frozen=True)
class Comparison:
    """One library at its fastest."""

    library: str
    fastest: str
    seconds: float
    speedup: float  # It is above 1 where ours is faster.
    ways: dict[str, float]  # These are the seconds of each way.


@dataclass(frozen=True)
class Measurement:
    operator: str
    case: str
    seconds: float
    bytes: int
    peers: list[Comparison]


def installed() -> dict[str, str]:
    """Find the version of each library that can be a peer."""
    return {
        name: importlib.metadata.version(library.distribution)
        for name, library in _LIBRARIES.items()
        if importlib.util.find_spec(library.package)
    }


def machine() -> dict[str, Any]:
    flags = cpu_info().get("flags", "").split()
    features = [flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16") if flag in flags]
    return {
        "cpu": cpu_info().get("model name", platform.machine()),
        "features": features,
        "threads": get_num_threads(),
        "load": os.getloadavg()[0],
        "python": platform.python_version(),
        "peers": installed(),
    }


def report(
    names: Sequence[str],
    backend: str,
    shape: tuple[int, int],
    rounds: int,
    with_overheads: bool,
    progress: Callable[[int, int], None],
) -> dict[str, Any]:
    """Race the named operators against their peers, for `iron bench`."""
    if not keep_freed_memory():  # Faulting in a fresh result costs more than computing it.
        message = "this C library has no mallopt, so the times include page faults."
        warnings.warn(message, IronWarning, stacklevel=1)
    here = machine()
    chosen = [workload for name in names for workload in workloads(name)]
    results: list[dict[str, Any]] = []
    for workload in chosen:
        progress(len(results), len(chosen))
        results.append(asdict(measure(workload, shape, rounds, backend)))
    costs = overheads(shape, rounds) if with_overheads else {}
    return {
        "backend": backend,
        "machine": here,
        "shape": shape,
        "operators": results,
        "overheads": [{"name": name, "seconds": seconds} for name, seconds in costs.items()],
    }


def measure(workload: Workload, shape: tuple[int, int], rounds: int, backend: str = "cpu") -> Measurement:
    job = workload.job(shape, backend)
    if backend == "npu" and not (verdict := job.op.check(job(), *job.inputs)).ok:
        raise DeviceError(f"{job.op!r} differs from its reference by {verdict}, so it is not timed")
    ways = {
        library: _checked_ways(job, library, function)
        for library, function in workload.peers.items()
        if library in installed()
    }
    calls = {f"{library} {name}": call for library in ways for name, call in ways[library].items()}
    times = race({_OURS: job, **calls}, rounds, waits=backend == "npu")
    peers = []
    for library, names in ways.items():
        if seconds := {name: times[f"{library} {name}"] for name in names}:
            fastest = min(seconds, key=seconds.__getitem__)
            speedup = seconds[fastest] / times[_OURS]
            peers.append(Comparison(library, fastest, seconds[fastest], speedup, seconds))
    return Measurement(
        type(job.op).__name__, workload.case.label, times[_OURS], job.op.traffic(*job.inputs), peers
    )


def same_job(job: TimedCall, ours: Any, theirs: Any) -> bool:
    """Tell whether two results differ only by rounding: by one step at most, and in few places."""
    for expected, result in zip(as_tuple(ours), as_tuple(theirs), strict=True):
        actual = as_numpy(result, "a peer's result")
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return False
        if isinstance(job.op, _ROUNDED_OFTEN):
            a, e = actual.astype(np.float64), expected.astype(np.float64)
            if not np.linalg.norm(a - e) <= _DIFFERENCE * np.linalg.norm(e):
                return False
        elif ulps(actual, expected) > 1 or np.mean(actual.view(np.uint8) != expected.view(np.uint8)) > 0.1:
            return False
    return True


def _checked_ways(job: TimedCall, library: str, function: str) -> dict[str, Thunk]:
    """A peer that fails, as `torch.compile` does without a C++ compiler, is left out with a warning."""

    def leave_out(name: str, why: object) -> None:
        reason = str(why).strip().partition("\n")[0]
        warnings.warn(f"{name} is left out of {type(job.op).__name__}: {reason}", IronWarning, stacklevel=1)

    try:
        module = importlib.import_module(_LIBRARIES[library].peers)
        module.set_num_threads(get_num_threads())
        peer: Peer = getattr(module, function)
        ways = peer(job)
    except Exception as error:
        leave_out(library, error)
        return {}
    ours, checked = job(), {}
    for name, call in ways.items():
        try:
            theirs = call()
        except Exception as error:
            leave_out(f"{library} ({name})", error)
            continue
        if same_job(job, ours, theirs):
            checked[name] = call
        else:
            leave_out(f"{library} ({name})", "its result differs from ours")
    return checked
