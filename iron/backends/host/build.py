"""Builds and loads the kernels and the executor, each as a shared library in the cache.

The compiler is the clang inside the ziglang wheel, unless IRON_CXX names another.
"""

import ctypes
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

from iron import linux
from iron.backends.cache import copy_sources, define_flags, get_or_build, run_compiler, source_digest
from iron.backends.cache.compiler import mentions
from iron.dataflow import KernelSource
from iron.errors import BuildError
from iron.paths import KERNELS

_ADVICE = "Install the ziglang package, or set IRON_CXX to a clang++ command."

# zig's libc++ has no __config_site: its driver passes these instead.
_LIBCXX_SETTINGS = (
    "ABI_VERSION=1",
    "ABI_NAMESPACE=__1",
    "HAS_THREADS=1",
    "HAS_MONOTONIC_CLOCK=1",
    "HAS_MUSL_LIBC=0",
    "HAS_LOCALIZATION=1",
    "HAS_UNICODE=1",
    "HAS_WIDE_CHARACTERS=1",
    "HAS_VENDOR_AVAILABILITY_ANNOTATIONS=0",
    "PSTL_BACKEND_SERIAL",
    "HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE",
    "ASSERTION_SEMANTIC_DEFAULT=_LIBCPP_ASSERTION_SEMANTIC_IGNORE",
)


@dataclass(frozen=True)
class HostCompiler:
    version: str
    compiler: tuple[str, ...]
    linker: tuple[str, ...]
    user_flags: tuple[str, ...]  # they go last, so that they win


def find_compiler() -> HostCompiler:
    return _compiler(os.environ.get("IRON_CXX", ""))


@cache
def _compiler(setting: str) -> HostCompiler:
    """Read IRON_CXX, which is a command and then flags. Either may be left out."""
    try:
        words = shlex.split(setting)
    except ValueError as error:
        raise BuildError(f"expected a command line in IRON_CXX, got {setting!r}: {error}") from error
    command = tuple(takewhile(lambda word: not word.startswith("-"), words))
    flags = tuple(words[len(command) :])
    return _custom(command, flags) if command else _bundled(flags)


def _custom(command: tuple[str, ...], flags: tuple[str, ...]) -> HostCompiler:
    if os.sep in command[0]:  # builds run in another folder
        command = (os.path.abspath(command[0]), *command[1:])
    try:
        answer = subprocess.run([*command, "--version"], capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"cannot run IRON_CXX, {command[0]}: {error.strerror}. {_ADVICE}") from error
    if "clang" not in answer.stdout:
        given = (answer.stdout or answer.stderr).partition("\n")[0]
        raise BuildError(f"expected IRON_CXX to be a clang, got {shlex.join(command)} ({given}). {_ADVICE}")
    return HostCompiler(answer.stdout, command, (*command, "-nostdlib", *flags), flags)


def _bundled(flags: tuple[str, ...]) -> HostCompiler:
    """`zig clang` is plain clang. Unlike `zig c++` it keeps no cache, needs no HOME and obeys -O levels."""
    spec = importlib.util.find_spec("ziglang")
    if spec is None or spec.origin is None or not (zig := Path(spec.origin).with_name("zig")).is_file():
        raise BuildError(f"the cpu and sim back ends need a C++ compiler, and found none. {_ADVICE}")
    machine = platform.machine()
    family = machine.removesuffix("_64")
    libc = (f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any")
    headers = ("libcxx/include", "libcxxabi/include", "include", *(f"libc/include/{name}" for name in libc))
    compiler = (
        str(zig),
        "clang",
        f"--target={machine}-linux-gnu",
        "-nostdinc",
        *(f"-isystem{zig.parent / 'lib' / folder}" for folder in headers),
        "-D__GLIBC_MINOR__=17",
        *(f"-D_LIBCPP_{setting}" for setting in _LIBCXX_SETTINGS),
    )
    # Known without running it, so that a warm start spawns nothing.
    releases = sorted(path.stem for path in zig.parent.parent.glob("ziglang-*.dist-info"))
    return HostCompiler(f"{releases} {zig.stat().st_size}", compiler, (str(zig), "ld.lld"), flags)


def processor() -> tuple[str, ...]:
    """Describe all that -march=native depends on."""
    fields = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")
    info = linux.cpu_info()
    return platform.machine(), *([info[name] for name in fields if name in info] or [platform.node()])


INCLUDE_DIRS = (KERNELS / "host", KERNELS / "include")
_LIBRARY = "library.so"
AIE_ARCH = {"npu1": 20, "npu2": 21}
# A kernel's loop of vector moves must stay one. The C library's copy is slower for objects of a few KB.
_NO_LIBRARY_COPIES = ("-fno-builtin-memcpy", "-fno-builtin-memmove", "-fno-builtin-memset")
_MODE_FLAGS = {"cpu": ("-O3", "-DNDEBUG", *_NO_LIBRARY_COPIES), "sim": ("-O1", "-DIRON_SIM=1")}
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
    found = find_compiler()
    options = [*_FLAGS, *flags, *define_flags(source), *found.user_flags]
    digest = source_digest(source, INCLUDE_DIRS)

    def build(folder: Path) -> None:
        copy_sources(source, INCLUDE_DIRS, folder / "src")
        includes = (f"-I{path}" for path in INCLUDE_DIRS)
        # Only `zig c++` as IRON_CXX uses these.
        env = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(folder / "zig"))
        compile_ = [*found.compiler, *includes, *options, "-c", source.path.absolute(), "-o", "library.o"]
        run_compiler(compile_, folder, env)
        run_compiler([*found.linker, "-shared", "library.o", "-o", _LIBRARY], folder, env)
        (folder / "library.o").unlink()
        shutil.rmtree(folder / "zig", ignore_errors=True)
        if source_digest(source, INCLUDE_DIRS) != digest:
            raise BuildError(
                f"{source.path} or one of its headers changed while it was being built: try again"
            )

    return get_or_build(kind, [digest, options, found.version, processor()], build, label) / _LIBRARY


def _load(path: Path, source: KernelSource) -> ctypes.PyDLL:
    try:
        return ctypes.PyDLL(str(path))
    except OSError as error:
        raise BuildError(f"cannot load what was built from {source.path}: {error}") from error


def load_kernels(source: KernelSource, mode: str, target: str) -> ctypes.PyDLL:
    """Load a source for the `mode` "cpu" or "sim". A library stays loaded for the life of the process."""
    # Only sim's aie_api tells the chips apart, so on cpu both share an object unless the kernel itself asks.
    shared = mode == "cpu" and not mentions(source, (KERNELS / "include",), "__AIE_ARCH__")
    flags = (*_MODE_FLAGS[mode], f"-D__AIE_ARCH__={AIE_ARCH['npu2' if shared else target]}")
    targets = () if shared else (target,)
    label = " ".join([source.path.name, *targets, *(f"{name}={value}" for name, value in source.defines)])
    return _load(_build(mode, source, flags, label), source)


def load_executor(mode: str) -> ctypes.PyDLL:
    """Its functions are entered with the GIL, to take hold of the buffers, and release it themselves."""
    source = KernelSource(KERNELS / "host" / "executor" / f"{mode}.cc")
    return _load(_build("executor", source, ("-O2",), f"{mode} executor"), source)
