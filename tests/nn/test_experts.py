import pickle

import pytest
import torch
from support.models import TOKENS, assert_same_logits, compress, drop, edit

import iron.nn
from iron.checkpoints import load_weights
from iron.errors import CheckpointError

each_kind = pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "qwen3_moe"])


def layers(model):
    return {name for name, module in model.named_modules() if isinstance(module, iron.nn.Linear)}


@each_kind
@pytest.mark.parametrize("left_dense", ["nothing", "experts.1."])
@pytest.mark.first(2)
def test_quantized_experts(kind, left_dense, tiny, tmp_path):
    dense = tiny(kind)
    for name, parameter in dense.named_parameters():
        parameter *= 4 if ".experts." in name else 1  # so that a mix-up among them would show
    dense.save_pretrained(tmp_path)
    judge = compress(tmp_path, lambda name: ".experts." in name and left_dense not in name)
    model = iron.nn.load_model(tmp_path)
    assert len(layers(model)) == len(load_weights(tmp_path))
    assert_same_logits(model, judge)
    assert not any(module.training for module in model.modules())
    assert all(each.ndim < 3 and 0 not in each.stride() for each in model.parameters())
    settings = {"max_new_tokens": 3, "do_sample": False}
    twin = pickle.loads(pickle.dumps(model))
    assert torch.equal(twin.generate(TOKENS, **settings), judge.generate(TOKENS, **settings))


def test_only_the_chosen_experts_run(tiny, tmp_path, dispatches):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    compress(tmp_path, lambda name: ".experts." in name)
    iron.nn.load_model(tmp_path)(TOKENS[:, :1])
    assert len(dispatches) == 2 * 2 * 2  # blocks, experts a token, and gate with up and then down


def test_dense_experts_are_quantized_on_loading(tiny, tmp_path):
    dense = tiny("mixtral")
    dense.save_pretrained(tmp_path)
    model = iron.nn.load_model(tmp_path, quantize="int8", skip=["self_attn", "experts.1"])
    assert layers(model) == {
        f"model.layers.{block}.mlp.experts.0.{name}_proj"
        for block in (0, 1)
        for name in ("gate", "up", "down")
    }
    assert_same_logits(model, dense)


def shorten(tensors):
    name = "model.layers.0.block_sparse_moe.experts.1.w2.weight"
    tensors[name] = tensors[name][:8].clone()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": drop("experts.1.w3")}, r"lacks .*experts\.1\.up_proj\.weight"),
        ({"tensors": shorten}, r"experts\.1\.down_proj\.weight has shape \[8, 96\]"),
        ({"num_local_experts": 1}, r"experts\.1\..*calls for 1 experts"),
        ({"intermediate_size": 64}, r"w1 has shape \[96, 64\], but config.json calls for \[64, 64\]"),
    ],
)
def test_contradictions(changes, message, tiny, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    compress(tmp_path, lambda name: ".experts.0." in name)
    with pytest.raises(CheckpointError, match=message):
        iron.nn.load_model(edit(tmp_path, **changes))
