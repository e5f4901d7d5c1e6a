"""The `npu` back end."""

from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from iron.backends.base import Backend, Dispatch, Dispatches, Run
from iron.backends.buffers import Store
from iron.backends.npu import DispatchError, WrongImageError, build
from iron.backends.npu.contexts import Binary
from iron.backends.npu.hardware import Obstacle
from iron.backends.npu.run import NpuRun
from iron.backends.npu.runtime import require_device
from iron.backends.npu.toolchain import find_toolchain
from iron.backends.npu.verdicts import find_fault
from iron.dataflow import Design, Image


class _Loaded(NamedTuple):
    build: build.ImageBuild
    xclbin: Binary


def require_binaries() -> None:
    """Without a toolchain or a bundle, an open NPU has nothing to run."""
    if isinstance(toolchain := find_toolchain(), Obstacle) and not build.imported_identities():
        raise DispatchError(f"the NPU cannot be used: no bundle has been imported, and {toolchain}.")


class NpuBackend(Backend):
    """It takes no lock. Threads that race do the same work twice at worst, and the first result stays."""

    name = "npu"

    def __init__(self) -> None:
        self._images: WeakKeyDictionary[Image, _Loaded] = WeakKeyDictionary()
        self._faults: WeakKeyDictionary[Image, str | None] = WeakKeyDictionary()

    def compile(self, design: Design) -> None:
        build.design_entries(design)

    def prepare(self, arguments: Sequence[Store], dispatches: Dispatches) -> Run:
        for each in dispatches:
            if isinstance(each, Dispatch):
                require_device(each.design.image.device.target)
        return NpuRun(arguments, dispatches, lambda image: self._load(image).xclbin)

    def certify(self, image: Image, trial: Callable[[], None]) -> None:
        if image not in self._faults:
            device = require_device(image.device.target).fingerprint
            self._faults.setdefault(image, find_fault(image.name, self._load(image).xclbin, device, trial))
        if (fault := self._faults[image]) is not None:
            built = self._load(image).build
            raise WrongImageError(
                f"the image {image.name} computes wrong results on this NPU, so it is refused: {fault}\n"
                f"It was built by {built.identity}, and is in {built.folder}. Use the cpu back end or "
                "another Peano, and please report this with the output of `iron doctor`. "
                "`iron cache clear` forgets the verdict."
            )

    def _load(self, image: Image) -> _Loaded:
        if (loaded := self._images.get(image)) is None:
            built = build.build_image(image)
            loaded = self._images.setdefault(image, _Loaded(built, Binary.read(built.folder / build.XCLBIN)))
        return loaded
