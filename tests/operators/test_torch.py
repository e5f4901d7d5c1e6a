from functools import partial

import numpy as np
import pytest
from support.numerics import as_tuple, assert_identical
from support.processes import finish, start_python
from support.registry import as_out, each_case, example, map_arrays

from iron import QuantizedWeight
from iron.backends import get_backend
from iron.errors import IronTypeError, IronValueError
from iron.operators import ConvertFP8, DequantI32, DequantMX, DequantWeight, QuantizeMX, WeightOnlyMatmul

torch = pytest.importorskip("torch")


def tensor(array):
    flat = torch.from_numpy(array.reshape(-1).view(np.uint8).copy())
    return flat.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def assert_same(tensors, arrays):
    for t, a in zip(as_tuple(tensors), as_tuple(arrays), strict=True):
        assert (t.dtype, t.shape) == (getattr(torch, a.dtype.name), a.shape)
        assert t.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() == a.tobytes()


@each_case
def test_tensors_in_give_tensors_out(operator, case):
    op, inputs = example(operator, case=case)
    expected, tensors = op(*inputs), map_arrays(tensor, inputs)
    if any(isinstance(t, torch.Tensor) for t in tensors):
        assert_same(op(*tensors), expected)
        assert_same(op.reference(*tensors), op.reference(*inputs))
        assert op.check(op(*tensors), *tensors).ok
    assert op.mlir(*tensors) == op.mlir(*inputs)
    out = [tensor(np.zeros_like(part)) for part in as_tuple(expected)]
    assert all(a is b for a, b in zip(as_tuple(op(*tensors, out=as_out(out))), out, strict=True))
    assert_same(tuple(out), expected)


@pytest.mark.parametrize("host", ["cpu", "sim"])
def test_the_kernel_works_on_the_tensors_own_memory(host, monkeypatch):
    runner, addresses = get_backend(host), set()
    prepare = runner.prepare

    def spy(run, buffers, values):
        addresses.update(b.ctypes.data for b in buffers if isinstance(b, np.ndarray))
        run(buffers, values)

    monkeypatch.setattr(runner, "prepare", lambda *arguments: partial(spy, prepare(*arguments)))
    x, out = torch.ones(64, 256, dtype=torch.bfloat16), torch.empty(64, 256, dtype=torch.bfloat16)
    codes, scales = QuantizeMX(backend=host)(x)
    DequantMX(backend=host)(codes, scales.view(torch.float8_e8m0fnu), out=out)
    assert {t.data_ptr() for t in (x, codes, scales, out)} <= addresses
    assert torch.equal(out, x)


def test_odd_tensors():
    op, x = ConvertFP8(torch.float32), torch.arange(48.0).reshape(6, 8).bfloat16()
    for odd in [x.T, x[1:, ::2], x[:1].expand(5, 8), x[2, 3], x[:0], torch.nn.Parameter(x)]:
        assert torch.equal(op(odd, 2.0), odd.float() * 2)
    with torch.inference_mode():
        assert torch.equal(op(x + 1), x.float() + 1)
    assert torch.equal(op(x=x, scale=torch.tensor(0.5)), x.float() / 2)
    out = torch.zeros(8, 6)
    op(x, out=out.T)
    assert torch.equal(out.T, x.float())


def test_scales_as_tensors():
    acc = torch.arange(64, dtype=torch.int32)
    for scale in (torch.tensor(0.5), torch.tensor(0.5).bfloat16(), torch.tensor(0.5).double(), 0.5):
        assert torch.equal(DequantI32()(acc, scale), (acc / 2).bfloat16())
    assert torch.equal(DequantI32()(acc, 0.5, column_scales=torch.full((64,), 4.0)), (acc * 2).bfloat16())


def test_a_weight_and_a_bias_from_tensors():
    dense = torch.linspace(-1, 1, 40 * 64).reshape(40, 64)
    weight, op = QuantizedWeight.quantize(dense, "int4", 32), WeightOnlyMatmul()
    bias, x = torch.nn.Parameter(torch.arange(40.0).bfloat16()), torch.zeros(2, 64, dtype=torch.bfloat16)
    assert torch.equal(op(x, op.repack(weight, bias)), bias.expand(2, 40))
    same = QuantizedWeight.quantize(dense.numpy(), "int4", 32)
    assert_identical(DequantWeight()(weight), DequantWeight()(same))


def test_tensors_that_cannot_cross():
    op = ConvertFP8("f32")
    with pytest.raises(IronTypeError, match=r"CPU.*meta"):
        op(torch.empty(4, device="meta"))
    with pytest.raises(IronTypeError, match="dense"):
        op(torch.eye(4).to_sparse())
    with pytest.raises(IronValueError, match="memory for each element"):
        op(torch.ones(4), out=torch.zeros(1).expand(4))


def test_running_every_operator_does_not_import_torch():
    code = """
        import sys, iron
        for operator in iron.operators.OPERATORS.values():
            op = operator(**operator.cases[0].options)
            op(*op.example((4, 128), **operator.cases[0].variant))
        print(sorted({"torch", "transformers"} & set(sys.modules)))
    """
    assert finish(start_python(code)) == "[]"
