import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import golden

import iron.nn
from iron.nn.fusion import families

NAMES = ("q_proj", "k_proj", "v_proj")


def attention(fuse):
    torch.manual_seed(0)
    layers = {name: torch.nn.Linear(64, n, bias=n != 32) for name, n in zip(NAMES, (64, 7, 32), strict=True)}
    return iron.nn.quantize_model(torch.nn.ModuleDict(layers), "int4", fuse=fuse)


@pytest.fixture
def fused():
    return attention(fuse=True)


@pytest.fixture
def apart():
    return attention(fuse=False)


def test_families():
    names = [f"{parent}.{leaf}" for parent in ("self_attn", "encoder_attn") for leaf in (*NAMES, "o_proj")]
    assert families(names) == [
        ["self_attn.k_proj", "self_attn.q_proj", "self_attn.v_proj"],
        ["self_attn.o_proj"],
        ["encoder_attn.q_proj"],
        ["encoder_attn.k_proj", "encoder_attn.v_proj"],
        ["encoder_attn.o_proj"],
    ]


@pytest.mark.parametrize("shape", [(64,), (1, 1, 64), (2, 3, 64)])
def test_one_dispatch_over_one_copy_of_the_weights(fused, apart, shape, dispatches):
    x = torch.randn(shape)
    results = {name: fused[name](x) for name in reversed(NAMES)}
    assert [packed.shape for _, _, packed in dispatches] == [(103, 64)]
    assert len({fused[name].projection.stack for name in NAMES}) == 1
    for name in NAMES:
        assert results[name].is_contiguous()
        torch.testing.assert_close(results[name], apart[name](x))


def test_members_may_get_different_inputs(fused, apart):
    x = torch.randn(2, 64)
    for other in (torch.randn(2, 64), x.view(2, 1, 64), x[:1], x.bfloat16()):
        fused.q_proj(x)
        torch.testing.assert_close(fused.k_proj(other), apart.k_proj(other))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_input_may_change_in_place(fused, apart, mode):
    with mode():
        x = torch.randn(1, 64)
        fused.q_proj(x)
        x.mul_(2)
        torch.testing.assert_close(fused.k_proj(x), apart.k_proj(x))
        x.numpy()[0, -1] = 9  # unseen by torch's version counter
        torch.testing.assert_close(fused.v_proj(x), apart.v_proj(x))


def test_an_output_may_change_in_place(fused, apart):
    x = torch.randn(1, 64)
    for name in ("k_proj", "k_proj", "v_proj", "v_proj", "q_proj"):
        result = fused[name](x)
        torch.testing.assert_close(result, apart[name](x))
        result.zero_()


def test_threads_in_lockstep_keep_their_own_results(fused, apart, dispatches):
    inputs, barrier = torch.randn(3, 1, 64), threading.Barrier(3, timeout=120)

    def project(x):
        return [(barrier.wait(), fused[name](x))[1] for name in NAMES]

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(project, inputs))
    assert len(dispatches) == 3
    torch.testing.assert_close(results, [[apart[name](x) for name in NAMES] for x in inputs])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_copies_stay_fused(fused, duplicate, dispatches):
    x = torch.randn(1, 64)
    expected = [fused[name](x) for name in NAMES]
    twin = duplicate(fused)
    torch.testing.assert_close([twin[name](x) for name in NAMES], expected)
    assert len(dispatches) == 2


def test_opcheck_of_a_member(fused):
    report = torch.library.opcheck(torch.ops.iron.linear, (torch.randn(3, 64), fused.k_proj.handle, 7))
    assert set(report.values()) == {"SUCCESS"}


def test_a_llama_layer_is_four_dispatches(dispatches):
    model = iron.nn.load_model(golden.checkpoint("awq-4bit-g32"))
    model(torch.tensor([[1]]))
    assert len(dispatches) == 4 * model.config.num_hidden_layers


def test_different_row_orders_stay_apart():
    attention = iron.nn.load_model(golden.checkpoint("ct-w4a16-g64-actorder")).model.layers[0].self_attn
    assert len({getattr(attention, name).projection.stack for name in NAMES}) == 3


@pytest.mark.extensive
def test_a_whole_model_compiles_to_one_graph(tiny, dispatches):
    model = iron.nn.quantize_model(tiny(), "int4")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for tokens in (torch.tensor([[3, 4, 5]]), torch.tensor([[9, 8, 7, 6, 5]])):
        expected = model(tokens).logits
        dispatches.clear()
        torch.testing.assert_close(compiled(tokens).logits, expected)
        assert len(dispatches) == 8
