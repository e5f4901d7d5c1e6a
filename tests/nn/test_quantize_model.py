import copy

import numpy as np
import pytest
import torch
from support.models import TOKENS, assert_same_logits
from transformers.pytorch_utils import Conv1D

import iron.nn
from iron import IronError, IronWarning
from iron.formats import QuantizedWeight


def ours(model):
    return {name for name, module in model.named_modules() if isinstance(module, iron.nn.Linear)}


def rounded(model, names, scheme):
    """The judge: a dense copy of the model, run by torch, on the values that quantizing gives."""
    model = copy.deepcopy(model)
    for name in names:
        module = model.get_submodule(name)
        flip = torch.t if isinstance(module, Conv1D) else torch.clone
        values = QuantizedWeight.quantize(flip(module.weight), scheme).dequantize(np.float32)
        module.weight = torch.nn.Parameter(flip(torch.from_numpy(values)), requires_grad=False)
    return model


@pytest.mark.filterwarnings("ignore:the values of an iron.nn.Linear")  # Mamba reads dt_proj.weight
def test_in_place_and_while_loading(architecture, tiny, tmp_path):
    dense = tiny(architecture)
    dense.save_pretrained(tmp_path)
    model = copy.deepcopy(dense)
    assert iron.nn.quantize_model(model, "int4") is model
    linears = {name for name, each in dense.named_modules() if isinstance(each, torch.nn.Linear | Conv1D)}
    assert {dense.get_submodule(name) for name in linears - ours(model)} == {dense.get_output_embeddings()}
    assert_same_logits(model, rounded(dense, ours(model), "int4"))

    skip = ["experts"] if architecture == "mixtral" else []  # stacked in memory, but apart in the file
    loaded = iron.nn.load_model(tmp_path, quantize="int4", skip=skip)
    assert ours(loaded) == ours(model)
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_a_quantized_head_leaves_tied_embeddings_dense(kind, tiny, tmp_path):
    dense = tiny(kind)
    dense.save_pretrained(tmp_path)
    for model in (
        iron.nn.quantize_model(copy.deepcopy(dense), "int4", lm_head=True),
        iron.nn.load_model(tmp_path, quantize="int4", lm_head=True),
    ):
        model.tie_weights()
        assert "lm_head" in ours(model)
        assert torch.equal(model.model.embed_tokens.weight, dense.model.embed_tokens.weight)
        assert_same_logits(model, rounded(dense, ours(model), "int4"))


def test_skip(tiny):
    model = iron.nn.quantize_model(tiny(), "int8", skip=["layers.0", "mlp", "[kv]_proj"])
    assert ours(model) == {"model.layers.1.self_attn.q_proj", "model.layers.1.self_attn.o_proj"}


def test_refused_formats_keep_their_activations(tiny):
    with pytest.warns(IronWarning, match="14 of 14 layers.*not quantized"):
        model = iron.nn.quantize_model(tiny(), "mxfp8", activations="int8")
    assert {model.get_submodule(name).activations for name in ours(model)} == {None}


def test_shared_and_unusual_layers():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    shared = torch.nn.Linear(32, 32)
    model = torch.nn.Sequential(shared, Doubling(32, 32), shared, torch.nn.MultiheadAttention(32, 2))
    iron.nn.quantize_model(model, "int8")
    assert ours(model) == {"0"}
    assert model[0] is model[2]


def test_an_error_leaves_the_model_as_it_was(tiny):
    model = tiny()
    model.model.layers[1].mlp.down_proj.weight[2, 3] = torch.nan
    for scheme, options, message in [
        ("int4", {}, r"layers\.1\.mlp\.down_proj.*finite"),
        ("int5", {}, "scheme must be"),
        ("mxfp4", {"group_size": 64}, "group_size must be 32"),
        ("int4", {"skip": "nothing"}, "no module's name"),
    ]:
        with pytest.raises(IronError, match=message):
            iron.nn.quantize_model(model, scheme, **options)
    assert not ours(model)


def test_nothing_to_replace():
    for model, message in [
        (torch.nn.Linear(4, 4), "lone"),
        (torch.nn.ReLU(), "no dense linear"),
        ("x", "Module"),
    ]:
        with pytest.raises(IronError, match=message):
            iron.nn.quantize_model(model, "int4")
