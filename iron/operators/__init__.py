"""The operators. The tests, the CLI, the self-test and the benchmark all find them in `OPERATORS`."""

import functools
import warnings
from typing import TYPE_CHECKING

from iron.errors import IronWarning
from iron.operators.add.op import Add
from iron.operators.attention.op import Attention
from iron.operators.block_float_attention.op import BlockFloatAttention
from iron.operators.block_float_matmul.op import BlockFloatMatmul
from iron.operators.cast.op import Cast
from iron.operators.causal_conv1d.op import CausalConv1d
from iron.operators.combine.op import Combine
from iron.operators.combine_backward_mx.op import CombineBackwardMX
from iron.operators.common.accuracy import Verdict
from iron.operators.common.base import Case, Operator
from iron.operators.common.trials import Trial
from iron.operators.convert_fp8.op import ConvertFP8
from iron.operators.dequant_bfp_bf16.op import DequantBFP
from iron.operators.dequant_i32_bf16.op import DequantI32
from iron.operators.dequant_mx_bf16.op import DequantMX
from iron.operators.dequant_weight_bf16.op import DequantWeight
from iron.operators.dynamic_int8_matmul.op import DynamicInt8Matmul
from iron.operators.experts.op import Experts
from iron.operators.experts.packed import PackedExperts
from iron.operators.formula import fuse as fuse  # Importing it adds the pass.
from iron.operators.gated_delta_rule.op import GatedDeltaRule
from iron.operators.gelu.op import GELU
from iron.operators.gemm_i8.op import GemmI8
from iron.operators.glu.op import GLU
from iron.operators.layer_norm.op import LayerNorm
from iron.operators.matmul.packed import PackedWeight
from iron.operators.quantize_bfp.op import QuantizeBFP
from iron.operators.quantize_i8.op import QuantizeI8
from iron.operators.quantize_mx.op import QuantizeMX
from iron.operators.rms_norm.op import RMSNorm
from iron.operators.rope.op import RoPE
from iron.operators.rows.elementwise import elementwise
from iron.operators.rows.task import RowsOperator
from iron.operators.softmax.op import Softmax
from iron.operators.top_k.op import TopK
from iron.operators.unpack_int.op import UnpackInt
from iron.operators.weight_only_matmul.op import WeightOnlyMatmul

_REGISTERED: tuple[type[Operator], ...] = (
    DequantI32,
    UnpackInt,
    DequantWeight,
    QuantizeMX,
    DequantMX,
    QuantizeBFP,
    DequantBFP,
    ConvertFP8,
    Combine,
    CombineBackwardMX,
    QuantizeI8,
    GemmI8,
    WeightOnlyMatmul,
    DynamicInt8Matmul,
    BlockFloatMatmul,
    Experts,
    Attention,
    BlockFloatAttention,
    GatedDeltaRule,
    CausalConv1d,
    TopK,
    RMSNorm,
    GLU,
    RoPE,
    Add,
    Cast,
    GELU,
    LayerNorm,
    Softmax,
)


@functools.cache
def _registry() -> dict[str, type[Operator]]:
    registry = {operator.name: operator for operator in _REGISTERED}
    _add_installed(registry)
    return registry


def _add_installed(registry: dict[str, type[Operator]]) -> None:
    """Add other packages' operators. A broken one is left out with a warning, and spares the others."""
    from importlib.metadata import entry_points  # It is slow to import.

    for point in entry_points(group="iron.operators"):
        try:
            operator = point.load()
            if not (isinstance(operator, type) and issubclass(operator, Operator)):
                raise TypeError("it is no subclass of iron.operators.Operator")
            if registry.setdefault(operator.name, operator) is not operator:
                raise ValueError(f"another operator has the name {operator.name!r}")
        except Exception as error:
            message = f"the operator {point.value} is left out: {type(error).__name__}: {error}"
            warnings.warn(message, IronWarning, stacklevel=2)


if TYPE_CHECKING:
    OPERATORS: dict[str, type[Operator]]
else:

    def __getattr__(name: str) -> object:
        # Made on first use, since other packages' operators import this module, and finding them takes time.
        if name == "OPERATORS":
            return _registry()
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def find_operator(name: str) -> type[Operator] | None:
    """Look an operator up by registry name or class name, in any case."""
    wanted = name.lower().replace("-", "_")
    return next((each for each in _registry().values() if wanted in (each.name, each.__name__.lower())), None)


__all__ = [
    "GELU",
    "GLU",
    "OPERATORS",
    "Add",
    "Attention",
    "BlockFloatAttention",
    "BlockFloatMatmul",
    "Case",
    "Cast",
    "CausalConv1d",
    "Combine",
    "CombineBackwardMX",
    "ConvertFP8",
    "DequantBFP",
    "DequantI32",
    "DequantMX",
    "DequantWeight",
    "DynamicInt8Matmul",
    "Experts",
    "GatedDeltaRule",
    "GemmI8",
    "LayerNorm",
    "Operator",
    "PackedExperts",
    "PackedWeight",
    "QuantizeBFP",
    "QuantizeI8",
    "QuantizeMX",
    "RMSNorm",
    "RoPE",
    "RowsOperator",
    "Softmax",
    "TopK",
    "Trial",
    "UnpackInt",
    "Verdict",
    "WeightOnlyMatmul",
    "elementwise",
    "find_operator",
]
