"""What stands between this machine and the NPU, as data for `iron doctor`."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from iron.backends.npu import build, hardware, toolchain, xrt
from iron.backends.npu.hardware import Npu, Obstacle
from iron.backends.npu.runtime import open_runtime

Status = Literal["ok", "warning", "error", "skipped"]

_DRIVER_HEAP = 64 << 20  # locked as soon as the device is opened
_XRT_LIBRARIES = ("usr/lib*/libxrt_coreutil.so.*", "usr/lib/*/libxrt_coreutil.so.*")


@dataclass(frozen=True)
class Finding:
    """An error breaks a back end that this machine has the hardware for. A warning only limits one."""

    name: str
    status: Status
    detail: str
    fix: str | None = None


def npu_findings() -> list[Finding]:
    """In the order in which to fix them. It opens the NPU, if there is one, but runs nothing on it."""
    npu = hardware.find_npu()
    return [*_hardware(npu), *_runtime(npu), *_toolchain()]


def _blocked(name: str, obstacle: Obstacle, status: Status = "error") -> Finding:
    return Finding(name, status, obstacle.cause, obstacle.fix)


def _hardware(npu: Npu | None) -> list[Finding]:
    if npu is None or npu.target is None:
        if npu is None:
            detail, fix = "none is on the PCI bus", "enable the NPU in the BIOS if this machine has one"
        else:
            detail, fix = f"PCI device {npu.device_id} is neither an npu1 nor an npu2", "use the cpu back end"
        skipped = (Finding(name, "skipped", "no NPU") for name in ("driver", "permissions", "memlock"))
        return [Finding("NPU", "warning", detail, fix), *skipped]
    found = Finding("NPU", "ok", f"{npu.target} at {npu.folder.name}")
    if obstacle := hardware.driver_obstacle(npu):
        return [
            found,
            _blocked("driver", obstacle),
            Finding("permissions", "skipped", "no driver"),
            _memlock(),
        ]
    driver = f"amdxdna {hardware.driver_version()}, firmware {npu.firmware or 'unknown'}"
    obstacle = hardware.permission_obstacle(npu)
    access = _blocked("permissions", obstacle) if obstacle else Finding("permissions", "ok", str(npu.node))
    return [found, Finding("driver", "ok", driver), access, _memlock()]


def _memlock() -> Finding:
    if (limit := hardware.memlock_limit()) is None:
        return Finding("memlock", "ok", "unlimited")
    detail = (
        f"{limit >> 20:,} MiB, for the driver's {_DRIVER_HEAP >> 20} MiB heap and all weights and buffers"
    )
    return Finding("memlock", "error" if limit <= _DRIVER_HEAP else "warning", detail, hardware.MEMLOCK_FIX)


def _runtime(npu: Npu | None) -> list[Finding]:
    needed = npu is not None and npu.target is not None

    def lacking(name: str, obstacle: Obstacle) -> Finding:
        return (
            _blocked(name, obstacle) if needed else Finding(name, "skipped", f"no NPU, and {obstacle.cause}")
        )

    pyxrt = xrt.import_pyxrt()
    if isinstance(pyxrt, Obstacle):
        binding = lacking("pyxrt", pyxrt)
    else:
        binding = Finding("pyxrt", "ok", str(getattr(pyxrt, "__file__", "imported")))
    libraries = (path for pattern in _XRT_LIBRARIES for path in hardware.ROOT.glob(pattern))
    if found := max(libraries, default=None) or xrt.find_program("xrt-smi"):
        library = Finding("XRT", "ok", str(found))
    elif binding.status == "ok":
        library = Finding("XRT", "ok", "loaded by pyxrt")
    else:
        library = lacking("XRT", Obstacle("XRT is not installed", xrt.INSTALL_XRT))
    if isinstance(pyxrt, Obstacle):
        device = Finding("device", "skipped", "no pyxrt")
    elif isinstance(runtime := open_runtime(), Obstacle):
        device = _blocked("device", runtime) if needed else Finding("device", "skipped", "no NPU")
    else:
        device = Finding("device", "ok", f"opened {runtime.name} ({runtime.target})")
    return [library, binding, device]


def _toolchain() -> list[Finding]:
    def finding(name: str, tool: toolchain.Installation | Path | Obstacle) -> Finding:
        if isinstance(tool, toolchain.Absent):
            only = "only imported bundles can run" if build.imported_identities() else "nothing can be built"
            return Finding(name, "warning", f"{tool.cause}, so {only} on npu", tool.fix)
        if isinstance(tool, Obstacle):
            return _blocked(name, tool)
        return Finding(name, "ok", str(tool) if isinstance(tool, Path) else f"{tool.version} in {tool.root}")

    mlir_aie = toolchain.find_mlir_aie()
    first = finding("mlir-aie", mlir_aie)
    if isinstance(mlir_aie, toolchain.Installation) and not (mlir_aie.root / "include/aie_api").is_dir():
        first = Finding("mlir-aie", "error", f"{mlir_aie.root} has no include/aie_api", toolchain.INSTALL)
    xclbinutil = toolchain.find_xclbinutil(mlir_aie)
    last = finding("xclbinutil", xclbinutil)
    if isinstance(xclbinutil, Path) and isinstance(
        said := toolchain.ask([xclbinutil, "--version"]), Obstacle
    ):
        status: Status = "warning" if isinstance(mlir_aie, toolchain.Absent) else "error"
        last = Finding("xclbinutil", status, said.cause, toolchain.INSTALL_XCLBINUTIL)
    return [first, finding("Peano", toolchain.find_peano()), *_peano_flags(), last]


def _peano_flags() -> list[Finding]:
    if isinstance(flags := toolchain.find_peano_flags(), Obstacle):
        return [_blocked("Peano flags", flags)]
    return [Finding("Peano flags", "ok", shlex.join(flags))] if flags else []
