"""Builds kernels into objects and an image into an xclbin, each of them a cache entry.

Every key is a part that any machine can work out (MLIR, sources, flags) and the toolchain's identity. That
identity has a small entry of its own, which travels in bundles, so a machine without a toolchain finds an
xclbin by trying each identity that it has imported.
"""

import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from iron.backends import cache
from iron.backends.cache.compiler import LOG
from iron.backends.npu import MissingBuildError
from iron.backends.npu.hardware import Obstacle
from iron.backends.npu.inspection import check_cores, compare, probe
from iron.backends.npu.toolchain import Toolchain, find_toolchain, has_flag
from iron.dataflow import (
    ARCHITECTURES,
    Design,
    Image,
    KernelSource,
    check_step,
    image_mlir,
    kernel_sources,
    object_name,
    to_mlir,
)
from iron.errors import BuildError
from iron.paths import KERNELS

XCLBIN = "image.xclbin"
INSTRUCTIONS = "insts.bin"
XCLBIN_FLAGS = ("--get-xclbin", f"--xclbin-name={XCLBIN}")
INSTRUCTION_FLAGS = ("--get-npu-insts", f"--npu-insts-name={INSTRUCTIONS}")
PEANO_FLAGS = (
    "-std=c++20",
    "-O2",
    "-DNDEBUG",
    "-D__AIE_API_AIE_ADF_HPP__",  # else aie_api includes a header that only Vitis has
    "-Wno-parentheses",
    "-Wno-attributes",
    "-Wno-macro-redefined",
    "-Wno-empty-body",
    # aiecc checks each core's stack with these.
    "-ffunction-sections",
    "-fdata-sections",
    "-fstack-size-section",
)

_INCLUDES = (KERNELS / "include",)
_OBJECT = "kernel.o"
_IDENTITY = "identity.txt"
_MLIR = "design.mlir"
_SCRATCH = "prj"
_PROGRESS = re.compile(r"\(\d+/\d+\)")


@dataclass(frozen=True)
class ImageBuild:
    """An xclbin's entry, and the toolchain that built it."""

    folder: Path
    identity: str


def design_entries(design: Design) -> list[Path]:
    """Check the design, and build its image. Returns the entries that it needs, for `cache.export`."""
    check_step(design)
    image = build_image(design.image)
    return [_identity_entry(image.identity), image.folder]


def is_built(image: Image) -> bool:
    """Say whether `build_image` would find its xclbin in the cache."""
    toolchain, portable = find_toolchain(), _portable_key(image, image_mlir(image))
    identities = imported_identities() if isinstance(toolchain, Obstacle) else [toolchain.identity]
    return any(cache.lookup("npu-xclbin", (*portable, identity)) for identity in identities)


def imported_identities() -> list[str]:
    """List the toolchains whose builds may be in the cache."""
    identities = []
    for path in sorted(cache.cache_dir().glob(f"iron-npu-toolchain-*/{_IDENTITY}")):
        with suppress(OSError):
            identities.append(path.read_text("utf-8", errors="replace"))
    return identities


def build_image(image: Image) -> ImageBuild:
    text, toolchain = image_mlir(image), find_toolchain()
    portable = _portable_key(image, text)
    if isinstance(toolchain, Obstacle):
        imported = [
            ImageBuild(folder, identity)
            for identity in imported_identities()
            if (folder := cache.lookup("npu-xclbin", (*portable, identity)))
        ]
        if not imported:
            raise _missing(f"xclbin for {_label(image)}", toolchain)
        return max(imported, key=lambda build: build.folder.stat().st_mtime_ns)  # the last to be imported

    def build(folder: Path) -> None:
        _aiecc(toolchain, probe(image), folder)

    folder = cache.get_or_build("npu-xclbin", (*portable, toolchain.identity), build, _label(image))
    _identity_entry(toolchain.identity)
    return ImageBuild(folder, toolchain.identity)


def _label(image: Image) -> str:
    return f"{image.name} on {image.device.target}"


