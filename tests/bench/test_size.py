"""The estimate of program sizes: against Peano's real objects, and against what the units take it to be."""

from pathlib import Path

import pytest
from support.real_shapes import shaped

import iron.llm
from iron.backends.host.size import PROGRAM_BYTES, estimated_bytes, operations, program_bytes
from iron.dataflow import TARGETS, KernelSource
from iron.dataflow.patterns.wiring import Grid
from iron.operators import BlockFloatAttention, BlockFloatMatmul, DynamicInt8Matmul, WeightOnlyMatmul
from iron.operators.rows.unit import RowsUnit

LOOPS = KernelSource(Path(__file__).parent / "kernels" / "calibration.cc")

# The bytes that Peano 22 made of mlir-aie's kernels, beside our loop of the same work.
OBJECTS = [
    ("npu1", "add_bf16", 304),
    ("npu1", "multiply_bf16", 304),
    ("npu1", "matmul_int8", 880),
    ("npu1", "matmul_bf16", 1120),
    ("npu2", "add_bf16", 288),
    ("npu2", "narrow_f32", 384),
    ("npu2", "expand_uint4", 416),
    ("npu2", "matmul_int8", 736),
    ("npu2", "matmul_bf16", 928),
]


def test_the_estimate_is_near_peanos_objects_and_errs_on_the_large_side():
    ratios = [estimated_bytes(operations(LOOPS, npu)[loop], 1) / real for npu, loop, real in OBJECTS]
    assert min(ratios) > 0.85 and max(ratios) < 1.45
    assert 1 < sum(ratios) / len(ratios) < 1.2


@pytest.mark.extensive
@pytest.mark.parametrize("rows", [1, 9], ids=["gemv", "gemm"])
@pytest.mark.parametrize(
    ("options", "scheme", "npu"),
    [
        ((DynamicInt8Matmul, 32), "q4_k", "npu1"),
        ((DynamicInt8Matmul, 32), "q6_k", "npu2"),
        ((DynamicInt8Matmul,), "int4", "npu1"),
        ((BlockFloatMatmul,), "q5_k", "npu2"),
        ((WeightOnlyMatmul,), "fp8", "npu2"),
        ((WeightOnlyMatmul,), "bf16", "npu1"),
    ],
)
def test_the_matmuls_table_agrees_with_the_estimate(options, scheme, npu, rows):
    op = options[0](*options[1:], target=npu)
    x, packed = op.example((64, 256), scheme=scheme, rows=rows)
    unit = iron.Program(lambda x: op(x, packed)).plan(x).core_steps[-1].task.unit
    estimate = program_bytes(unit.image(Grid(npu, 1, 2)).workers[0], npu)
    assert 0.97 * estimate < unit.program_bytes < 1.35 * estimate  # It counts on staging and gathering.


@pytest.mark.extensive
@pytest.mark.parametrize("size", [64, 128])
def test_so_it_does_with_attention_as_a_guest(size):
    matmul, attention = BlockFloatMatmul(target="npu2"), BlockFloatAttention(target="npu2")
    x, packed = matmul.example((64, 256), scheme="q4_k", rows=16)
    inputs = attention.example((64, 256), tokens=16, head_size=size)
    steps = iron.Program(lambda: (matmul(x, packed), attention(*inputs))).plan().core_steps
    unit = steps[-2].task.unit.joined(steps[-1].task.unit)
    estimate = program_bytes(unit.image(Grid("npu2", 1, 2)).workers[0], "npu2")
    assert estimate < unit.program_bytes < 1.2 * estimate


@pytest.mark.extensive
@pytest.mark.parametrize("name", ["rms_norm", "glu", "rope", "cast", "quantize_i8"])
def test_the_row_routines_table_agrees_with_the_estimate(name):
    case = iron.operators.OPERATORS[name].cases[1]
    op = iron.operators.OPERATORS[name](**case.options, target="npu1")
    inputs = op.example((4, 256), **case.variant)
    unit = iron.Program(lambda: op(*inputs)).plan().core_steps[-1].task.unit
    estimate = program_bytes(unit.image(Grid("npu1", 1, 1)).workers[0], "npu1")
    assert 0.97 * estimate < unit.program_bytes < 1.25 * estimate


@pytest.mark.extensive
@pytest.mark.parametrize("npu", TARGETS)
def test_the_interpreter_fits_with_room_for_its_loops(npu):
    worker = RowsUnit(frozenset(), formulas=True).image(Grid(npu, 1, 1)).workers[1]
    assert program_bytes(worker, npu) + 20 * 190 <= PROGRAM_BYTES


@pytest.mark.extensive
@pytest.mark.parametrize("npu", TARGETS)
def test_every_core_of_a_model_fits(npu, tmp_path):
    model = iron.llm.load(shaped("Llama 3.2 1B", tmp_path / "model.gguf"), backend="cpu", target=npu)
    for design in model.designs():
        for worker in design.image.workers:
            assert program_bytes(worker, npu) <= PROGRAM_BYTES, (design.image.name, worker.tile)
