"""Checks that aiecc encodes instructions as we do, since the NPU gets ours beside its image."""

import numpy as np

from iron.dataflow import Design, Image, Instruction, RuntimeSequence, Transfer, Wait, encode
from iron.dataflow.device import MAX_HOST_BUFFERS
from iron.dataflow.patterns.script import numbered
from iron.dataflow.query import shim_channels
from iron.errors import BuildError

_BYTES = 1 << 20


class EncodingError(BuildError):
    """This aiecc's instruction stream differs from ours, so no image of its own can be run safely."""


def probe(image: Image) -> Design:
    """Make a sequence that uses each shim channel and each field of a descriptor. It is never run."""
    channels = shim_channels(image)
    steps: list[Instruction] = []
    fifos = [fifo for fifo in image.fifos if fifo.name in channels]
    for i, fifo in enumerate(fifos):
        argument, is_output = i % MAX_HOST_BUFFERS, not channels[fifo.name].from_host
        steps.append(Transfer(fifo, argument, 64 * i, 256, 0, repeat=2, token=is_output))
        steps.append(Transfer(fifo, argument, 4, 64, 0, 2, True, ((3, 128), (5, 1024)), 8192))
    steps += [Wait(step.fifo) for step in steps if isinstance(step, Transfer) and step.token]
    return Design(image, RuntimeSequence((_BYTES,) * MAX_HOST_BUFFERS, tuple(numbered(steps))))


def compare(design: Design, theirs: bytes, toolchain: str) -> None:
    if (ours := encode(design)) == theirs:
        return
    a, b = (np.frombuffer(data, "<u4", min(len(ours), len(theirs)) // 4) for data in (ours, theirs))
    where = [f"word {i} is {b[i]:#x}, not {a[i]:#x}" for i in np.flatnonzero(a != b)[:3]]
    raise EncodingError(
        f"the aiecc of {toolchain} encodes instructions differently from this library, so "
        f"{design.image.name} cannot be run safely: it wrote {len(theirs):,} bytes for our {len(ours):,}"
        f"{''.join(f'; {each}' for each in where)}. Install the mlir-aie that `iron doctor` names, and "
        "please report this."
    )