def _missing(what: str, obstacle: Obstacle) -> MissingBuildError:
    return MissingBuildError(
        f"the cache {cache.cache_dir()} has no {what}, and it cannot be built here: {obstacle}. "
        "Or build a bundle on another machine, and add it with `iron cache import`."
    )


def _identity_entry(identity: str) -> Path:
    def build(folder: Path) -> None:
        (folder / _IDENTITY).write_text(identity, "utf-8")

    return cache.get_or_build("npu-toolchain", (identity,), build, identity)


def _portable_key(image: Image, text: str) -> tuple[object, ...]:
    objects = [(object_name(source), _object_key(source, image)) for source in kernel_sources(image)]
    return text, objects, XCLBIN_FLAGS


def _object_key(source: KernelSource, image: Image) -> tuple[object, ...]:
    return cache.source_digest(source, _INCLUDES), ARCHITECTURES[image.device.target], PEANO_FLAGS


def _object(toolchain: Toolchain, source: KernelSource, image: Image) -> Path:
    def build(folder: Path) -> None:
        command: list[str | Path] = [
            toolchain.peano.root / "bin/clang++",
            f"--target={ARCHITECTURES[image.device.target]}-none-unknown-elf",
            *PEANO_FLAGS,
            *(f"-I{include}" for include in (*_INCLUDES, toolchain.mlir_aie.root / "include")),
            *cache.define_flags(source),
            *toolchain.user_flags,
            *("-c", str(source.path.absolute()), "-o", _OBJECT),
        ]
        _make(command, folder / _OBJECT)
        cache.copy_sources(source, _INCLUDES, folder / "source")

    key = (*_object_key(source, image), toolchain.identity)
    label = f"{source.path.name} on {image.device.target}"
    return cache.get_or_build("npu-object", key, build, label) / _OBJECT


def aiecc_command(mlir_aie: Path, peano: Path, flags: Sequence[str]) -> list[str | Path]:
    """Without --peano, aiecc would take the host's `opt` from PATH."""
    aiecc = mlir_aie / "bin/aiecc"
    unified = ["--unified"] if has_flag(aiecc, "--unified") else []  # lowers the cores once, not one by one
    return [aiecc, *flags, *unified, f"--peano={peano}", f"--tmpdir={_SCRATCH}", _MLIR]


def _aiecc(toolchain: Toolchain, design: Design, folder: Path) -> None:
    image = design.image
    (folder / _MLIR).write_text(to_mlir(design), "utf-8")
    objects = {folder / object_name(s): _object(toolchain, s, image) for s in kernel_sources(image)}
    for copy, original in objects.items():
        shutil.copyfile(original, copy)
    command = aiecc_command(toolchain.mlir_aie.root, toolchain.peano.root, XCLBIN_FLAGS + INSTRUCTION_FLAGS)
    try:
        _make(command, folder / XCLBIN, {"AIE_XCLBINUTIL": str(toolchain.xclbinutil)})
    except BuildError as error:
        check_cores(image, folder / _SCRATCH)  # which says more than aiecc does
        raise BuildError(f"cannot build {_label(image)}: {error}") from None
    with (folder / LOG).open("a", encoding="utf-8") as log:
        log.write(check_cores(image, folder / _SCRATCH))
    theirs = folder / INSTRUCTIONS
    compare(design, theirs.read_bytes() if theirs.is_file() else b"", toolchain.identity)
    shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
    for copy in objects:
        copy.unlink()


def _make(command: Sequence[str | Path], output: Path, env: dict[str, str] | None = None) -> None:
    said = cache.run_compiler(command, output.parent, env)
    if not output.is_file() or not output.stat().st_size:
        # As aiecc does when xclbinutil is broken.
        lines = [f"  {line}" for line in said.splitlines() if line.strip() and not _PROGRESS.match(line)]
        summary = f"{Path(command[0]).name} reported success, but wrote no {output.name}. Run `iron doctor`."
        raise BuildError("\n".join([summary, *lines[-12:], f"Command: {shlex.join(map(str, command))}"]))
