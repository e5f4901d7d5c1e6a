"""What `iron bench` times, and against whom."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from iron.bench.timing import Thunk
from iron.formats import QuantizedWeight
from iron.operators import OPERATORS, Case, Operator
from iron.operators.common.arrays import sample
from iron.operators.common.sample_weights import sample_weight
from iron.operators.matmul.base import PackedMatmul

TORCH, TORCHAO, LLAMA_CPP = "torch", "torchao", "llama.cpp"


@dataclass(frozen=True)
class TimedCall:
    """One call of ours. Peers get `plain`: the same inputs, but with the weight as it was before `repack`."""

    op: Operator
    inputs: tuple[Any, ...]
    plain: tuple[Any, ...]

    def __call__(self) -> Any:
        return self.op(*self.inputs)


# A peer names each way that its library has to do a job. The fastest stands for the library.
Peer = Callable[[TimedCall], Mapping[str, Thunk]]


@dataclass(frozen=True)
class Workload:
    operator: str
    case: Case
    # For each library, this names the function in its module of peers.
    peers: Mapping[str, str] = field(default_factory=dict)

    def job(self, shape: tuple[int, int], backend: str = "cpu") -> TimedCall:
        op = OPERATORS[self.operator](**self.case.options, backend=backend)
        if isinstance(op, PackedMatmul) and self.peers:
            variant = self.case.variant
            x = sample((variant["rows"], shape[1]), variant["dtype"], 1)
            weight = _centred_int4(shape, variant["group_size"])
            return TimedCall(op, (x, op.repack(weight)), (x, weight))
        inputs = op.example(shape, **self.case.variant)
        return TimedCall(op, inputs, inputs)


def _centred_int4(shape: tuple[int, int], group_size: int) -> QuantizedWeight:
    """Q4_0 has no zero point but 8. Our kernels read and subtract theirs whatever they are."""
    weight = sample_weight(shape, 0, "int4", group_size)
    zeros = np.full(weight.scales.shape, 8, np.uint8)
    return QuantizedWeight(shape, "int4", weight.codes, weight.scales, zeros, group_size)


def _int4_matmul(rows: int, group_size: int, dtype: str) -> Case:
    label = f"int4, groups of {group_size}, {rows} {'row' if rows == 1 else 'rows'}"
    return Case(label, variant={"rows": rows, "group_size": group_size, "dtype": dtype})


_LLAMA_HEADS = {"heads": 32, "kv_heads": 8, "head_size": 64}
_COMPARED = (
    Workload("dequant_i32_bf16", Case("groups of 32"), {TORCH: "dequant_i32"}),
    Workload("unpack_int", Case("uint4"), {TORCH: "unpack_uint4"}),
    Workload("dequant_weight_bf16", Case("int4, groups of 128"), {TORCH: "dequant_int4"}),
    Workload(
        "dequant_weight_bf16",
        Case("int8, per row", variant={"scheme": "int8", "group_size": -1, "scales": "f32"}),
        {TORCH: "dequant_int8"},
    ),
    Workload("quantize_mx", Case("bf16 to e4m3"), {TORCH: "quantize_mx", TORCHAO: "torchao_quantize_mx"}),
    Workload("dequant_mx_bf16", Case("e4m3"), {TORCH: "dequant_mx"}),
    Workload("convert_fp8", Case("bf16 to e4m3", {"dtype": "e4m3"}), {TORCH: "to_e4m3"}),
    Workload(
        "convert_fp8", Case("e4m3 to bf16", {"dtype": "bf16"}, {"source": "e4m3"}), {TORCH: "from_e4m3"}
    ),
    Workload("quantize_i8", Case("bf16"), {TORCH: "quantize_i8"}),
    Workload("quantize_i8", Case("bf16, groups of 32", {"group_size": 32}), {TORCH: "quantize_groups"}),
    Workload("rms_norm", Case("bf16"), {TORCH: "rms_norm"}),
    Workload("rms_norm", Case("with a residual", variant={"residual": "f32"}), {TORCH: "add_rms_norm"}),
    Workload("glu", Case("silu"), {TORCH: "silu_glu"}),
    Workload("glu", Case("gelu", {"activation": "gelu"}), {TORCH: "gelu_glu"}),
    Workload("rope", Case("heads of 64"), {TORCH: "rope"}),
    Workload("add", Case("bf16"), {TORCH: "add"}),
    Workload("cast", Case("bf16 to e4m3", {"dtype": "e4m3"}), {TORCH: "to_e4m3"}),
    Workload("gemm_i8", Case("128 rows"), {TORCH: "gemm_i8"}),
    Workload("weight_only_matmul", _int4_matmul(1, 128, "bf16"), {TORCH: "int4_matmul"}),
    Workload("weight_only_matmul", _int4_matmul(128, 128, "bf16"), {TORCH: "int4_matmul"}),
    *(
        Workload("dynamic_int8_matmul", _int4_matmul(rows, group_size, "f32"), {LLAMA_CPP: "q4_0_matmul"})
        for rows in (1, 128)
        for group_size in (32, 128)
    ),
    *(
        Workload("attention", Case(label, variant=_LLAMA_HEADS | {"tokens": tokens}), {TORCH: "attention"})
        for label, tokens in (("one token", 1), ("32 tokens", 32))
    ),
)


def workloads(name: str) -> list[Workload]:
    """An operator that has no peer is timed alone, on its default case."""
    compared = [each for each in _COMPARED if each.operator == name]
    return compared or [Workload(name, OPERATORS[name].cases[0])]
