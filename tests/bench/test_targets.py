"""The modelled targets. Counts are deterministic, so a kernel that gets slower fails here."""

from functools import cache

import pytest

from iron.bench import SHAPE, llama, modelled
from iron.bench.counts import busiest, sample_counts, slot_cycles
from iron.dataflow import TARGETS
from iron.operators import OPERATORS, Attention, DynamicInt8Matmul, WeightOnlyMatmul
from iron.operators.matmul.base import MatmulOperator

CASES = {(name, case.label): case for name in OPERATORS for case in modelled.cases(name)}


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
STREAMING = [key for key in CASES if not issubclass(OPERATORS[key[0]], MatmulOperator | Attention)]

# A miss that is mended fails its test until it is taken out.
F16 = "the chip has no f16, so each value is decoded in integer lanes"
ONE_CORE = "by up to a third: the rows unit has one core a column, and copies each object"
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
}


def guard(key, *more):
    marks = [pytest.mark.xfail(reason=KNOWN_MISSES[key], strict=True)] if key in KNOWN_MISSES else []
    return pytest.param(*key, *more, marks=marks)


@cache
def model(name, label, npu):
    return modelled.model(name, CASES[name, label], npu, SHAPE)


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
    result = model(name, label, npu)
    assert 0 < result.cycles <= most, result.slots
    assert (result.cycles_goal, result.cycles_met) == (most, True)


@pytest.mark.parametrize(("name", "label"), [guard(key) for key in STREAMING + INT4_GEMV])
@pytest.mark.first(2)
def test_dram_still_limits_npu2_with_the_cycles_doubled(name, label):
    result = model(name, label, "npu2")
    assert result.doubled.limit == "DRAM", (result.doubled.parts, result.slots)
    assert result.dram_limited_met


@pytest.mark.parametrize("npu", TARGETS)
def test_the_multiplier_is_the_busiest_slot_of_the_int8_gemm(npu):
    op = DynamicInt8Matmul(backend="sim", target=npu)
    run = sample_counts(op, {"scheme": "int8", "group_size": -1, "rows": 128})
    inner = [k for core in run.cores.values() for name, k in core.kernels.items() if "int8_gemm" in name]
    assert busiest(slot_cycles(inner)) == ["V"]


@pytest.mark.parametrize("kind", [WeightOnlyMatmul, DynamicInt8Matmul])
def test_decoding_llama_switches_no_image(kind):
    token = llama.token(kind, 128, "npu2")
    assert (token.image_switches, token.dispatches) == (0, 1)
    weights = 1_235_814_400 - 33 * 2048  # the model's parameters, less its norms
    assert weights / 2 < token.dram_bytes < 1.15 * weights / 2
    assert token.dram_bytes / 55e9 < token.seconds
