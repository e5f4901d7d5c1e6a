"""A program is not modelled as slower than its steps are as two programs."""

import numpy as np
import pytest
from support.numerics import BF16, assert_identical, normal

from iron import Program, QuantizedWeight
from iron.operators import DequantMX, DynamicInt8Matmul, QuantizeMX, RMSNorm, Softmax, WeightOnlyMatmul
from iron.program import separate

SWITCHES = 2 * 2.67e-3


def pieces(kind, width=1024, **place):
    """Give many matmuls, and two small steps."""
    place = {"backend": "cpu", "target": "npu1"} | place
    weight, gamma = QuantizedWeight.quantize(normal((width, width), BF16) / 30, "int4"), np.ones(width, BF16)
    matmul = DynamicInt8Matmul(32, **place) if kind == "int8" else WeightOnlyMatmul(**place)
    packed, norm = matmul.repack(weight), RMSNorm(**place)
    quantize, dequantize = QuantizeMX(**place), DequantMX(**place)

    def layers(x):
        for _ in range(8):
            x = matmul(norm(x, gamma) if kind == "int8" else x, packed)
        return x

    return layers, (lambda x: dequantize(*quantize(x))) if kind == "int8" else Softmax(**place)


@pytest.mark.first(1)
@pytest.mark.parametrize(
    "order", ["layers small", "small layers", "layers small layers", "small layers small"]
)
@pytest.mark.parametrize("kind", ["int8", "bf16"])
def test_small_steps_go_apart_only_where_that_is_faster(kind, order):
    named = dict(zip(["layers", "small"], pieces(kind), strict=True))
    functions = [named[name] for name in order.split()]

    def whole(x):
        for function in functions:
            x = function(x)
        return x

    program, few, many = Program(whole), np.ones((16, 1024), BF16), np.ones((2048, 1024), BF16)
    apart = (
        sum(Program(function).cost(many).seconds for function in functions) + (len(functions) - 1) * SWITCHES
    )
    assert program.cost(many).image_switches > 0
    assert program.cost(many).seconds <= apart
    assert (program.cost(few).dispatches, program.cost(few).image_switches) == (1, 0)
    held = {design.image for design in program.all_designs(few)}
    assert {design.image for design in program.designs(many)} <= held
    assert len(held) <= 6


@pytest.mark.extensive
def test_every_way_to_part_a_program_gives_the_same_result(monkeypatch):
    layers, small = pieces("int8", 128, backend="sim")
    x = normal((16, 128), BF16)
    expected = Program(lambda x: small(layers(x)))(x)
    monkeypatch.setattr(separate, "_fastest", lambda plan: separate._ways(plan)[0])
    parted = Program(lambda x: small(layers(x)))
    assert_identical(parted(x), expected)
    assert parted.cost(x).image_switches == 2


def test_one_operator_is_never_parted():
    op = DynamicInt8Matmul(32, target="npu1")
    plan = Program(op).plan(*op.example((2048, 2048), rows=2048))
    assert len(plan.core_steps) == 2
    assert separate.separations(plan) == [plan]


@pytest.mark.extensive
def test_each_unit_gets_an_image_where_the_steps_are_long_enough():
    layers, _ = pieces("int8", 4096)
    program, few, many = Program(layers), np.ones((64, 4096), BF16), np.ones((2048, 4096), BF16)
    assert {step.unit for step in program.cost(few).steps} == {"rows, 1 core", "int8_gemm, 12 cores"}
    assert {step.unit for step in program.cost(many).steps} == {"rows, 4 cores", "int8_gemm, 16 cores"}
    assert {design.image for design in program.designs(many)} <= {d.image for d in program.all_designs(few)}
