"""Files from other converters, or with their rarer options, hold the same model as the usual ones."""

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import decoders
from support.decoders import random_model, rewrite_gguf
from support.numpy_decoder import Decoder

from iron import load_weights
from iron.errors import IronWarning, UnsupportedSettingError
from iron.llm.families import read_config
from iron.llm.prompts import Prompter

GEMMA, LLAMA, QWEN = "gemma3-iq4_nl", "llama-iq4_xs", "qwen2-q4_k_m-fallback"
USUAL = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
SCALING = dict.fromkeys(("rope.scaling.type", "rope.scaling.factor"))
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}


def config(tmp_path, model, keys):
    family = model.partition("-")[0]
    named = {f"{family}.{key}": value for key, value in keys.items()}
    found = read_config(load_weights(rewrite_gguf(model, tmp_path / "m.gguf", named)))
    return vars(found) | {"eps": np.float32(found.eps)}


@pytest.mark.parametrize(
    ("model", "usual", "theirs"),
    [
        (GEMMA, {"rope.freq_base_swa": 5e3}, {"rope.freq_base_swa": None, "rope.local.freq_base": 5e3}),
        (GEMMA, {"rope.freq_base": 5e5}, {"rope.freq_base": None, "rope.global.freq_base": 5e5}),
        (GEMMA, USUAL | SCALING, dict.fromkeys(USUAL) | {"final_logit_softcapping": 30.0}),
        (
            GEMMA,
            USUAL | {"context_length": 131072, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0},
            dict.fromkeys(USUAL) | SCALING | {"mm.tokens_per_image": 256},
        ),
        (
            GEMMA,
            YARN | {"rope.scaling.yarn_beta_fast": 4.0},
            {
                "rope.scaling.yarn_beta_fast": None,
                "rope.scaling.beta_fast": 4.0,
                "rope.scaling.extrapolation_factor": 1.0,
            },
        ),
        (
            LLAMA,
            {},
            {"attention.head_dim": 64, "rope.dimension_count": 32, "attention.layer_norm_epsilon": 0.1},
        ),
        (LLAMA, {}, {"attention.head_count": [4, 4], "nextn_predict_layers": 0}),
        (LLAMA, {}, {"rope.scaling.original_context_length": 0, "rope.scaling.yarn_beta_fast": 32.0}),
    ],
)
def test_other_keys_for_the_same_settings(tmp_path, model, usual, theirs):
    assert config(tmp_path, model, usual | theirs) == config(tmp_path, model, usual)


def test_llama_cpps_gemma_gets_no_scaling_that_it_does_not_state(tmp_path):
    plain = config(tmp_path, GEMMA, SCALING)["ropes"]
    assert config(tmp_path, GEMMA, SCALING | {"context_length": 131072})["ropes"] == plain


def test_ollamas_gemma_gets_its_template(tmp_path):
    changes = {"tokenizer.chat_template": None, "tokenizer.ggml.add_padding_token": False}
    text = Prompter(load_weights(rewrite_gguf(GEMMA, tmp_path / "m.gguf", changes)))
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    assert text.render(messages) == "<bos><start_of_turn>user\na\n\nb<end_of_turn>\n<start_of_turn>model\n"


@pytest.mark.parametrize(
    "keys",
    [
        {"prism.hadamard.version": 1},
        {"llama.attention.head_count": [4, 2]},
        {"llama.rope.scaling.yarn_ext_factor": 0.5},
        {"llama.final_logit_softcapping": 30.0},
    ],
)
def test_a_key_that_would_change_the_logits_is_refused(tmp_path, keys):
    with pytest.raises(UnsupportedSettingError, match=next(iter(keys))):
        read_config(load_weights(rewrite_gguf(LLAMA, tmp_path / "m.gguf", keys)))


def test_yarns_attn_factor_is_ignored_as_its_makers_ignore_it(tmp_path):
    with pytest.warns(IronWarning, match=r"yarn_attn_factor is 0\.875, which is ignored"):
        given = config(tmp_path, QWEN, YARN | {"rope.scaling.yarn_attn_factor": 0.875})
    assert given == config(tmp_path, QWEN, YARN)

    scaling = {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 64,
        "attn_factor": 0.875,
    }
    folder, model = random_model("qwen3", tmp_path, ["rope_parameters"], rope_scaling=scaling)
    with pytest.warns(IronWarning, match=r"attn_factor is 0\.875, which is ignored"):
        rope = read_config(load_weights(folder)).ropes[0]
    assert rope.scale == pytest.approx(model.model.rotary_emb.attention_scaling)


@pytest.mark.parametrize(
    ("model", "kinds"), [(LLAMA, ["weight"]), (QWEN, ["weight"]), (QWEN, ["weight", "bias"])]
)
def test_fused_qkv_in_any_family_and_any_layer(tmp_path, model, kinds):
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(decoders.locate(model)).tensors}
    changes = {}
    for kind in kinds:
        parts = [stored[f"blk.0.attn_{part}.{kind}"] for part in "qkv"]
        changes |= dict.fromkeys(part.name for part in parts)
        values = [gguf.dequantize(part.data, part.tensor_type) for part in parts]
        changes[f"blk.0.attn_qkv.{kind}"] = np.concatenate(values)
    sources = rewrite_gguf(model, tmp_path / "m.gguf", tensors=changes), decoders.locate(model)
    fused, apart = (Decoder(source).network.blocks[0].attention.qkv.parts for source in sources)
    for mine, theirs in zip(fused, apart, strict=True):
        assert_array_equal(mine.weight, theirs.weight.astype(np.float32))
        assert_array_equal(mine.bias, theirs.bias)
