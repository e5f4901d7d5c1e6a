"""Builds kernels into objects and an image into an xclbin, each of them a cache entry.

Every key is a part that any machine can work out (MLIR, sources, flags) and the toolchain's identity. That
identity has a small entry of its own, which travels in bundles, so a machine without a toolchain finds an
xclbin by trying each identity that it has imported.
"""

import json
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from iron.backends import cache
from iron.backends.cache.compiler import CompilerStoppedError
from iron.backends.npu import MissingBuildError
from iron.backends.npu.concessions import INCLUDES, BuildMode, BuildModes, digest
from iron.backends.npu.footprints import measure_cores
from iron.backends.npu.hardware import Obstacle
from iron.backends.npu.probe import compare, probe
from iron.backends.npu.toolchain import MLIR, SCRATCH, Toolchain, aiecc_command, find_toolchain, wants_ports
from iron.backends.parallel import build_all, reporter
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
# npu1 is reported to misread half of a fresh broadcast without this (llvm-aie #1038).
_TARGET_FLAGS = {"npu1": ("-mllvm", "-aie-disable-fold-imm"), "npu2": ()}
# -O1 is reported to avoid a miscompile (mlir-aie #3792). -Os is no rung, since it makes our kernels larger.
_MODE_FLAGS = {BuildMode.USUAL: (), BuildMode.OTHER_FLAGS: ("-O1",), BuildMode.PLAIN: ("-DIRON_PLAIN",)}

_OBJECT = "kernel.o"
_IDENTITY = "identity.txt"
_MODES = "modes.json"  # Only an xclbin with a kernel that is not compiled as usual has this file.
_SIZES = "sizes.json"
_PROGRESS = re.compile(r"\(\d+/\d+\)")


class KernelError(BuildError):
    """Peano does not compile some of an image's kernels."""

    def __init__(self, kernels: dict[KernelSource, BuildError]) -> None:
        super().__init__(next(iter(kernels.values())))
        self.kernels = kernels


class LayoutError(BuildError):
    """aiecc cannot place, route or link an image."""


class ImageBuild(NamedTuple):
    """An xclbin's entry, the toolchain that built it, and the sizes of each core that could be measured."""

    folder: Path
    identity: str
    sizes: list[dict[str, Any]]

    @staticmethod
    def read(folder: Path, identity: str) -> "ImageBuild":
        sizes = folder / _SIZES
        return ImageBuild(folder, identity, json.loads(sizes.read_bytes()) if sizes.exists() else [])


class _Object(NamedTuple):
    source: KernelSource
    target: str
    mode: BuildMode

    @property
    def flags(self) -> tuple[str, ...]:
        return *PEANO_FLAGS, *_TARGET_FLAGS[self.target], *_MODE_FLAGS[self.mode]

    @property
    def key(self) -> tuple[object, ...]:
        return cache.source_digest(self.source, INCLUDES), ARCHITECTURES[self.target], self.flags


def design_entries(design: Design, modes: BuildModes | None = None) -> list[Path]:
    """Check the design, and build its image. Returns the entries that it needs, for `cache.export`."""
    check_step(design)
    image = build_image(design.image, modes)
    return [_identity_entry(image.identity), image.folder]


def find_build(image: Image, modes: BuildModes | None = None) -> ImageBuild | None:
    """Find the xclbin that `build_image` would return, if it is in the cache."""
    portable = _portable_key(image, modes or {})
    found = [
        ImageBuild.read(folder, identity)
        for identity in usable_identities()
        if (folder := cache.lookup("npu-xclbin", (*portable, identity)))
    ]
    if found:
        return max(found, key=lambda build: build.folder.stat().st_mtime_ns)  # the last to be imported
    return _plainer_build(image, modes or {}) if isinstance(find_toolchain(), Obstacle) else None


def can_build(image: Image, modes: BuildModes) -> bool:
    return not isinstance(find_toolchain(), Obstacle) or find_build(image, modes) is not None


def usable_identities() -> list[str]:
    """Name this machine's toolchain, or without one, those of the imported bundles."""
    return (
        imported_identities() if isinstance(toolchain := find_toolchain(), Obstacle) else [toolchain.identity]
    )


def imported_identities() -> list[str]:
    """List the toolchains whose builds may be in the cache."""
    identities = []
    for path in sorted(cache.cache_dir().glob(f"iron-npu-toolchain-*/{_IDENTITY}")):
        with suppress(OSError):
            identities.append(path.read_text("utf-8", errors="replace"))
    return identities


def build_image(image: Image, modes: BuildModes | None = None) -> ImageBuild:
    toolchain, wanted = find_toolchain(), modes or {}
    if isinstance(toolchain, Obstacle):
        if found := find_build(image, wanted):
            return found
        raise _missing(f"xclbin for {_label(image)}", toolchain)
    key = (*_portable_key(image, wanted), toolchain.identity)
    folder = cache.get_or_build("npu-xclbin", key, partial(_aiecc, toolchain, image, wanted), _label(image))
    _identity_entry(toolchain.identity)
    return ImageBuild.read(folder, toolchain.identity)


def build_images(images: dict[Image, BuildModes], jobs: int | None = None) -> dict[Image, BuildError]:
    """Build in parallel all the missing kernels, and then the images. Return the fault of each that fails."""
    missing = {image: modes for image, modes in images.items() if not find_build(image, modes)}
    faults: dict[Image, BuildError] = {}
    if missing and not isinstance(toolchain := find_toolchain(), Obstacle):
        objects = {image: _objects(image, modes) for image, modes in missing.items()}
        distinct = list(dict.fromkeys(each for own in objects.values() for each in own))
        failed = _failures(partial(_compile, toolchain), distinct, "Compiling kernels for the NPU", jobs)
        for image, own in objects.items():
            if errors := {each.source: failed[each] for each in own if each in failed}:
                stopped = [error for error in errors.values() if isinstance(error, CompilerStoppedError)]
                faults[image] = stopped[0] if stopped else KernelError(errors)
    ready = [image for image in missing if image not in faults]
    return faults | _failures(
        lambda i: build_image(i, missing[i]), ready, "Building images for the NPU", jobs
    )


