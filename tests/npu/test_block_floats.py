"""Where the toolchain refuses a kernel in block floats, all of them give way to int8."""

from functools import partial

import pytest
from support.numerics import BF16, assert_identical, normal

from iron import Program
from iron.dataflow import kernel_sources
from iron.errors import IronWarning
from iron.operators import GLU, Attention, BlockFloatAttention, BlockFloatMatmul, DynamicInt8Matmul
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


def gated(matmul, glu):
    packed = matmul.repack(sample_weight((256, 256), 0, "q4_0", 32))

    def function(x):
        both = matmul(x, packed)
        return glu(both[:, :128], both[:, 128:])

    return Program(function)


@pytest.mark.extensive
@pytest.mark.parametrize(
    ("broken", "on_sim", "image", "has_gate"),
    [
        ("matmul_gate.cc", BlockFloatMatmul, "rows+bfp_gemm", False),
        ("bfp_gemm.cc", partial(DynamicInt8Matmul, 32), "rows+int8_gemm", True),
    ],
)
def test_a_gated_gemm_gives_up_only_what_has_failed(machine, chip, broken, on_sim, image, has_gate):
    machine.tools.break_kernel(broken, None)
    program, x, seen = gated(BlockFloatMatmul(backend="npu"), GLU(backend="npu")), normal((21, 256), BF16), []
    with pytest.warns(IronWarning, match=broken):
        y = program(x)
    sim = {"backend": "sim", "target": "npu2"}
    assert_identical(y, gated(on_sim(**sim), GLU(**sim))(x))
    fault = chip.fault
    chip.fault = lambda design: seen.append(design.image) or fault(design)
    program(x)
    assert [each.name for each in seen] == [image]
    assert has_gate == any(source.path.name == "matmul_gate.cc" for source in kernel_sources(seen[0]))
