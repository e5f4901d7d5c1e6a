"""How many operations a matmul's kernels hold, so that units can be joined without compiling them.

The figures are fitted to `iron.backends.host.size.operations` on AIE2, and tests/bench/test_size.py holds
them to that.
"""

from typing import NamedTuple

from iron.operators.matmul.layout import SLICE, Layout


class _Operations(NamedTuple):
    """Those of a kernel for the plainest format, and what each feature of a format adds."""

    plain: int
    high_bits: int = 0
    zeros: int = 0
    two_levels: int = 0
    offsets: int = 0
    short_groups: int = 0
    row_scales: int = 0


_KERNELS = {
    ("int8", "row"): _Operations(240, 40, 35, 130, 110, 130, 60),
    ("int8", "band"): _Operations(330, 20, 35, 100, 175, 20),
    ("int8", "gemm"): _Operations(515, 65, 35, 50, 240, -50, 330),
    ("bfp", "gemm"): _Operations(144, 44, 43, 85, 140, -18),  # This is the expansion alone.
    ("weight_only", "row"): _Operations(255, two_levels=35, offsets=150),
    ("weight_only", "band"): _Operations(415, offsets=125),
    ("weight_only", "gemm"): _Operations(555, offsets=120),
    ("dense", "row"): _Operations(145),
    ("dense", "gemm"): _Operations(340),
}
# AIE2P needs so many for each of AIE2's, since its loads and its sums are twice as wide.
_ON_AIE2P = {"row": 0.9, "band": 0.88, "gemm": 0.82}
_BF16_GEMM_ON_AIE2P = 0.67  # It has other code there.

BFP_PRODUCT_OPERATIONS = 128  # All the formats of a unit in block floats share this kernel.
CALL_OPERATIONS = 12  # The loop nest has so many for each kernel of a format.

# The rest of the loop nest, the command's copy and matmul_ends.cc have so many, in a GEMV and in a GEMM.
_GEMV_SHARED, _GEMM_SHARED = {"npu1": 345, "npu2": 300}, {"npu1": 235, "npu2": 195}
_WHOLE_ROWS = {"npu1": 60, "npu2": 40}
# Activating gates takes so many. Keeping them, with a second copy of the loops over a strip, takes more.
_ACTIVATIONS = {"silu": 125, "gelu": 147, "erf": 153}
_ACTIVATIONS_ON_AIE2P, _KEEPING_GATES = 0.7, 60


def shared(gemm: bool, has_whole_rows: bool, target: str) -> tuple[int, int]:
    """Count the operations and the functions that all formats share. A GEMV also stages and gathers."""
    more = _WHOLE_ROWS[target] if has_whole_rows else 0
    return (_GEMM_SHARED[target] + more, 3) if gemm else (_GEMV_SHARED[target] + more, 5)


def kernel_operations(family: str, kind: str, layout: Layout, has_row_scales: bool, target: str) -> int:
    counts = _KERNELS[family, kind]
    features = (
        (counts.high_bits, layout.bits in (5, 6)),
        (counts.zeros, layout.zeros),
        (counts.two_levels, layout.has_two_levels),
        (counts.offsets, layout.offsets),
        (counts.short_groups, layout.group < SLICE),
        (counts.row_scales, has_row_scales),
    )
    total = counts.plain + sum(count for count, is_present in features if is_present)
    share = _BF16_GEMM_ON_AIE2P if kind == "gemm" and family in ("weight_only", "dense") else _ON_AIE2P[kind]
    return round(total * share) if target == "npu2" else total


def gate_operations(activation: str, calls: int, target: str) -> int:
    share = _ACTIVATIONS_ON_AIE2P if target == "npu2" else 1
    return round(_ACTIVATIONS[activation] * share) + _KEEPING_GATES + CALL_OPERATIONS * calls
