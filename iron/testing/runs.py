"""Building the points of a sweep, and running them where a crash or a hang costs only its own row."""

import time
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass

from iron.backends import npu_backend
from iron.backends.cache import stop_compilers
from iron.backends.npu import MissingBuildError
from iron.backends.parallel import build_all
from iron.bench.child import ChildError, ChildProcess, describe_error
from iron.dataflow import Image, image_mlir, kernel_sources
from iron.errors import IronError
from iron.testing.point import Point, Result
from iron.testing.report import Machine, describe

_OPENING_SECONDS = 60


@dataclass(frozen=True)
class BuildCount:
    """A build is an xclbin on `npu`, and a kernel's library on the host, where `cached` is not known."""

    points: int
    images: int
    kernels: int
    builds: int
    cached: int | None


def count_builds(points: Sequence[Point], backend: str) -> BuildCount:
    """Count what the points need, without building it. A point that cannot be laid out needs nothing."""
    needed = dict.fromkeys(image for point in points for image in _images(point))
    images = {image_mlir(image): image for image in needed}.values()
    kernels = len({source for image in images for source in kernel_sources(image)})
    if backend != "npu":
        return BuildCount(len(points), len(images), kernels, builds=kernels, cached=None)
    cached = len([image for image in images if npu_backend().find_build(image)])
    return BuildCount(len(points), len(images), kernels, builds=len(images) - cached, cached=cached)


def _images(point: Point) -> list[Image]:
    try:
        op, inputs = point.example()
        return [design.image for design in op.designs(*inputs)]
    except IronError:
        return []


def describe_from_child(backend: str, target: str) -> Machine:
    """Describe the machine without opening the NPU in this process, from which `run_points` will fork."""
    with ChildProcess(describe, _OPENING_SECONDS) as child:
        return child(backend, target)


def build_points(
    points: Sequence[Point],
    progress: Callable[[int, int], None],
    jobs: int | None = None,
    timeout: float | None = None,
) -> dict[Point, str]:
    """Build all that the points need, so that no compiler runs while they are timed. Return what failed."""
    faults: dict[Point, str] = {}

    def build(group: list[Point]) -> None:
        for index, point in enumerate(group):
            start = time.monotonic()
            try:
                op, inputs = point.example()
                op.compile(*inputs)
            except MissingBuildError:
                continue  # The run raises it again, with the command that builds it.
            except Exception as error:
                if timeout and time.monotonic() - start >= timeout:
                    for unbuilt in group[index:]:
                        faults[unbuilt] = f"its build hung: not done after {timeout:g} s"
                    return
                faults[point] = describe_error(error)

    # The sizes of one image go to one job, so that no other waits for it.
    by_image = defaultdict(list)
    for point in points:
        by_image[point.operator, point.case.label, point.columns, point.channels].append(point)
    build_all(build, list(by_image.values()), progress, jobs, timeout)
    return faults


def run_points(
    points: Sequence[Point], faults: Mapping[Point, str], repeats: int, timeout: float
) -> Generator[Result, None, None]:
    """Run each point in a child process. `faults` are those that `build_points` found."""
    with ChildProcess(lambda index: points[index].run(repeats), timeout, clean_up=stop_compilers) as child:
        for index, point in enumerate(points):
            if point in faults:
                yield point.failed(faults[point])
                continue
            try:
                yield child(index)
            except ChildError as error:
                yield point.failed(str(error))
