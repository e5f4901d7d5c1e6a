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
    ("bfp", "gemm"): _Operations(120, 45, 40, 75, 150),  # This is the expansion alone.
    ("weight_only", "row"): _Operations(255, two_levels=35, offsets=150),
    ("weight_only", "band"): _Operations(415, offsets=125),
    ("weight_only", "gemm"): _Operations(555, offsets=120),
    ("dense", "row"): _Operations(145),
    ("dense", "gemm"): _Operations(340),
}
# AIE2P needs so many for each of AIE2's, since its loads and its sums are twice as wide.
_ON_AIE2P = {"row": 0.9, "band": 0.88, "gemm": 0.82}
_BF16_GEMM_ON_AIE2P = 0.67  # It has other code there.

# The loop nest, the command's copy and matmul_ends.cc have so many, and each call of a kernel so many more.
SHARED_OPERATIONS = {"npu1": 400, "npu2": 340}
BFP_PRODUCT_OPERATIONS = 128  # All the formats of a unit in block floats share this kernel.
SHARED_FUNCTIONS, CALL_OPERATIONS = 5, 12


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
