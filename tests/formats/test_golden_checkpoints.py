import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import golden

from iron.checkpoints import load_weights
from iron.errors import MissingLayerError

pytestmark = pytest.mark.filterwarnings("error")
LAYERS = ["model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj"]


@pytest.mark.parametrize("name", golden.CHECKPOINTS)
def test_layers_equal_what_the_quantizer_reads_back(name):
    weights, expected = load_weights(golden.checkpoint(name)), golden.expected(name)
    for layer in LAYERS:
        dense = expected[f"{layer}.weight"]
        assert_array_equal(weights[layer].dequantize(dense.dtype), dense)


@pytest.mark.parametrize("name", golden.CHECKPOINTS)
def test_the_listing_agrees_with_the_file(name):
    weights = load_weights(golden.checkpoint(name))
    stored = golden.read_safetensors(golden.checkpoint(name) / "model.safetensors")[0]
    assert len(weights) == 7 * weights.config["num_hidden_layers"]
    assert set(weights.tensor_names) == set(stored)
    assert set(weights.dense_names) == {n for n in stored if "_proj." not in n or n.endswith(".bias")}
    for tensor, array in stored.items():
        read = weights.tensor(tensor)
        assert (read.dtype, read.shape, read.tobytes()) == (array.dtype, array.shape, array.tobytes())
        assert read.flags.writeable
    for layer, w in weights.items():
        facts = (w.shape, w.scheme, w.group_size, w.scales.dtype, w.zeros is not None, w.g_idx is not None)
        assert weights.describe(layer) == facts


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("gptq-4bit-g128-sym", None),
        ("ct-w8a16", None),
        ("ct-w8a8-dynamic", "dynamic int8 per token"),
        ("ct-fp8-tensor-static", "static fp8 per tensor"),
        ("fp8-block128-scale-inv", "dynamic fp8"),
    ],
)
def test_activation_scheme(name, scheme):
    assert load_weights(golden.checkpoint(name)).activation_scheme == scheme


def test_it_behaves_as_a_mapping():
    weights = load_weights(str(golden.checkpoint("awq-4bit-g32") / "model.safetensors"))
    assert LAYERS[0] in weights and "lm_head" not in weights and weights.get("lm_head") is None
    assert "quantized layers" in repr(weights)
    assert np.array_equal(pickle.loads(pickle.dumps(weights))[LAYERS[0]].codes, weights[LAYERS[0]].codes)
    with pytest.raises(KeyError, match=r"use \.tensor\('model.norm.weight'\)"):
        weights["model.norm"]
    with pytest.raises(MissingLayerError, match=f"did you mean '{LAYERS[0]}'"):
        weights[LAYERS[0] + ".weight"]
    with pytest.raises(MissingLayerError, match="that layer is quantized"):
        weights.tensor(LAYERS[0] + ".weight")
