"""The state of this machine, as data for `iron doctor`."""

import importlib.metadata
import os
import shlex
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from iron import linux
from iron.backends import cache, default_target
from iron.backends.host.build import find_compiler
from iron.backends.npu import build, hardware, remembered, toolchain
from iron.backends.npu.hardware import InstalledNpu, Obstacle
from iron.backends.npu.runtime import open_runtime
from iron.errors import BuildError, CacheError

Severity = Literal["ok", "warning", "error", "skipped"]

_FENCED_XRT = (2, 25)  # This is the first release known to have xdna-driver's PR #1506.


@dataclass(frozen=True)
class Finding:
    """An error breaks a back end that this machine has the hardware for. A warning only limits one."""

    name: str
    status: Severity
    detail: str
    fix: str | None = None


def diagnose(target: str | None = None) -> list[Finding]:
    """List the findings in the order in which to fix them. It opens the NPU, but runs nothing on it."""
    npu = hardware.find_npu()
    findings = [*_hardware(npu), *_runtime(npu), *_toolchain(), _host_compiler(), _cache(), _package()]
    return findings + _given_up(target or default_target())


def _given_up(target: str) -> list[Finding]:
    fix = "send us `iron doctor MODEL --report FILE`; `iron doctor --forget` has all of it tried again"
    with suppress(CacheError):
        latest = {(each.rung, each.subject): each for each in remembered.recall(target)}
        details = (f"{each.what}, since {each.why.splitlines()[0]}" for each in latest.values())
        return [Finding("given up", "warning", detail, fix) for detail in dict.fromkeys(details)]
    return []


def _blocked(name: str, obstacle: Obstacle, status: Severity = "error") -> Finding:
    return Finding(name, status, obstacle.cause, obstacle.fix)


def _hardware(npu: InstalledNpu | None) -> list[Finding]:
    if npu is None or npu.target is None:
        if npu is None:
            detail, fix = "none is on the PCI bus", "enable the NPU in the BIOS if this machine has one"
        else:
            detail, fix = f"PCI device {npu.device_id} is neither an npu1 nor an npu2", "use the cpu back end"
        skipped = (Finding(name, "skipped", "no NPU") for name in ("driver", "permissions", "memlock"))
        return [Finding("NPU", "warning", detail, fix), *skipped]
    found = Finding("NPU", "ok", f"{npu.target} at {npu.pci.folder.name}")
    if obstacle := hardware.driver_obstacle(npu):
        return [
            found,
            _blocked("driver", obstacle),
            Finding("permissions", "skipped", "no driver"),
            _memlock(),
        ]
    driver = f"amdxdna {hardware.driver_version()}, firmware {npu.firmware or 'unknown'}"
    obstacle = hardware.permission_obstacle(npu)
    access = (
        _blocked("permissions", obstacle)
        if obstacle
        else Finding("permissions", "ok", str(npu.pci.accel_node))
    )
    return [found, Finding("driver", "ok", driver), access, _memlock()]


def _memlock() -> Finding:
    if (limit := linux.memlock_limit()) is None:
        return Finding("memlock", "ok", "unlimited")
    detail = f"{limit >> 20:,} MiB, for the driver's {hardware.DRIVER_HEAP >> 20} MiB heap and all buffers"
    return Finding(
        "memlock", "error" if limit <= hardware.DRIVER_HEAP else "warning", detail, linux.MEMLOCK_FIX
    )


