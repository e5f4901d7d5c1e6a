"""Small jobs with known answers, for the NPU back end over the stand-ins."""

import numpy as np
from support.host_designs import OBJECT, WORDS, kernel, run_design, words

from iron.backends import get_backend
from iron.dataflow.patterns.stream import Stream, stream_design
from iron.dataflow.patterns.wiring import Grid
from iron.errors import DeviceError


def sums(rounds=1, target="npu2", columns=1, channels=1):
    """Buffers a, b, a + b + 1 and a - b. Each grid is an image of its own."""
    stream = Stream(kernel("sum_and_difference"), (OBJECT,) * 2, (OBJECT,) * 2)
    return stream_design(stream, Grid(target, columns, channels), rounds)


def distinct_images(count, target):
    grids = [(columns, channels) for channels in (1, 2) for columns in range(1, 5 if target == "npu1" else 9)]
    return [sums(1, target, *grid) for grid in grids[:count]]


def is_right(design, seed=0, b=None):
    """Run `sums` on the NPU. `b` may be a Resident."""
    count = design.sequence.arguments[0] // OBJECT * WORDS
    a, second = words(2, count, seed=seed)
    if b is not None:
        second = np.pad(b.data, (0, count - b.data.size))
    results = np.zeros((2, count), np.uint32)
    run_design(get_backend("npu"), design, [a, second if b is None else b, *results])
    return np.array_equal(results, [a + second + 1, a - second])


def trial_of(design):
    def trial():
        if not is_right(design):
            raise DeviceError("the sums differ from the reference")

    return trial
