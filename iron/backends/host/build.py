"""Building and loading the kernels and the executor, each a shared library in the cache."""

import ctypes
import platform
import shutil
from collections.abc import Sequence
from pathlib import Path

from iron.backends.cache import copy_sources, define_flags, get_or_build, run_compiler, source_digest
from iron.backends.cache.sources import mentions
from iron.backends.host.toolchain import find_toolchain, processor
from iron.dataflow import KernelSource
from iron.errors import BuildError
from iron.paths import KERNELS

INCLUDE_DIRS = (KERNELS / "host", KERNELS / "include")
_LIBRARY = "library.so"
_AIE_ARCH = {"npu1": 20, "npu2": 21}
_MODE_FLAGS = {"cpu": ("-O3", "-DNDEBUG"), "sim": ("-O1", "-DIRON_SIM=1")}
_NATIVE = (
    ("-march=native", "-mprefer-vector-width=512") if platform.machine() == "x86_64" else ("-mcpu=native",)
)
_FLAGS = (
    "-std=c++20",
    "-fPIC",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-strict-aliasing",
    "-fno-semantic-interposition",
    "-ffp-contract=off",
    *_NATIVE,
)


def _build(kind: str, source: KernelSource, flags: Sequence[str], label: str) -> Path:
    toolchain = find_toolchain()
    options = [*_FLAGS, *flags, *define_flags(source), *toolchain.user_flags]
    digest = source_digest(source, INCLUDE_DIRS)

    def build(folder: Path) -> None:
        copy_sources(source, INCLUDE_DIRS, folder / "src")
        includes = (f"-I{path}" for path in INCLUDE_DIRS)
        # Only `zig c++` as IRON_CXX uses these.
        env = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(folder / "zig"))
        compile_ = [*toolchain.compiler, *includes, *options, "-c", source.path.absolute(), "-o", "library.o"]
        run_compiler(compile_, folder, env)
        run_compiler([*toolchain.linker, "-shared", "library.o", "-o", _LIBRARY], folder, env)
        (folder / "library.o").unlink()
        shutil.rmtree(folder / "zig", ignore_errors=True)
        if source_digest(source, INCLUDE_DIRS) != digest:
            raise BuildError(
                f"{source.path} or one of its headers changed while it was being built: try again"
            )

    return get_or_build(kind, [digest, options, toolchain.version, processor()], build, label) / _LIBRARY


def _load(path: Path, source: KernelSource) -> ctypes.PyDLL:
    try:
        return ctypes.PyDLL(str(path))
    except OSError as error:
        raise BuildError(f"cannot load what was built from {source.path}: {error}") from error


def load_kernels(source: KernelSource, mode: str, target: str) -> ctypes.PyDLL:
    """`mode` is "cpu" or "sim". A library stays loaded for the life of the process."""
    # Only sim's aie_api tells the chips apart, so on cpu both share an object unless the kernel itself asks.
    shared = mode == "cpu" and not mentions(source, (KERNELS / "include",), "__AIE_ARCH__")
    flags = (*_MODE_FLAGS[mode], f"-D__AIE_ARCH__={_AIE_ARCH['npu2' if shared else target]}")
    targets = () if shared else (target,)
    label = " ".join([source.path.name, *targets, *(f"{name}={value}" for name, value in source.defines)])
    return _load(_build(mode, source, flags, label), source)


def load_executor(mode: str) -> ctypes.PyDLL:
    """Its functions are entered with the GIL, to take hold of the buffers, and release it themselves."""
    source = KernelSource(KERNELS / "host" / "executor" / f"{mode}.cc")
    return _load(_build("executor", source, ("-O2",), f"{mode} executor"), source)
