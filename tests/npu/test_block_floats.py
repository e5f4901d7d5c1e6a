"""Where the toolchain refuses a kernel in block floats, all of them give way to int8."""

import pytest
from support.numerics import BF16, assert_identical, normal

from iron.errors import IronWarning
from iron.operators import Attention, BlockFloatAttention, BlockFloatMatmul, DynamicInt8Matmul
from iron.operators.common.sample_weights import sample_weight


@pytest.mark.extensive
@pytest.mark.parametrize("broken", ["bfp_gemm.cc", "blocks.cc"])
def test_the_product_stays_on_the_npu_in_int8(machine, chip, broken):
    machine.tools.break_kernel(broken, None)
    op, x = BlockFloatMatmul(backend="npu"), normal((21, 256), BF16)
    packed, seen = op.repack(sample_weight((128, 256), 0, "q4_0", 32)), []
    with pytest.warns(IronWarning, match=broken):
        y = op(x, packed)
    assert_identical(y, DynamicInt8Matmul(32, backend="sim", target="npu2")(x, packed))
    fault = chip.fault
    chip.fault = lambda design: seen.append(design.image.name) or fault(design)
    op(x, packed)
    assert seen == ["rows+int8_gemm"]


@pytest.mark.extensive
def test_attention_stays_on_the_npu_in_bf16(machine, chip):
    machine.tools.break_kernel("bfp.cc", None)
    op = BlockFloatAttention(backend="npu")
    inputs = op.example((64, 128), tokens=16)
    with pytest.warns(IronWarning, match="bfp.cc"):
        y = op(*inputs)
    assert_identical(y, Attention(backend="sim", target="npu2")(*inputs))
