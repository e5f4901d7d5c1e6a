"""Experts: each chosen weight gives the bits of its own matmul, and a new choice records nothing."""

import numpy as np
import pytest
from support.numerics import assert_identical

import iron
from iron import QuantizedWeight
from iron.operators import Experts

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def stack(count=5, n=96, k=320):
    return [QuantizedWeight.quantize(normal(n, k), "int4") for _ in range(count)], list(normal(count, n))


@pytest.mark.first(1)
@pytest.mark.parametrize(("activations", "rows"), [("int8", 1), ("int8", 11), ("bf16", 3), ("bf16", 21)])
def test_each_expert_is_its_matmul(activations, rows, place):
    op, (weights, biases), chosen = Experts(activations, **place), stack(), [4, 0, 4, 2, 1, 3]
    packed, x = op.repack(weights, biases), normal(6, rows, 320).astype("bfloat16")
    own, shared = op(x, packed, chosen), op(x[0], packed, np.array(chosen))
    for at, expert in enumerate(chosen):
        alone = op.matmul.repack(weights[expert], biases[expert])
        assert_identical(own[at], op.matmul(x[at], alone))
        assert_identical(shared[at], op.matmul(x[0], alone))


def test_int_arguments_choose_in_one_step_of_one_recording(place):
    op, traces = Experts("int8", **place), []
    packed, x = op.repack(*stack()), normal(1, 320).astype("bfloat16")

    @iron.Program
    def run(x, chosen):
        traces.append(chosen)
        return op(x, packed, chosen)

    for chosen in ((0, 1, 2), (4, 4, 1), (3, 0, 2)):
        assert op.check(run(x, chosen), x, packed, chosen).ok
    assert len(traces) == 1
    with pytest.raises(iron.IronError, match="no expert 5: the last is 4"):
        run(x, (0, 5, 1))


def test_only_the_chosen_weights_move():
    op = Experts("int8")
    packed, x = op.repack(*stack(8, 1024, 2048)), normal(1, 2048).astype("bfloat16")
    cost = op.cost(x, packed, (7, 2))
    assert 2 * packed[0].nbytes < cost.dram_bytes < 3 * packed[0].nbytes
    assert len([step for step in cost.steps if "gemv" in step.unit]) == 1


def test_bad_input_is_named():
    op, (weights, biases) = Experts(), stack(2)
    packed, x = op.repack(weights), normal(2, 320)
    for use, message in [
        (lambda: op(x, packed, []), "1 to 64 experts"),
        (lambda: op(x, packed, [-1]), "not be negative"),
        (lambda: op(x, packed, [0.5]), "each of chosen"),
        (lambda: op(x, packed, 1), "list of ints"),
        (lambda: op(normal(3, 2, 320), packed, [0, 1]), r"\[2, T, 320\]"),
        (lambda: op(x, packed[0], [0]), "op.repack"),
        (lambda: Experts("int8")(x, packed, [0]), "repack the weight"),
        (lambda: op.repack([]), "at least one"),
        (lambda: op.repack(weights, biases[:1]), "each of the 2 experts"),
        (lambda: op.repack([weights[0], normal(96, 320)]), "expert 1 is"),
    ]:
        with pytest.raises(iron.IronError, match=message):
            use()