def _failures(
    build: Callable[[Any], object], items: Sequence[Any], what: str, jobs: int | None
) -> dict[Any, BuildError]:
    def attempt(item: Any) -> BuildError | None:
        try:
            build(item)
        except BuildError as error:
            return error
        return None

    errors = build_all(attempt, items, reporter(what), jobs) if items else []
    return {item: error for item, error in zip(items, errors, strict=True) if error}


def _plainer_build(image: Image, modes: BuildModes) -> ImageBuild | None:
    """Find the imported xclbin of this image that gives up least, of those that give up enough."""
    usual = digest(_portable_key(image, {}))
    found = []
    for folder in cache.sound_entries("npu-xclbin", having=_MODES):
        made = json.loads((folder / _MODES).read_bytes())
        levels = made["modes"]
        if made["usual"] == usual and all(levels.get(object_name(s), 0) >= r for s, r in modes.items()):
            found.append((sum(levels.values()), folder, made["identity"]))
    return ImageBuild.read(*min(found)[1:]) if found else None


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


def _objects(image: Image, modes: BuildModes) -> list[_Object]:
    target = image.device.target
    return [_Object(source, target, modes.get(source, BuildMode.USUAL)) for source in kernel_sources(image)]


def _portable_key(image: Image, modes: BuildModes) -> tuple[object, ...]:
    objects = [(object_name(each.source), each.key) for each in _objects(image, modes)]
    return image_mlir(image), objects, XCLBIN_FLAGS


def _compile(toolchain: Toolchain, wanted: _Object) -> Path:
    source, label = wanted.source, f"{wanted.source.path.name} on {wanted.target}"

    def build(folder: Path) -> None:
        command: list[str | Path] = [
            toolchain.peano.root / "bin/clang++",
            f"--target={ARCHITECTURES[wanted.target]}-none-unknown-elf",
            *wanted.flags,
            *(f"-I{include}" for include in (*INCLUDES, toolchain.mlir_aie.root / "include")),
            *cache.define_flags(source),
            *toolchain.user_flags,
            *("-c", str(source.path.absolute()), "-o", _OBJECT),
        ]
        try:
            _make(command, folder / _OBJECT)
        except BuildError:  # Only a failure that repeats counts.
            try:
                _make(command, folder / _OBJECT)
            except BuildError as error:
                raise type(error)(f"Peano cannot compile {label}: {error}") from None
        cache.copy_sources(source, INCLUDES, folder / "source")

    return cache.get_or_build("npu-object", (*wanted.key, toolchain.identity), build, label) / _OBJECT


def _aiecc(toolchain: Toolchain, image: Image, modes: BuildModes, folder: Path) -> None:
    design, scratch = probe(image), folder / SCRATCH
    objects = {each.source: _compile(toolchain, each) for each in _objects(image, modes)}
    for source, original in objects.items():
        shutil.copyfile(original, folder / object_name(source))
    flags = (*XCLBIN_FLAGS, *INSTRUCTION_FLAGS)
    command = aiecc_command(toolchain.mlir_aie.root, toolchain.peano.root, flags)

    def run(with_ports: bool) -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        (folder / MLIR).write_text(to_mlir(design, with_ports), "utf-8")
        try:
            _make(command, folder / XCLBIN, {"AIE_XCLBINUTIL": str(toolchain.xclbinutil)})
        except BuildError as error:
            measure_cores(image, scratch, objects)  # This says more than aiecc does.
            kind = CompilerStoppedError if isinstance(error, CompilerStoppedError) else LayoutError
            raise kind(f"cannot build {_label(image)}: {error}") from None

    try:
        run(with_ports=False)
    except LayoutError:  # A newer aiecc refuses that spelling, and only a failure that repeats counts.
        run(with_ports=wants_ports(toolchain.mlir_aie.root, toolchain.peano.root))
    cores = measure_cores(image, scratch, objects)
    theirs = folder / INSTRUCTIONS
    compare(design, theirs.read_bytes() if theirs.is_file() else b"", toolchain.identity)

    if cores:
        (folder / _SIZES).write_text(json.dumps([core.sizes() for core in cores], indent=1), "utf-8")
    if modes:
        levels = {object_name(source): mode for source, mode in modes.items()}
        made = {"usual": digest(_portable_key(image, {})), "modes": levels, "identity": toolchain.identity}
        (folder / _MODES).write_text(json.dumps(made, indent=1), "utf-8")
    shutil.rmtree(scratch, ignore_errors=True)
    for source in objects:
        (folder / object_name(source)).unlink()


def _make(command: Sequence[str | Path], output: Path, env: dict[str, str] | None = None) -> None:
    said = cache.run_compiler(command, output.parent, env)
    if not output.is_file() or not output.stat().st_size:
        # aiecc does this when xclbinutil is broken.
        lines = [f"  {line}" for line in said.splitlines() if line.strip() and not _PROGRESS.match(line)]
        summary = f"{Path(command[0]).name} reported success, but wrote no {output.name}. Run `iron doctor`."
        raise CompilerStoppedError(
            "\n".join([summary, *lines[-12:], f"Command: {shlex.join(map(str, command))}"])
        )
