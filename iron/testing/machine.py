"""What a measurement was made on."""

import platform
from dataclasses import dataclass

from iron import __version__
from iron.backends import get_backend
from iron.backends.host import get_num_threads
from iron.backends.host.build import find_compiler
from iron.backends.npu import build
from iron.backends.npu.backend import require_device
from iron.backends.npu.toolchain import Toolchain, ask, find_toolchain
from iron.bench.measured import machine


@dataclass(frozen=True)
class Machine:
    backend: str  # never "auto"
    device: str
    driver: str
    firmware: str
    toolchain: str
    version: str = __version__  # of this library


def describe(backend: str | None, target: str) -> Machine:
    """It opens the NPU, and raises if "npu" cannot be used."""
    name = get_backend(backend, target).name
    if name == "npu":
        tools = find_toolchain()
        used = [tools.identity] if isinstance(tools, Toolchain) else build.imported_identities()
        device, driver, firmware = require_device(target).fingerprint
        return Machine(name, device, f"amdxdna {driver}", firmware, "; ".join(used) or "none")
    compiler = str(ask([*find_compiler().compiler, "--version"])).splitlines()[0]
    device = f"{machine()['cpu']}, threads: {get_num_threads()}"
    return Machine(name, device, f"Linux {platform.release()}", "", compiler)
