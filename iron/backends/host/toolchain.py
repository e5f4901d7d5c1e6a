"""The host's C++ compiler: the clang inside the ziglang wheel, or IRON_CXX."""

import importlib.util
import os
import platform
import shlex
import subprocess
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

from iron.errors import BuildError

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
class Toolchain:
    version: str
    compiler: tuple[str, ...]
    linker: tuple[str, ...]
    user_flags: tuple[str, ...]  # they go last, so that they win


def find_toolchain() -> Toolchain:
    return _toolchain(os.environ.get("IRON_CXX", ""))


@cache
def _toolchain(setting: str) -> Toolchain:
    """`setting` is a command and then flags. Either may be left out."""
    try:
        words = shlex.split(setting)
    except ValueError as error:
        raise BuildError(f"expected a command line in IRON_CXX, got {setting!r}: {error}") from error
    command = tuple(takewhile(lambda word: not word.startswith("-"), words))
    flags = tuple(words[len(command) :])
    return _custom(command, flags) if command else _bundled(flags)


def _custom(command: tuple[str, ...], flags: tuple[str, ...]) -> Toolchain:
    if os.sep in command[0]:  # builds run in another folder
        command = (os.path.abspath(command[0]), *command[1:])
    try:
        answer = subprocess.run([*command, "--version"], capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"cannot run IRON_CXX, {command[0]}: {error.strerror}. {_ADVICE}") from error
    if "clang" not in answer.stdout:
        given = (answer.stdout or answer.stderr).partition("\n")[0]
        raise BuildError(f"expected IRON_CXX to be a clang, got {shlex.join(command)} ({given}). {_ADVICE}")
    return Toolchain(answer.stdout, command, (*command, "-nostdlib", *flags), flags)


def _bundled(flags: tuple[str, ...]) -> Toolchain:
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
    return Toolchain(f"{releases} {zig.stat().st_size}", compiler, (str(zig), "ld.lld"), flags)


@cache
def processor() -> tuple[str, ...]:
    """All that -march=native depends on."""
    fields = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")
    try:
        with open("/proc/cpuinfo") as file:
            first = list(takewhile(str.strip, file))
    except OSError:
        return platform.machine(), platform.node()
    return platform.machine(), *(line.strip() for line in first if line.partition(":")[0].strip() in fields)
