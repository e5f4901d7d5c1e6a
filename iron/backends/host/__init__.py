"""The back ends that run a design on this machine's processor."""

from iron.backends.host.counts import CoreCounts, KernelCounts, RunCounts, profile
from iron.backends.host.cpu import CpuBackend, get_num_threads, set_num_threads
from iron.backends.host.sim import SimBackend

__all__ = [
    "CoreCounts",
    "CpuBackend",
    "KernelCounts",
    "RunCounts",
    "SimBackend",
    "get_num_threads",
    "profile",
    "set_num_threads",
]
