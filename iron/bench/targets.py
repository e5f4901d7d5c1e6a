"""Every target of the benchmarks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from iron.bench.llm.trials import DECODE, PREFILL, Trial
from iron.checkpoints import Checkpoint
from iron.llm.config import Config
from iron.operators import Attention, ConvertFP8, DequantI32, DequantMX, DequantWeight, Operator, QuantizeMX
from iron.operators.matmul.base import MatmulOperator, PackedMatmul

# Operators on `cpu`, at the default shape: the speed-up over torch, of all cases or of one.
SPEED_UPS: dict[str | tuple[str, str], float] = {
    "dequant_i32_bf16": 1.5,
    ("dequant_weight_bf16", "int4, groups of 128"): 4,
    "quantize_mx": 3,
    ("weight_only_matmul", "int4, groups of 128, 1 row"): 1,
    ("weight_only_matmul", "int4, groups of 128, 128 rows"): 0.8,
    **dict.fromkeys(("gemm_i8", "rms_norm", "glu", "rope", "add", "cast", "attention"), 1),
}
# The most seconds of an overhead.
SMALL_CALL, STEP, IMPORT, FIRST_CALL = 50e-6, 3e-6, 0.3, 10


def most_cycles(op: Operator, variant: Mapping[str, Any]) -> dict[str, float]:
    """Modelled, for each element and core of each NPU."""
    if isinstance(op, DequantI32):
        return {"npu1": 1.0, "npu2": 0.5}
    if isinstance(op, DequantWeight) and variant["scheme"] in ("int4", "int8"):
        return {"npu1": 0.25, "npu2": 0.15}
    if (
        isinstance(op, DequantMX)
        or (isinstance(op, QuantizeMX) and variant["dtype"] == "bf16")
        or (
            isinstance(op, ConvertFP8)
            and {variant["source"], op.dtype} in ({"e4m3", "bf16"}, {"e5m2", "bf16"})
        )
    ):
        return {"npu1": 0.8, "npu2": 0.6}
    return {"npu1": 0.25, "npu2": 0.12} if _is_int4_gemv(op, variant) else {}


def must_wait_for_dram(op: Operator, variant: Mapping[str, Any]) -> bool:
    """On npu2, even with its cycles doubled."""
    return not isinstance(op, MatmulOperator | Attention) or _is_int4_gemv(op, variant)


def _is_int4_gemv(op: Operator, variant: Mapping[str, Any]) -> bool:
    return isinstance(op, PackedMatmul) and variant["scheme"] == "int4" and variant["rows"] == 1


# Whole models. Their targets hold for these shapes, in these formats, and for no others.
START_UP, PEAK_MEMORY = "Start-up", "Peak memory"
LLAMA, SMOL = "Llama 3.2 1B", "SmolLM2-135M"
POSITIONS = 1024  # at which the modelled targets hold

# By hidden size, MLP width, layers and vocabulary; and by GGUF's general.file_type.
_SHAPES = {(2048, 8192, 16, 128256): LLAMA, (576, 1536, 30, 49152): SMOL}
_FILE_TYPES = {2: "Q4_0", 7: "Q8_0", 15: "Q4_K_M"}


class Subject(NamedTuple):
    shapes: str | None
    weights: str | None
    head: str | None = None  # if it is quantized anew
    kv: str = "bf16"


def _label(kind: str, count: int = 0) -> str:
    return (Trial(kind, count) if kind == PREFILL else Trial(kind, 1, count)).label


_EACH = {_label(DECODE): 1.0, _label(PREFILL, 256): 1.0, _label(PREFILL, 2048): 1.0, START_UP: 4.0}
_EACH_1B = _EACH | {PEAK_MEMORY: 1.25}
# Ours on `cpu` over llama.cpp's: at least so many times its tokens/s, and at most its time and memory.
RATIOS = {
    Subject(LLAMA, "Q4_0"): _EACH_1B | {_label(DECODE): 1.1, _label(DECODE, 4096): 1.0},
    Subject(LLAMA, "Q4_K_M"): _EACH_1B,
    Subject(LLAMA, "Q8_0"): _EACH_1B,
    Subject(SMOL, "Q4_0"): _EACH,
}

_DECODING = {
    Subject(LLAMA, "int4/128", "int4/128"): 75,
    Subject(LLAMA, "Q4_0"): 64,
    Subject(LLAMA, "Q4_0", "int4/32"): 70,
    Subject(LLAMA, "Q4_0", "int4/128"): 70,
    Subject(LLAMA, "Q4_K_M"): 61,
}
# Tokens/s, modelled for npu2.
RATES = {
    each: {_label(DECODE, POSITIONS): rate, _label(PREFILL, POSITIONS): 2400}
    for each, rate in _DECODING.items()
}


def subject(checkpoint: Checkpoint, config: Config, options: dict[str, Any]) -> Subject:
    """`options` are the keywords of `iron.llm.load`."""
    quantize, head = (
        options[name] and f"{options[name]}/{options['group_size']}" for name in ("quantize", "head")
    )
    stored = _FILE_TYPES.get(checkpoint.config.get("general.file_type", -1)) if checkpoint.gguf else None
    shapes = _SHAPES.get((config.hidden, config.intermediate, config.layers, config.vocabulary))
    return Subject(shapes, quantize or stored, head, options["kv"])
