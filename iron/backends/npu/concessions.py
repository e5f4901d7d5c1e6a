"""What has been given up because of faults, and what that means for a kernel, a unit or an image.

ladder.py makes concessions, and the stages that link a plan ask about them.
"""

import enum
import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from iron.backends import cache
from iron.backends.npu import DispatchError, MissingBuildError, WrongImageError
from iron.dataflow import Image, KernelSource, Worker, image_mlir, kernel_sources
from iron.dataflow.merge import before_merging
from iron.dataflow.query import core_kernels
from iron.errors import BuildError, IronError
from iron.paths import KERNELS

INCLUDES = (KERNELS / "include",)

_ERRORS = (MissingBuildError, BuildError, WrongImageError, DispatchError)  # Subclasses come first.
_MOST_SPLITS = 3  # After so many failures of units with some of its kernels, a unit joins no other.


class BuildMode(enum.IntEnum):
    """The ways to compile a kernel, in the order in which they are tried."""

    USUAL = 0
    OTHER_FLAGS = 1
    PLAIN = 2


BuildModes = dict[KernelSource, BuildMode]  # It lists only the kernels that are not compiled as usual.


class Cut(enum.IntEnum):
    """How much of a plan one dispatch may hold."""

    WHOLE = 0
    LAYER = 1
    STEP = 2


class Rung(enum.StrEnum):
    """The kinds of concession. Each comment says what the subject of one is."""

    RECOMPILE = "recompile"  # A kernel does not compile, or is too large. The level is a BuildMode.
    MISCOMPILE = "miscompile"  # A kernel may be what went wrong on the device. The level is a BuildMode.
    CROWDED = "crowded"  # Some kernels may not share a core, or one may not be on any.
    APART = "apart"  # An image's units may not share one.
    MISSING = "missing"  # An image is in no bundle.
    CUT = "cut"  # An image's dispatches are shorter. The level is a Cut.
    DISTRUST = "distrust"  # A kernel goes wrong on the device, however it is compiled.
    LEAVE = "leave"  # The NPU is not used.


@dataclass(frozen=True)
class Concession:
    rung: Rung
    subject: str
    what: str  # This says in a few words what is given up.
    why: str  # This is the message of the fault,
    error: str  # and this is the name of its class.
    level: int = 0
    # With CROWDED, no core may hold kernels whose sizes add up to more than `room`.
    sizes: tuple[tuple[str, int], ...] = ()
    room: int = 0
    cores: int = 0  # If it is not 0, that holds only in a unit of so many cores.

    @staticmethod
    def to(fault: Exception, rung: Rung, subject: str, what: str, level: int = 0) -> "Concession":
        error = next((kind for kind in _ERRORS if isinstance(fault, kind)), WrongImageError)
        return Concession(rung, subject, what, str(fault), error.__name__, int(level))

    def fault(self) -> IronError:
        """Make the fault again, for a caller who does not accept this concession."""
        kind = next(kind for kind in _ERRORS if kind.__name__ == self.error)
        return kind(self.why)


class Concessions:
    """The concessions under which one plan is linked. It notes those that made a difference."""

    def __init__(self, made: Sequence[Concession] = ()) -> None:
        self.made = made
        self.applied: dict[Concession, None] = {}
        self.moved: dict[str, Concession] = {}  # These operators run on cpu, for these reasons.

    def __bool__(self) -> bool:
        return bool(self.made)

    def of(self, *rungs: Rung) -> list[Concession]:
        return [each for each in self.made if each.rung in rungs]

    def modes(self, image: Image) -> BuildModes:
        found = {source: self.mode(source) for source in kernel_sources(image)} if self else {}
        return {source: mode for source, mode in found.items() if mode}

    def mode(self, source: KernelSource) -> BuildMode:
        subject = kernel_id(source)
        own = [each for each in self.of(Rung.RECOMPILE, Rung.MISCOMPILE) if each.subject == subject]
        last = self._apply(max(own, key=lambda each: each.level, default=None))
        return BuildMode(last.level if last else BuildMode.USUAL)

    def against_unit(self, images: Iterable[Image]) -> Concession | None:
        """Find why a unit cannot be built, given its images at the sizes that it may have."""
        if not (crowded := self.of(Rung.CROWDED)):
            return None
        cores = {(len(image.workers), core_ids(worker)) for image in images for worker in image.workers}
        for each in crowded:
            for count, held in cores:
                nbytes = sum(size for kernel, size in each.sizes if kernel in held)
                if each.cores in (0, count) and nbytes > each.room:
                    return each
        return None

    def against_kernels(self, images: Iterable[Image]) -> Concession | None:
        """Find why a kernel of these images is not trusted."""
        if not (distrusted := self.of(Rung.DISTRUST)):
            return None
        kernels = {kernel_id(source) for image in images for source in kernel_sources(image)}
        return next((each for each in distrusted if each.subject in kernels), None)

    def against_joining(self, images: Iterable[Image]) -> Concession | None:
        """Find why two units cannot be one that has these images."""
        if not (crowded := self.of(Rung.CROWDED)):
            return None
        images = list(images)
        kernels = {kernel_id(source) for image in images for source in kernel_sources(image)}
        splits = [each for each in crowded if each.room and not kernels.isdisjoint(dict(each.sizes))]
        return self._apply(splits[-1] if len(splits) >= _MOST_SPLITS else self.against_unit(images))

    def against_sharing(self, image: Image) -> Concession | None:
        """Find why the units of a merged image cannot be together."""
        units = Counter(unit_names(image.name))
        apart = (each for each in self.of(Rung.APART) if Counter(unit_names(each.subject)) <= units)
        return self._apply(next(apart, None))

    def cut(self, image: Image) -> Cut:
        found = self._apply(self.find(Rung.CUT, image.name))
        return Cut(found.level if found else Cut.WHOLE)

    def find(self, rung: Rung, subject: str = "") -> Concession | None:
        return next((each for each in self.of(rung) if each.subject == subject), None)

    def _apply(self, concession: Concession | None) -> Concession | None:
        if concession:
            self.applied[concession] = None
        return concession


def unit_names(image_name: str) -> list[str]:
    return image_name.split("+")


# A subject is named by its content, so that a kernel that has been mended gets another chance.


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def kernel_id(source: KernelSource) -> str:
    return _kernel_id(source, source.path.stat().st_mtime_ns if source.path.is_file() else 0)


@lru_cache(maxsize=1024)
def _kernel_id(source: KernelSource, modified: int) -> str:
    return digest(cache.source_digest(before_merging(source), INCLUDES))


def core_ids(worker: Worker) -> frozenset[str]:
    return frozenset(kernel_id(source) for source in {kernel.source for kernel in core_kernels(worker)})


def image_id(image: Image) -> str:
    return digest(image_mlir(image))
