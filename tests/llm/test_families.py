"""The newer families, on random weights, against transformers. test_decoder.py has their golden models."""

import json

import numpy as np
import pytest
import transformers
from support import decoders, manual
from support.decoders import judged, random_model
from support.numpy_decoder import Decoder

import iron.llm
from iron import load_weights
from iron.errors import UnsupportedModelError, UnsupportedSettingError
from iron.llm import families
from iron.llm.families import read_config

IDS = np.random.default_rng(0).integers(10, 380, 48).tolist()
LFM2_MOE = {
    "drop": ["block_auto_adjust_ff_dim", "block_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of"],
    "model_type": "lfm2_moe",
    "num_dense_layers": 1,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
by_name = {"ids": lambda value: getattr(value, "name", None)}


@pytest.mark.first(2)
@pytest.mark.parametrize("config", decoders.NEWER_CONFIGS, **by_name)
def test_float64_logits_equal_transformers_in_both_spellings(config, tmp_path):
    folder, judge = random_model(config, tmp_path)
    np.testing.assert_allclose(Decoder(folder).logits(IDS), judged(judge, IDS), atol=2e-4, rtol=0)
    before = read_config(load_weights(folder))
    judge.config.to_json_file(folder / "config.json", use_diff=False)
    assert read_config(load_weights(folder)) == before


@pytest.mark.parametrize("path", decoders.NEWER_GGUFS, **by_name)
def test_float64_logits_of_gguf_files(path):
    expected = decoders.expected(path)
    logits = Decoder(path).logits(expected["input_ids"])
    np.testing.assert_allclose(logits[-len(expected["logits"]) :], expected["logits"], atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("smollm3", {"drop": ["no_rope_layers", "rope_theta"], "no_rope_layer_interval": 2}),
        ("smollm3", {"drop": ["layer_types"], "use_sliding_window": True, "sliding_window": 5}),
        ("granite", {"drop": ["attention_multiplier", "logits_scaling"], "attention_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 5}),
        ("lfm2", {"drop": ["layer_types"], "full_attn_idxs": [0], "block_auto_adjust_ff_dim": False}),
        ("lfm2", LFM2_MOE | {"routed_scaling_factor": 1.5}),
        ("lfm2", LFM2_MOE | {"norm_topk_prob": False, "use_expert_bias": False}),
        ("lfm3", {"use_attention_gate": False, "use_sandwich_norm": False}),
        ("lfm3", {"drop": ["layer_types", "rope_parameters"], "num_hidden_layers": 5}),
        ("gpt_oss", {"drop": ["rope_scaling", "layer_types"], "swiglu_limit": 0.5}),
    ],
)
@pytest.mark.first(2)
def test_what_a_config_leaves_out_is_as_in_transformers(family, changes, tmp_path):
    folder, judge = random_model(decoders.NEWER / family, tmp_path, **changes)
    np.testing.assert_allclose(Decoder(folder).logits(IDS), judged(judge, IDS), atol=2e-4, rtol=0)


@pytest.mark.extensive
def test_gemma_4s_experts_in_a_folder(tmp_path):
    text = json.loads((decoders.NEWER / "gemma4" / "config.json").read_bytes())["text_config"]
    text |= {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
    text |= {"hidden_size_per_layer_input": 0}
    folder, judge = random_model(decoders.NEWER / "gemma4", tmp_path, text_config=text)
    np.testing.assert_allclose(Decoder(folder).logits(IDS), judged(judge, IDS), atol=2e-4, rtol=0)


def test_a_wrapper_is_of_its_text_models_family(tmp_path):
    folder, _ = random_model(decoders.NEWER / "ministral3", tmp_path)
    text = json.loads((folder / "config.json").read_bytes())["text_config"]
    decoders.edit(folder / "config.json", text_config=text | {"model_type": "mistral"})
    with pytest.raises(UnsupportedSettingError, match="llama_4_scaling_beta"):
        read_config(load_weights(folder))
    decoders.edit(folder / "config.json", text_config=text | {"model_type": "mixtral"})
    with pytest.raises(UnsupportedModelError, match="text_config's model_type is 'mixtral'"):
        read_config(load_weights(folder))


def test_the_family_in_the_manual_matches_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", list(families.FAMILIES))
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
    transformers.Olmo2Config(vocab_size=400, num_hidden_layers=2, eos_token_id=2, **sizes).save_pretrained(
        tmp_path / "a"
    )
    folder, judge = random_model(tmp_path / "a", tmp_path / "b")
    with pytest.raises(UnsupportedModelError):
        iron.llm.load(folder)
    manual.run(*manual.snippets("docs/adding-a-family.md"))
    decoders.assert_close(iron.llm.load(folder).logits(IDS), judged(judge, IDS))


@pytest.mark.extensive
@pytest.mark.parametrize("name", ["gpt-oss-mxfp4", "gemma4-q4_0", "lfm3-q4_0", "qwen35-q5_0-fused"])
def test_on_the_npu_a_prompts_logits_do_not_depend_on_where_it_was_cut(name):
    path = decoders.NEWER / f"{name}.gguf"
    model, ids = (
        iron.llm.load(path, backend="sim", target="npu1"),
        decoders.expected(path)["input_ids"].tolist()[:-1],
    )
    state = model.new_state()
    state.feed_prompt(ids[:11])
    state.truncate(state.reusable)
    state.truncate(state.reusable)  # A recurrent state goes back to a snapshot.
    whole = model.new_state().feed_prompt(ids)
    np.testing.assert_array_equal(state.feed_prompt(ids[len(state.ids) :]), whole)
    assert np.abs(whole - Decoder(path).logits(ids)[-1]).max() < 0.7
