"""Operators whose steps are more than a stream, beside others and on the stand-in NPU."""

import numpy as np
import pytest
from support.numerics import BF16, F32, assert_identical, normal, random_bits

import iron
from iron.operators import CombineBackwardMX, DequantI32, QuantizeI8, RMSNorm
from iron.operators.combine_backward_mx import op as combine


@pytest.mark.parametrize("width", [576, pytest.param(4128, marks=pytest.mark.extensive)])
def test_fresh_row_scales_reach_a_norm_with_no_host_step(width, anywhere):
    quantize, dequantize, norm = QuantizeI8(**anywhere), DequantI32(-1, **anywhere), RMSNorm(**anywhere)
    columns, gamma = normal(width, F32, 1), normal(width, BF16, 2)

    def chain(x, acc):
        return norm(dequantize(acc, quantize(x)[1], columns), gamma)

    program, inputs = iron.Program(chain), (normal((5, 256), BF16), random_bits((5, width), np.int32))
    assert_identical(program(*inputs), chain(*inputs))
    assert (program.cost(*inputs).host_steps, program.cost(*inputs).dispatches) == (0, 1)


def test_combining_in_pieces_leaves_the_neighbours_of_its_results(anywhere, monkeypatch):
    monkeypatch.setattr(combine, "_PIECE", 1 << 14)
    op = CombineBackwardMX(num_aie_columns=1, **anywhere)
    inputs = op.example((67, 700))
    expected = op(*inputs)
    assert op.check(expected, *inputs).ok
    wholes = [iron.Array(np.concatenate([part, part])) for part in expected]
    op(*inputs, out=tuple(whole[1:68] for whole in wholes))
    for whole, part in zip(wholes, expected, strict=True):
        assert_identical(whole.numpy(), np.concatenate([part[:1], part, part[1:]]))
