"""Our operators on `cpu` or the NPU, raced against the other libraries that are installed."""

import importlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from iron.backends.host import get_num_threads
from iron.bench.timing import Call, race
from iron.bench.workloads import LLAMA_CPP, TORCH, TORCHAO, Job, Peer, Workload
from iron.errors import DeviceError, IronWarning
from iron.operators import GLU, Attention, RMSNorm, RoPE
from iron.operators.common.accuracy import ulps
from iron.operators.matmul.base import PackedMatmul
from iron.tensors import as_numpy

_OURS = "ours"
# Of a matmul's result, in the 2-norm. Rounding x to int8 moves each side by about 1%.
_DIFFERENCE = 0.03


class _Library(NamedTuple):
    package: str
    distribution: str
    peers: str  # our module that calls it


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
    speedup: float  # of ours
    target: float | None
    met: bool | None
    ways: dict[str, float]  # the seconds of each


@dataclass(frozen=True)
class Measurement:
    operator: str
    case: str
    seconds: float
    bytes: int
    peers: list[Comparison]


def installed() -> dict[str, str]:
    """The version of each library that can be a peer."""
    return {
        name: importlib.metadata.version(library.distribution)
        for name, library in _LIBRARIES.items()
        if importlib.util.find_spec(library.package)
    }


def machine() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)", cpuinfo, re.MULTILINE)
    features = [f for f in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16") if f in cpuinfo.split()]
    return {
        "cpu": model[1] if model else platform.machine(),
        "features": features,
        "threads": get_num_threads(),
        "load": os.getloadavg()[0],
        "python": platform.python_version(),
        "peers": installed(),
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
            speedup, target = seconds[fastest] / times[_OURS], workload.target if library == TORCH else None
            met = None if target is None else speedup >= target
            peers.append(Comparison(library, fastest, seconds[fastest], speedup, target, met, seconds))
    return Measurement(
        type(job.op).__name__, workload.case.label, times[_OURS], job.op.traffic(*job.inputs), peers
    )


def same_job(job: Job, ours: Any, theirs: Any) -> bool:
    """Whether two results differ only by rounding: by one step at most, and in few places."""
    ours, theirs = (r if isinstance(r, tuple) else (r,) for r in (ours, theirs))
    for expected, result in zip(ours, theirs, strict=True):
        actual = as_numpy(result, "a peer's result")
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return False
        if isinstance(job.op, PackedMatmul | RMSNorm | GLU | RoPE | Attention):  # these round more than once
            a, e = actual.astype(np.float64), expected.astype(np.float64)
            if not np.linalg.norm(a - e) <= _DIFFERENCE * np.linalg.norm(e):
                return False
        elif ulps(actual, expected) > 1 or np.mean(actual.view(np.uint8) != expected.view(np.uint8)) > 0.1:
            return False
    return True


def _checked_ways(job: Job, library: str, function: str) -> dict[str, Call]:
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
