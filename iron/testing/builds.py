"""What the points of a sweep need built."""

from collections.abc import Sequence
from dataclasses import dataclass

from iron.backends.npu.build import is_built
from iron.dataflow import Image, image_mlir, kernel_sources
from iron.errors import IronError
from iron.testing.point import Point


@dataclass(frozen=True)
class Builds:
    """A build is an xclbin on `npu`, and a kernel's library on the host, where `cached` is not known."""

    points: int
    images: int
    kernels: int
    builds: int
    cached: int | None


def count_builds(points: Sequence[Point], backend: str) -> Builds:
    """Without building anything. A point that cannot be laid out needs nothing."""
    images: dict[str, Image] = {}
    for image in dict.fromkeys(image for point in points for image in _images(point)):
        images[image_mlir(image)] = image
    kernels = len({source for image in images.values() for source in kernel_sources(image)})
    if backend != "npu":
        return Builds(len(points), len(images), kernels, kernels, None)
    cached = sum(map(is_built, images.values()))
    return Builds(len(points), len(images), kernels, len(images) - cached, cached)


def _images(point: Point) -> list[Image]:
    try:
        op, inputs = point.example()
        return [design.image for design in op.designs(*inputs)]
    except IronError:
        return []
