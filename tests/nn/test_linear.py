import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

import iron.nn
from iron import IronError, IronWarning
from iron.formats import SCHEMES, QuantizedWeight
from iron.operators import DynamicInt8Matmul, WeightOnlyMatmul

N, K = 40, 96


def random(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def weight(scheme="int4", seed=1):
    return QuantizedWeight.quantize(random(N, K, seed=seed), scheme)


@pytest.fixture
def layer():
    return iron.nn.Linear(weight(), random(N, seed=2))


def assert_is_product(result, x, quantized, bias=0, error=0.01):
    """`error` is relative to the largest value: two bf16 roundings fit well inside 1%."""
    expected = x.double() @ torch.from_numpy(quantized.dequantize()).T + bias
    assert (result.dtype, result.shape) == (x.dtype, expected.shape)
    assert (result - expected).abs().max() <= error * expected.abs().max()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme(scheme):
    x, bias = random(1, K), random(N, seed=2)
    assert_is_product(iron.nn.Linear(weight(scheme), bias)(x), x, weight(scheme), bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_dtypes_shapes_and_strides(dtype):
    layer = iron.nn.Linear(weight())
    for x in (random(K, dtype=dtype), random(2, 3, K, dtype=dtype), random(K, 5, dtype=dtype).T):
        assert_is_product(layer(x), x, weight())
    assert layer(random(0, K, dtype=dtype)).shape == (0, N)


@pytest.mark.parametrize(("activations", "kind"), [(None, WeightOnlyMatmul), ("int8", DynamicInt8Matmul)])
def test_runs_the_operator_where_asked(activations, kind, backend, dispatches):
    layer, x = iron.nn.Linear(weight("int8"), activations=activations, backend=backend), random(1, K)
    assert_is_product(layer(x), x, weight("int8"), error=0.02)
    assert [(type(op), op.backend) for op, _, _ in dispatches] == [(kind, backend)]
    assert (layer.activations, layer.backend) == (activations, backend)


def test_repr_and_attributes(layer):
    assert repr(layer) == "Linear(in_features=96, out_features=40, bias=True, scheme=int4, group_size=32)"
    assert (layer.in_features, layer.out_features, layer.weight.shape) == (K, N, (N, K))
    assert torch.equal(layer.bias, random(N, seed=2))
    assert iron.nn.Linear(weight()).bias is None


def test_holds_only_packed_weights():
    quantized = weight()
    references = [weakref.ref(quantized), weakref.ref(quantized.codes)]
    layer = iron.nn.Linear(quantized)
    del quantized
    assert [reference() for reference in references] == [None, None]
    assert not [*layer.parameters(), *layer.buffers()]
    stack = weakref.ref(layer.projection.stack)
    del layer
    gc.collect()
    assert stack() is None


def test_reading_the_weight_dequantizes_with_a_warning(layer):
    dense = torch.from_numpy(weight().dequantize(np.float32))
    assert torch.equal(layer.dequantize(), dense)
    with pytest.warns(IronWarning, match="dequantizes"):
        assert torch.equal(layer.weight.T, dense.T)
        assert torch.equal(torch.cat([layer.weight, dense]), torch.cat([dense, dense]))


def test_casts_leave_the_packed_weight_alone(layer):
    x = random(1, K)
    before = layer(x)
    assert layer.to(torch.bfloat16).weight.dtype == layer.bias.dtype == torch.bfloat16
    assert torch.equal(layer.half().cpu().float()(x), before)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_a_copy_outlives_the_original(duplicate):
    layer, x = iron.nn.Linear(weight()), random(1, K)
    expected, twin = layer(x), duplicate(layer)
    del layer
    gc.collect()
    assert torch.equal(twin(x), expected)


def test_state_dict_carries_the_weights(layer):
    file, other, x = io.BytesIO(), iron.nn.Linear(weight(seed=5)), random(1, K)
    torch.save(layer.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert torch.equal(other(x), layer(x))
    with pytest.raises(IronError, match=r"shape \(8, 96\), but got one of shape \(40, 96\)"):
        iron.nn.Linear(QuantizedWeight.quantize(random(8, K), "int4")).load_state_dict(layer.state_dict())


@pytest.mark.parametrize(
    "x", [random(1, K, dtype=torch.bfloat16), random(K, 3, 2).permute(2, 1, 0), random(K).requires_grad_()]
)
def test_opcheck(layer, x):
    report = torch.library.opcheck(torch.ops.iron.linear, (x, layer.handle, N))
    assert set(report.values()) == {"SUCCESS"}


def test_layers_share_one_compiled_graph():
    torch.compiler.reset()
    counter, x = CompileCounter(), random(1, K)
    for seed in range(12):  # more than torch's limit on recompiling
        layer = iron.nn.Linear(weight(seed=seed))
        assert torch.equal(torch.compile(layer, fullgraph=True, backend=counter)(x), layer(x))
    assert counter.frame_count == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_is_refused_but_forward_is_not(layer, compiled):
    x = random(1, K).requires_grad_()
    result = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(x)
    assert torch.equal(result, layer(x.detach()))
    with pytest.raises(IronError, match="no backward pass"):
        result.sum().backward()


def test_bad_input(layer):
    for call, message in [
        (lambda: iron.nn.Linear(random(N, K)), "must be a QuantizedWeight"),
        (lambda: iron.nn.Linear(weight(), activations="fp8"), "None or 'int8', but got 'fp8'"),
        (lambda: iron.nn.Linear(weight(), random(N + 1)), "bias"),
        (lambda: layer(random(1, K + 1)), "97"),
        (lambda: layer(torch.ones(1, K, dtype=torch.int32)), "int32"),
        (lambda: layer(np.ones((1, K), np.float32)), "torch tensor"),
        (lambda: torch.ops.iron.linear(random(1, K), torch.tensor(7), N), "not alive"),
        (lambda: torch.ops.iron.linear(random(1, K), layer.handle, 3), "must be 40, but got 3"),
    ]:
        with pytest.raises(IronError, match=message):
            call()