def _runtime(npu: InstalledNpu | None) -> list[Finding]:
    needed = npu is not None and npu.target is not None

    def lacking(name: str, obstacle: Obstacle) -> Finding:
        return (
            _blocked(name, obstacle) if needed else Finding(name, "skipped", f"no NPU, and {obstacle.cause}")
        )

    pyxrt = hardware.import_pyxrt()
    if isinstance(pyxrt, Obstacle):
        binding = lacking("pyxrt", pyxrt)
    else:
        binding = Finding("pyxrt", "ok", str(getattr(pyxrt, "__file__", "imported")))
    libraries = linux.system_libraries("libxrt_coreutil.so.*")
    if found := max(libraries, default=None) or hardware.find_program("xrt-smi"):
        library = _xrt(str(found))
    elif binding.status == "ok":
        library = _xrt("loaded by pyxrt")
    else:
        library = lacking("XRT", Obstacle("XRT is not installed", hardware.install_xrt()))
    if isinstance(pyxrt, Obstacle):
        device = Finding("device", "skipped", "no pyxrt")
    elif isinstance(runtime := open_runtime(), Obstacle):
        device = _blocked("device", runtime) if needed else Finding("device", "skipped", "no NPU")
    else:
        device = Finding("device", "ok", f"opened {runtime.name} ({runtime.target})")
    return [library, binding, device]


def _xrt(where: str) -> Finding:
    version = hardware.xrt_version()
    if not () < hardware.release(version) < _FENCED_XRT:
        return Finding("XRT", "ok", f"version {version}, {where}")
    detail = f"version {version}, whose cache flush has no fence and has given stale results; {where}"
    return Finding("XRT", "warning", detail, hardware.install_xrt())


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
    elif isinstance(mlir_aie, toolchain.Installation) and toolchain.is_newer_than_pinned(mlir_aie):
        detail = f"{first.detail}, which is newer than the pinned one"
        first = Finding("mlir-aie", "warning", detail, f"if a build fails, {toolchain.INSTALL}")
    xclbinutil = toolchain.find_xclbinutil(mlir_aie)
    last = finding("xclbinutil", xclbinutil)
    if isinstance(xclbinutil, Path) and isinstance(
        said := toolchain.ask([xclbinutil, "--version"]), Obstacle
    ):
        status: Severity = "warning" if isinstance(mlir_aie, toolchain.Absent) else "error"
        last = Finding("xclbinutil", status, said.cause, hardware.install_xrt("libxrt-utils"))
    return [first, finding("Peano", toolchain.find_peano()), *_peano_flags(), last]


def _peano_flags() -> list[Finding]:
    if isinstance(flags := toolchain.find_peano_flags(), Obstacle):
        return [_blocked("Peano flags", flags)]
    return [Finding("Peano flags", "ok", shlex.join(flags))] if flags else []


def _host_compiler() -> Finding:
    try:
        compiler = find_compiler().compiler
    except BuildError as error:
        return Finding("host compiler", "error", str(error), "run `pip install ziglang`, or correct IRON_CXX")
    if isinstance(banner := toolchain.ask([*compiler, "--version"]), Obstacle):
        return Finding(
            "host compiler", "error", banner.cause, "reinstall ziglang, or set IRON_CXX to a clang++"
        )
    return Finding("host compiler", "ok", f"{banner.splitlines()[0]}, {compiler[0]}")


def _cache() -> Finding:
    try:
        folder = cache.cache_dir()
        with tempfile.TemporaryFile(dir=next(p for p in (folder, *folder.parents) if os.path.lexists(p))):
            return Finding("cache", "ok", str(folder))
    except (OSError, CacheError) as error:
        return Finding(
            "cache", "error", f"cannot be written: {error}", "set IRON_CACHE_DIR to a writable folder"
        )


def _package() -> Finding:
    """AMD's IRON library is also imported as `iron`, and pip lets one overwrite the other."""
    ours = Path(__file__).resolve().parents[1]
    owners = importlib.metadata.packages_distributions().get("iron", [])
    rivals = sorted({name for name in owners if name.lower().replace("_", "-") != "iron-quant"})
    folders = (Path(folder, "iron").resolve() for folder in sys.path if folder)
    rivals += sorted({str(f) for f in folders if f != ours and _is_foreign_package(f)})
    if not rivals:
        return Finding("iron package", "ok", str(ours))
    return Finding(
        "iron package",
        "error",
        f"another package named iron, such as AMD's IRON, is installed: {', '.join(rivals)}",
        "give iron-quant a virtual environment of its own, and keep the other off PYTHONPATH",
    )


def _is_foreign_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py") and not os.path.isfile(folder / "backends/npu/hardware.py")
