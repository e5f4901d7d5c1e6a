"""Finds mlir-aie, Peano and xclbinutil: by the conventional variable, then as a wheel, then on PATH."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from iron.backends.cache import run_compiler
from iron.backends.npu.hardware import Obstacle, find_program, install_xrt
from iron.dataflow import Design, Image, Link, ObjectFifo, RuntimeSequence, Transfer, Wait, to_mlir
from iron.dataflow.device import Device, Tile
from iron.errors import BuildError
from iron.paths import KERNELS

# Earlier releases spell `aie.objectfifo.acquire` differently, and most of them aiecc's flags too.
OLDEST_MLIR_AIE = (1, 4, 3)
PINNED_MLIR_AIE = (1, 4, 4)
# requirements-toolchain.txt, for those who have only the wheel.
PINS = (
    "--find-links https://github.com/Xilinx/mlir-aie/releases/expanded_assets/v1.4.4",
    "--find-links https://github.com/Xilinx/llvm-aie/releases/expanded_assets/nightly",
    "mlir_aie==1.4.4",
    "llvm-aie==22.0.0.2026092101+0006955e",
)
_IN_CHECKOUT = "`make toolchain`, or " if (KERNELS.parent / "requirements-toolchain.txt").is_file() else ""
INSTALL = f"run {_IN_CHECKOUT}`pip install {' '.join(PINS)}`"

MLIR, SCRATCH = "design.mlir", "prj"  # aiecc reads this file, and works in this folder.

_RELEASE = re.compile(r"(\d+)\.(\d+)\.(\d+)")
_RETIRED_FLAGS = ("--aie-generate-xclbin", "--no-xchesscc")


class Absent(Obstacle):
    """A tool that is not installed at all, as opposed to one that is broken or too old."""


@dataclass(frozen=True)
class Installation:
    root: Path
    version: str


@dataclass(frozen=True)
class Toolchain:
    mlir_aie: Installation
    peano: Installation
    xclbinutil: Path
    user_flags: tuple[str, ...] = ()  # for Peano. They go last, so that they win

    @property
    def identity(self) -> str:
        """Name all that a binary depends on. xclbinutil only wraps what the other two made."""
        flags = f" with {shlex.join(self.user_flags)}" if self.user_flags else ""
        return f"mlir-aie {self.mlir_aie.version}, Peano {self.peano.version}{flags}"


def _candidates(wheel: str) -> Iterator[Path]:
    yield from (Path(folder, wheel).absolute() for folder in sys.path if folder)
    yield from (Path(folder).resolve().parent for folder in os.get_exec_path() if folder)


def _locate(name: str, variable: str, wheel: str, holds: Callable[[Path], bool]) -> Path | Obstacle:
    if chosen := os.environ.get(variable):
        if holds(root := Path(os.path.expanduser(chosen)).absolute()):
            return root
        return Obstacle(
            f"{variable} is {chosen}, but {name} is not in that folder",
            f"point {variable} at the folder above {name}'s bin/, or unset it",
        )
    return next(filter(holds, _candidates(wheel)), None) or Absent(f"{name} is not installed", INSTALL)


def _wheel_version(root: Path, wheel: str) -> str | None:
    """Read the version from the name of the .dist-info folder, which costs no subprocess."""
    if root.name != wheel:
        return None
    found = sorted(root.parent.glob(f"{wheel.replace('-', '_')}*-*.dist-info"))
    return found[0].name.removesuffix(".dist-info").partition("-")[2] if len(found) == 1 else None


def ask(command: Sequence[str | Path]) -> str | Obstacle:
    """Return what a tool prints about itself."""
    spelled = shlex.join(map(str, command))
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Obstacle(f"`{spelled}` does not run ({error})", INSTALL)
    if done.returncode or not done.stdout.strip():
        reason = done.stderr.strip()[-300:] or f"exit status {done.returncode}"
        return Obstacle(f"`{spelled}` failed ({reason})", INSTALL)
    return done.stdout.strip()


def _too_old(root: Path, what: str) -> Obstacle:
    oldest = ".".join(map(str, OLDEST_MLIR_AIE))
    return Obstacle(f"expected mlir-aie {oldest} or later, but {root} holds {what}", INSTALL)


def find_mlir_aie() -> Installation | Obstacle:
    def holds(root: Path) -> bool:
        return any(os.path.isfile(root / "bin" / name) for name in ("aiecc", "aiecc.py"))

    root = _locate("mlir-aie", "MLIR_AIE_INSTALL_DIR", "mlir_aie", holds)
    if isinstance(root, Obstacle):
        return root
    if (version := _wheel_version(root, "mlir_aie")) and (release := _RELEASE.match(version)):
        if tuple(map(int, release.groups())) < OLDEST_MLIR_AIE:
            return _too_old(root, version)
        return Installation(root, version)
    # A build from source knows its commit, but not its release.
    aiecc = root / "bin/aiecc"
    if not aiecc.is_file():
        return _too_old(root, "a release with only aiecc.py")
    if isinstance(usage := ask([aiecc, "--help"]), Obstacle):
        return usage
    if flag := next((flag for flag in _RETIRED_FLAGS if flag in usage), None):
        return _too_old(root, f"an aiecc that still takes {flag}")
    banner = ask([aiecc, "--version"])
    return banner if isinstance(banner, Obstacle) else Installation(root, " ".join(banner.split()))


def is_newer_than_pinned(mlir_aie: Installation) -> bool:
    release = _RELEASE.match(mlir_aie.version)
    return release is not None and tuple(map(int, release.groups())) > PINNED_MLIR_AIE


def find_peano() -> Installation | Obstacle:
    def holds(root: Path) -> bool:
        # The AIE libraries tell it from the host's clang.
        return os.path.isfile(root / "bin/clang++") and any(root.glob("lib/aie2*-none-unknown-elf"))

    root = _locate("Peano", "PEANO_INSTALL_DIR", "llvm-aie", holds)
    if isinstance(root, Obstacle):
        return root
    version = _wheel_version(root, "llvm-aie") or ask([root / "bin/clang++", "--version"])
    return version if isinstance(version, Obstacle) else Installation(root, version.splitlines()[0])


def find_xclbinutil(mlir_aie: Installation | Obstacle) -> Path | Obstacle:
    if chosen := os.environ.get("AIE_XCLBINUTIL"):
        if found := shutil.which(chosen):
            return Path(found).absolute()
        return Obstacle(f"AIE_XCLBINUTIL is {chosen}, which is not a program", "correct it, or unset it")
    if program := find_program("xclbinutil"):
        return program
    if isinstance(mlir_aie, Installation) and (bundled := mlir_aie.root / "bin/xclbinutil").is_file():
        return bundled
    return Absent("xclbinutil is not installed", install_xrt("libxrt-utils"))


def find_peano_flags() -> tuple[str, ...] | Obstacle:
    setting = os.environ.get("IRON_PEANO_FLAGS", "")
    try:
        return tuple(shlex.split(setting))
    except ValueError as error:
        return Obstacle(f"IRON_PEANO_FLAGS is {setting!r} ({error})", "correct its quotes, or unset it")


@cache
def has_flag(aiecc: Path, flag: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:  # as a compiler, so that Ctrl-C stops it in any thread
        return flag in run_compiler([aiecc, "--help"], Path(folder)).split()


def aiecc_command(mlir_aie: Path, peano: Path, flags: Sequence[str]) -> list[str | Path]:
    """Without --peano, aiecc would take the host's `opt` from PATH."""
    aiecc = mlir_aie / "bin/aiecc"
    unified = ["--unified"] if has_flag(aiecc, "--unified") else []  # lowers the cores once, not one by one
    return [aiecc, *flags, *unified, f"--peano={peano}", f"--tmpdir={SCRATCH}", MLIR]


