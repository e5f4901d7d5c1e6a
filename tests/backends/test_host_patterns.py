"""cpu and sim run the patterns as NumPy says they should. The matmuls' tests cover theirs."""

import numpy as np
import pytest
from support.host_designs import OBJECT, WORDS, kernel, run_design, words

from iron.backends.base import Resident
from iron.backends.host import CpuBackend, SimBackend
from iron.dataflow.patterns.stream import Stream, stream_design
from iron.dataflow.patterns.wiring import Grid

GUARD = 0xA5
GRIDS = [Grid("npu2", 1, 1), Grid("npu2", 3, 2), Grid("npu2", 8, 2)]


@pytest.fixture(scope="module", params=[CpuBackend, SimBackend])
def host(request):
    return request.param()


def clip(array, fraction):
    """The first bytes of the array, at an odd address. The array itself is zeroed after them."""
    flat = array.reshape(-1).view(np.uint8)
    count = int(flat.size * fraction)
    flat[count:] = 0
    return np.concatenate([np.zeros(1, np.uint8), flat[:count]])[1:]


def assert_outputs(host, design, inputs, expected, fractions):
    wanted = [clip(array.copy(), fraction) for array, fraction in zip(expected, fractions, strict=True)]
    blocks = [np.full(array.nbytes + 1, GUARD, np.uint8) for array in expected]
    outputs = [block[1 : 1 + want.size] for block, want in zip(blocks, wanted, strict=True)]
    run_design(host, design, [*inputs, *outputs])
    for block, output, want in zip(blocks, outputs, wanted, strict=True):
        np.testing.assert_array_equal(output, want)
        assert block[0] == GUARD and (block[1 + want.size :] == GUARD).all()


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("rounds", [1, 7, 300])
@pytest.mark.parametrize(
    "fractions",
    [(1, 1, 1, 1), (0.41, 0.41, 0.41, 0.41), (0.13, 0, 0.97, 0.3), (1, 0.77, 0, 0.02), (0, 0, 0, 0)],
)
def test_stream(host, grid, rounds, fractions):
    design = stream_design(Stream(kernel("sum_and_difference"), (OBJECT,) * 2, (OBJECT,) * 2), grid, rounds)
    a, b = words(2, grid.cores * rounds * WORDS)
    inputs = [clip(a, fractions[0]), Resident(clip(b, fractions[1]))]
    assert_outputs(host, design, inputs, [a + b + 1, a - b], fractions[2:])
