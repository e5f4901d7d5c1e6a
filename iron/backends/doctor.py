"""The state of this machine, as data for `iron doctor`."""

import importlib.metadata
import os
import sys
import tempfile
from pathlib import Path

import iron
from iron.backends import cache
from iron.backends.host import toolchain as host_toolchain
from iron.backends.npu import toolchain
from iron.backends.npu.findings import Finding, npu_findings
from iron.backends.npu.hardware import Obstacle
from iron.errors import BuildError, CacheError


def diagnose() -> list[Finding]:
    """In the order in which to fix them."""
    return [*npu_findings(), _host_compiler(), _cache(), _package()]


def _host_compiler() -> Finding:
    try:
        compiler = host_toolchain.find_toolchain().compiler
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
    ours = Path(iron.__file__).resolve().parent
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
    return os.path.isfile(folder / "__init__.py") and not os.path.isfile(folder / "backends/npu/doctor.py")