def spelling_test() -> Design:
    """Make the smallest design that pins a channel each way. It has no core, so it needs no Peano."""
    shim, memory = Tile.shim(0), Tile.memory(0)
    there, back = ObjectFifo("there", shim, (memory,), 64), ObjectFifo("back", memory, (shim,), 64)
    image = Image("spelling", Device("npu2", 1), (there, back), (Link((there,), (back,)),), (), ())
    steps = Transfer(there, 0, 0, 64, 0), Transfer(back, 1, 0, 64, 1, token=True), Wait(back)
    return Design(image, RuntimeSequence((64, 64), steps))


@cache
def wants_ports(mlir_aie: Path, peano: Path) -> bool:
    """Say whether aiecc takes only the newer spelling of a fifo's channel. Its version does not tell."""
    command = aiecc_command(mlir_aie, peano, ["--get-npu-insts", "--npu-insts-name=insts.bin"])

    def takes(with_ports: bool) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, MLIR).write_text(to_mlir(spelling_test(), with_ports), "utf-8")
            try:
                run_compiler(command, Path(folder))
            except BuildError:
                return False
        return True

    return not takes(with_ports=False) and takes(with_ports=True)


@cache
def find_toolchain() -> Toolchain | Obstacle:
    """Find the whole toolchain, or the first thing that is wrong with it."""
    if isinstance(mlir_aie := find_mlir_aie(), Obstacle):
        return mlir_aie
    if isinstance(peano := find_peano(), Obstacle):
        return peano
    if isinstance(xclbinutil := find_xclbinutil(mlir_aie), Obstacle):
        return xclbinutil
    if isinstance(flags := find_peano_flags(), Obstacle):
        return flags
    return Toolchain(mlir_aie, peano, xclbinutil, flags)
