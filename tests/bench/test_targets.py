"""The modelled targets. Counts are deterministic, so a kernel that gets slower fails here."""

import pytest
from support.slots import busiest, slot_cycles

from iron.backends.host import profile
from iron.dataflow import TARGETS
from iron.operators import OPERATORS, Attention, Case, DynamicInt8Matmul, GatedDeltaRule, TopK
from iron.operators.matmul.base import MatmulOperator

CASES = {(name, case.label): case for name, operator in OPERATORS.items() for case in operator.cases}
# These cases have a target, but the registry lacks them.
for name, case in [
    ("quantize_mx", Case("e5m2", {"element": "e5m2"})),
    ("quantize_mx", Case("e2m1", {"element": "e2m1"})),
    ("convert_fp8", Case("bf16 to e5m2", {"dtype": "e5m2"})),
    ("convert_fp8", Case("e5m2 to bf16", {"dtype": "bf16"}, {"source": "e5m2"})),
    ("dynamic_int8_matmul", Case("int4 GEMV, groups of 32", variant={"group_size": 32})),
]:
    CASES[name, case.label] = case


def select(name, wanted=lambda label: True):
    found = [key for key in CASES if key[0] == name and wanted(key[1])]
    assert found, name
    return found


INT4_GEMV = [
    key
    for name in ("weight_only_matmul", "dynamic_int8_matmul")
    for key in select(name, lambda label: label.startswith("int4 GEMV"))
]
MINIFLOAT = [
    *select("quantize_mx", lambda label: " from f" not in label),
    *select("dequant_mx_bf16"),
    *select("convert_fp8", lambda label: "bf16" in label),
]
# The cases, and their most cycles per element and core on npu1 and npu2.
CYCLES = [
    (select("dequant_i32_bf16"), 1.0, 0.5),
    (select("dequant_weight_bf16", lambda label: label.startswith("int")), 0.25, 0.15),
    (MINIFLOAT, 0.8, 0.6),
    (INT4_GEMV, 0.25, 0.12),
]
# These do work for each value that grows with the shape or an option, so DRAM is no target for them.
HEAVY = MatmulOperator | Attention | GatedDeltaRule | TopK
STREAMING = [key for key in CASES if not issubclass(OPERATORS[key[0]], HEAVY)]

# A miss that is mended fails its test until it is taken out.
F16 = "the chip has no f16, so each value is decoded in integer lanes"
ONE_CORE = "by up to a third: the rows unit has one core a column, and copies each object"
FORMULA = "it is a formula, whose interpreter has one core a column and works in f32"
KNOWN_MISSES = {
    ("dequant_weight_bf16", "int4, groups of 32", "npu2"): "each vector broadcasts its scale and zero point",
    ("dequant_weight_bf16", "q2_k"): "by 0.05%: groups of 16 have two levels of scales and offsets",
    ("quantize_i8", "f16, groups of 32"): F16,
    ("rms_norm", "f16"): F16,
    ("glu", "silu, f16"): F16,
    ("rope", "heads of 80, f16"): F16,
    ("quantize_i8", "bf16, groups of 32"): ONE_CORE,
    ("quantize_i8", "f32, groups of 32"): ONE_CORE,
    ("glu", "gelu"): ONE_CORE,
    ("rope", "24 of 32"): ONE_CORE,
    ("cast", "bf16 to e4m3"): ONE_CORE,
    ("cast", "f32 to bf16"): ONE_CORE,
    ("gelu", "erf"): "by 70%: a rational function, on one core a column",
    ("gelu", "tanh, f32"): ONE_CORE,
    ("causal_conv1d", "4 taps, SiLU"): FORMULA,
    ("layer_norm", "bf16"): FORMULA,
    ("layer_norm", "f16, with no bias"): FORMULA,
    ("softmax", "bf16"): FORMULA,
    ("softmax", "f32"): FORMULA,
    ("softmax", "f16"): FORMULA,
}


def guard(key, *more):
    marks = [pytest.mark.xfail(reason=KNOWN_MISSES[key], strict=True)] if key in KNOWN_MISSES else []
    return pytest.param(*key, *more, marks=marks)


def kernels_run(op, inputs):
    with profile() as runs:
        op(*inputs)
    return [each for run in runs for core in run.cores.values() for each in core.kernels.items()]


@pytest.mark.parametrize(
    ("name", "label", "npu", "most"),
    [
        guard((*key, npu), most)
        for keys, *limits in CYCLES
        for key in keys
        for npu, most in zip(("npu1", "npu2"), limits, strict=True)
    ],
)
@pytest.mark.first(4)
def test_cycles_per_element(name, label, npu, most):
    """One column does its share of 4096x4096 on npu2. A matmul's elements are multiply-adds."""
    case = CASES[name, label]
    op = OPERATORS[name](**case.options, backend="sim", target=npu, num_aie_columns=1)
    inputs = op.example((512, 4096), **case.variant)
    kernels = [counts for _, counts in kernels_run(op, inputs)]
    cycles = sum(kernel.cycles for kernel in kernels) / op.elements(*inputs)
    assert 0 < cycles <= most, slot_cycles(kernels)


@pytest.mark.parametrize(("name", "label"), [guard(key) for key in STREAMING + INT4_GEMV])
@pytest.mark.first(2)
@pytest.mark.spread(24)
def test_npu2_waits_for_dram(name, label):
    case = CASES[name, label]
    op = OPERATORS[name](**case.options, backend="cpu", target="npu2")
    cost = op.cost(*op.example((4096, 4096), **case.variant))
    assert max(cost.steps, key=lambda step: step.seconds).limit == "DRAM", str(cost)


@pytest.mark.parametrize("npu", TARGETS)
def test_the_multiplier_is_the_busiest_slot_of_the_int8_gemm(npu):
    op = DynamicInt8Matmul(backend="sim", target=npu)
    inputs = op.example((1024, 256), scheme="int8", group_size=-1, rows=128)
    assert busiest(counts for name, counts in kernels_run(op, inputs) if "int8_gemm" in name) == ["V"]
