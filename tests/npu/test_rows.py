"""The row operators, joined in one unit, on the fake chip."""

import warnings

import numpy as np
import pytest
from support.numerics import BF16, E4M3, F32, assert_identical, normal

import iron
from iron.formats import QuantizedWeight
from iron.operators import GLU, Cast, DynamicInt8Matmul, RMSNorm, RoPE


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_program_passes_its_trials_and_writes_only_its_part_of_a_cache(tokens, machine, tools):
    machine.plug_in("npu1")
    x, residual, weight = normal((tokens, 1152), BF16), normal((tokens, 576), F32), normal(576, F32)
    cos, sin = normal((2, tokens, 32))

    def run(backend):
        on = {"backend": backend, "target": "npu1"}
        norm, glu, rope, cast = RMSNorm(**on), GLU(**on), RoPE(**on), Cast("e4m3", **on)
        cache = iron.Array(normal((50, 3, 64), E4M3))

        @iron.Program
        def function(x, residual, position):
            y, total = norm(glu(x[:, :576], x[:, 576:]), weight, residual)
            keys = rope(y[:, 384:].reshape(tokens, 3, 64), cos, sin)
            cast(keys, 0.1, out=cache[position : position + tokens])
            return total

        return np.asarray(function(x, residual, 7)), cache.numpy()

    with warnings.catch_warnings(action="error", category=iron.errors.IronWarning):
        assert_identical(run("npu"), run("sim"))


def test_the_trials_reach_the_routine_that_ends_a_short_row():
    op, weight = DynamicInt8Matmul(32), QuantizedWeight.quantize(normal((64, 144)), "int8")
    inputs = normal((1, 144), BF16), op.repack(weight)
    assert "rows_trim" in op.mlir(*inputs) and op.cost(*inputs).host_steps == 0
    assert any("rows_trim" in op.mlir(*trial.inputs) for trial in op.trials(*inputs))
