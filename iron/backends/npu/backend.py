"""The `npu` back end."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from iron.backends.base import Backend, Dispatch, Dispatches
from iron.backends.buffers import Store
from iron.backends.npu import DispatchError, WrongImageError, build
from iron.backends.npu.concessions import BuildModes, Concessions
from iron.backends.npu.contexts import Binary
from iron.backends.npu.footprints import CoreSizeError
from iron.backends.npu.hardware import Obstacle
from iron.backends.npu.ladder import Ladder
from iron.backends.npu.run import NpuRun
from iron.backends.npu.runtime import require_device
from iron.backends.npu.toolchain import find_toolchain
from iron.backends.npu.verdicts import find_fault
from iron.dataflow import Design, Image, check_step
from iron.errors import BuildError


class ImagesError(BuildError):
    """Some images could not be built."""

    def __init__(self, faults: dict[Image, BuildError]) -> None:
        super().__init__(next(iter(faults.values())))
        self.faults = faults

    def fatal(self) -> BuildError | None:
        """Find a fault that no other flags, kernels or images would mend."""
        mendable = build.KernelError | CoreSizeError | build.LayoutError
        return next((fault for fault in self.faults.values() if not isinstance(fault, mendable)), None)


@dataclass
class _Loaded:
    modes: BuildModes
    build: build.ImageBuild
    xclbin: Binary
    faults: dict[str, str | None] = field(default_factory=dict)  # These are the verdicts, by trial.


def require_binaries() -> None:
    """Without a toolchain or a bundle, an open NPU has nothing to run."""
    if isinstance(toolchain := find_toolchain(), Obstacle) and not build.imported_identities():
        raise DispatchError(f"the NPU cannot be used: no bundle has been imported, and {toolchain}.")


class NpuBackend(Backend):
    """It takes no lock. Threads that race do the same work twice at worst."""

    name = "npu"

    def __init__(self) -> None:
        self.concessions = Concessions()
        self._images: WeakKeyDictionary[Image, _Loaded] = WeakKeyDictionary()
        self._ladders: dict[str, Ladder] = {}

    def ladder(self, target: str) -> Ladder:
        return self._ladders.get(target) or self._ladders.setdefault(target, Ladder(target))

    def under(self, concessions: Concessions) -> "NpuBackend":
        """Return the same back end, but one that compiles kernels as these concessions say."""
        twin = copy.copy(self)
        twin.concessions = concessions
        return twin

    def compile(self, design: Design) -> None:
        check_step(design)
        build.build_image(design.image, self.concessions.modes(design.image))

    def find_build(self, image: Image) -> build.ImageBuild | None:
        """Find the xclbin that the image needs now, after all that has been given up."""
        return build.find_build(image, self.ladder(image.device.target).concessions().modes(image))

    def build_images(self, images: Iterable[Image], jobs: int | None = None) -> None:
        """Build in parallel those that are missing."""
        wanted = {image: self.concessions.modes(image) for image in images}
        if faults := build.build_images({i: r for i, r in wanted.items() if not self._held(i, r)}, jobs):
            raise ImagesError(faults)

    def build_ahead(
        self, target: str, needed: Callable[[], list[Design]], jobs: int | None = None
    ) -> tuple[list[Design], Concessions]:
        """Build the images of some designs, which `needed` finds anew after each concession to a fault."""
        ladder = self.ladder(target)
        while True:
            under = ladder.concessions()
            with ladder.collecting(under):
                designs = needed()
            try:
                self.under(under).build_images((design.image for design in designs), jobs)
                return designs, under
            except ImagesError as error:
                if fatal := error.fatal():
                    raise fatal from None
                ladder.after_builds(error.faults, under)
                if ladder.is_current(under):
                    raise next(iter(error.faults.values())) from None

    def prepare(self, arguments: Sequence[Store], dispatches: Dispatches) -> NpuRun:
        images = {each.design.image for each in dispatches if isinstance(each, Dispatch)}
        for image in images:
            require_device(image.device.target)
        xclbins = {image: self._load(image).xclbin for image in images}
        return NpuRun(arguments, dispatches, xclbins)

    def certify(self, image: Image, trial: Callable[[], None], name: str = "") -> None:
        """Make sure that `image` passes a trial here, which raises DeviceError if a result is wrong.

        A trial of one `name` runs only once for each binary and device.
        """
        loaded = self._load(image)
        if name not in loaded.faults:
            key = loaded.xclbin.digest, name, require_device(image.device.target).fingerprint
            loaded.faults[name] = find_fault(image.name, key, trial)
        if (fault := loaded.faults[name]) is not None:
            raise WrongImageError(
                f"the image {image.name} computes wrong results on this NPU: {fault}.\n"
                f"It was built by {loaded.build.identity}, and is in {loaded.build.folder}."
            )

    def has_measured_stacks(self, image: Image) -> bool:
        """Say False if Peano recorded no frames for a core, so that nothing checked its stack."""
        return all(core["stack"] is not None for core in self._load(image).build.sizes)

    def _held(self, image: Image, modes: BuildModes) -> _Loaded | None:
        loaded = self._images.get(image)
        return loaded if loaded and loaded.modes == modes else None

    def _load(self, image: Image) -> _Loaded:
        modes = self.concessions.modes(image)
        if (loaded := self._held(image, modes)) is None:
            built = build.build_image(image, modes)
            loaded = self._images[image] = _Loaded(modes, built, Binary.read(built.folder / build.XCLBIN))
        return loaded
