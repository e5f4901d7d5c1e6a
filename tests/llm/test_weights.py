"""Settings and tensors, judged by the logits of a NumPy decoder that is built on them."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from support import decoders, golden
from support.decoders import edit, random_model, rewrite_gguf
from support.numpy_decoder import Decoder

from iron import QuantizedWeight, load_weights
from iron.errors import CheckpointError, UnsupportedModelError, UnsupportedSettingError
from iron.llm.families import read_config, read_family

IDS = np.random.default_rng(0).integers(0, 400, 48)
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64}
FACTORS = {"short_factor": np.linspace(1, 2, 12).tolist(), "long_factor": np.linspace(1, 30, 12).tolist()}
LONG = {"drop": ["rope_parameters"], ORIGINAL: 32, "max_position_embeddings": 256}


def assert_same_logits(source, model, ids=IDS):
    with torch.no_grad():
        wanted = model(torch.tensor(ids)[None]).logits[0].numpy()
    np.testing.assert_allclose(Decoder(source).logits(ids), wanted, atol=2e-4, rtol=0)


def change_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file(
        {name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors"
    )


@pytest.mark.parametrize("model", [*decoders.GGUFS, *decoders.full_set()])
def test_golden_logits(model):
    expected = decoders.expected(model)
    logits = Decoder(decoders.locate(model)).logits(expected["input_ids"])
    np.testing.assert_allclose(logits[-len(expected["logits"]) :], expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", golden.CHECKPOINTS)
def test_golden_logits_of_quantized_folders(name, monkeypatch):
    expected, exact = golden.expected(name), QuantizedWeight.dequantize
    dtype = expected["model.layers.0.mlp.down_proj.weight"].dtype  # which the judge rounded its weights to
    monkeypatch.setattr(QuantizedWeight, "dequantize", lambda weight: exact(weight, dtype).astype(float))
    decoder = Decoder(golden.checkpoint(name))
    logits = [decoder.logits(ids) for ids in expected["input_ids"]]
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in decoders.FAMILIES),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_new", "head_dim": 24}),
        (
            "llama",
            {"rope_scaling": {"type": "linear", "factor": 3.0}, "drop": ["rms_norm_eps", "rope_theta"]},
        ),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
        ("qwen2", {"rope_scaling": YARN}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 2.0, "attention_factor": 1.5}}),
        ("qwen2", {"rope_scaling": YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}}),
        ("qwen3", {"rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen3", {"attention_bias": True, "drop": ["head_dim"]}),
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
        ("gemma3", {"drop": ["rope_theta", "query_pre_attn_scalar", "sliding_window_pattern"]}),
        ("phi3", LONG | {"rope_scaling": {"type": "longrope", **FACTORS}}),
        ("phi3", LONG | {"rope_scaling": {"type": "yarn", **FACTORS}, ORIGINAL: 47}),
        ("phi3", LONG | {"rope_scaling": {"type": "longrope", **FACTORS}, ORIGINAL: 48}),
    ],
)
def test_logits_equal_transformers_in_both_spellings(tmp_path, family, changes):
    folder, model = random_model(family, tmp_path, **changes)
    assert_same_logits(folder, model)
    before = read_config(load_weights(folder))
    model.config.to_json_file(folder / "config.json", use_diff=False)
    assert read_config(load_weights(folder)) == before


@pytest.mark.parametrize("as_first_published", [True, False])
def test_gemma_inside_its_multimodal_wrapper(tmp_path, as_first_published):
    text = json.loads((decoders.locate("gemma3") / "config.json").read_bytes())
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text, vision_config=sizes)
    model = transformers.Gemma3ForConditionalGeneration(config).float().eval()
    model.save_pretrained(tmp_path, save_original_format=as_first_published)
    assert any("vision_tower" in name for name in load_weights(tmp_path).tensor_names)
    assert_same_logits(tmp_path, model)


def test_a_scaling_added_to_a_new_config_keeps_its_base(tmp_path):
    folder, model = random_model("qwen3", tmp_path, rope_parameters=YARN | {"rope_theta": 1e6})
    old = {"type": "yarn", "factor": 4.0, ORIGINAL: 64}
    edit(
        folder / "config.json", rope_scaling=old, rope_parameters={"rope_theta": 1e6, "rope_type": "default"}
    )
    assert_same_logits(folder, model)


def test_gguf_scalings_give_the_rows_of_config_json(tmp_path):
    scaling = {"type": "yarn", "factor": 8.0, "original_context_length": 64}
    metadata = {f"qwen2.rope.scaling.{key}": value for key, value in scaling.items()}
    ours = read_config(load_weights(rewrite_gguf("qwen2-q4_k_m-fallback", tmp_path / "m.gguf", metadata)))
    base = load_weights(tmp_path / "m.gguf").config["qwen2.rope.freq_base"]
    yarn = YARN | {"factor": 8.0, "rope_theta": base}
    config = transformers.Qwen2Config(head_dim=ours.head_size, rope_parameters=yarn)
    rotary = transformers.models.qwen2.modeling_qwen2.Qwen2RotaryEmbedding(config)
    positions = [0, 5, 511, 70]
    for got, wanted in zip(ours.ropes[0].rows(positions), rotary(torch.ones(1), torch.tensor([positions]))):  # noqa: B905
        np.testing.assert_allclose(got, wanted[0, :, : ours.head_size // 2], atol=1e-4)
    assert ours.context == 512


def test_gguf_takes_the_long_factors_past_the_original_context():
    checkpoint = load_weights(decoders.locate("phi3-q5_1"))
    rope = read_config(checkpoint).ropes[0]
    for length, name in ((4096, "short"), (4097, "long")):
        angles = 9 / 1e4 ** (np.arange(24) / 24) / checkpoint.tensor(f"rope_factors_{name}.weight")
        np.testing.assert_allclose(rope.rows([9], length)[1][0], 1.1902381 * np.sin(angles), atol=1e-6)


def test_gguf_rows_and_biases_go_back_to_halves_as_far_as_rope_turns(tmp_path):
    config = read_config(load_weights(decoders.locate("llama-iq4_xs")))
    rows = np.arange(config.heads * config.head_size, dtype=np.float32)
    tensors = {f"blk.{layer}.attn_q.bias": rows for layer in range(config.layers)}
    tensors |= {"blk.0.attn_q.weight": np.outer(rows, np.ones(config.hidden, np.float32))}
    tensors |= {"rope_freqs.weight": None}
    path = rewrite_gguf("llama-iq4_xs", tmp_path / "m.gguf", {"llama.rope.dimension_count": 6}, tensors)
    q = Decoder(path).network.blocks[0].attention.qkv.parts[0]
    assert (q.bias[config.head_size :][:8] - config.head_size).tolist() == [0, 2, 4, 1, 3, 5, 6, 7]
    assert np.array_equal(q.weight[:, 0], q.bias)


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"residual_multiplier": 0.22}, "residual_multiplier"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"sliding_window": 8}, "sliding_window"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("qwen2", {"rope_scaling": YARN | {"mrope_section": [4, 4]}}, "mrope_section"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(tmp_path, family, changes, named):
    folder = decoders.text_folder(family, tmp_path)
    edit(folder / "config.json", **changes)
    with pytest.raises(UnsupportedSettingError, match=f"config.json: .*{named}"):
        read_config(load_weights(folder))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_attention_heads": 0}, "num_attention_heads must be in"),
        ({"num_key_value_heads": 4}, "cannot share"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers must be in"),
        ({"hidden_size": None}, "hidden_size must be an integer, but is missing"),
        ({"head_dim": 15}, "even number"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps must be a finite number"),
        ({"rope_theta": 0}, "base must be above 1"),
        ({"rope_scaling": {"type": "linear", "factor": -1}}, "factor must be above 0"),
        ({"rope_scaling": {"type": "longrope", **FACTORS}}, "short_factor must be a list of 8"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"layer_types": ["full_attention"]}, "1 entries"),
    ],
)
def test_an_impossible_setting_is_named(tmp_path, changes, cause):
    folder = decoders.text_folder("llama", tmp_path)
    edit(folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=f"config.json: .*{cause}"):
        read_config(load_weights(folder))


def test_the_notes_of_tools_are_harmless(tmp_path):
    folder = decoders.text_folder("llama", tmp_path)
    before = read_config(load_weights(folder))
    notes = {"transformers.js_config": {"dtype": "q4"}, "unsloth_fixed": True, "_name_or_path": "a/b"}
    edit(folder / "config.json", **notes, rope_interleaved=False, sliding_window=256, novelty=None)
    assert read_config(load_weights(folder)) == before


def test_a_published_model_loads(smollm):
    checkpoint = load_weights(smollm)
    family = read_family(checkpoint)
    family.check(checkpoint)
    assert (family.config.tied_head, family.config.layers, family.config.kv_heads) == (True, 30, 3)


def test_another_family_has_an_error_of_its_own(tmp_path):
    folder = decoders.text_folder("llama", tmp_path)
    edit(folder / "config.json", model_type="gemma2")
    file = rewrite_gguf("llama-iq4_xs", tmp_path / "m.gguf", {"general.architecture": "gemma2"})
    for source in (folder, file):
        with pytest.raises(UnsupportedModelError, match="gemma2") as caught:
            Decoder(source)
        assert caught.type is UnsupportedModelError


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"llama.expert_count": 8}, {}, "llama.expert_count is 8"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal"),
        ({"llama.attention.value_length": 2}, {}, "value_length"),
        ({"llama.rope.scaling.type": "ntk"}, {}, "ntk"),
        ({"llama.block_count": 1}, {}, "blk.1.* is no part"),
        ({"general.type": "adapter"}, {}, "LoRA adapter"),
        ({}, {"blk.1.ffn_down.weight": None}, "blk.1.ffn_down.weight is missing"),
        ({}, {"output.bias": np.ones(448, np.float32)}, "output.bias is no part"),
        ({}, {"rope_freqs.weight": np.ones(3, np.float32)}, "rope_freqs.weight must be a list of"),
    ],
)
def test_an_odd_gguf_file_is_refused(tmp_path, metadata, tensors, cause):
    with pytest.raises(CheckpointError, match=f"m.gguf: .*{cause}"):
        Decoder(rewrite_gguf("llama-iq4_xs", tmp_path / "m.gguf", metadata, tensors))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.layers.0.self_attn.o_proj.bias": np.ones(96, np.float32)}, "o_proj.bias is no part"),
        ({"model.layers.0.self_attn.q_norm.weight": np.ones(32, np.float32)}, "q_norm.weight is no part"),
        ({"model.layers.1.self_attn.k_proj.bias": None}, "k_proj.bias is missing"),
        ({"lm_head.weight": None}, "lm_head.weight is missing"),
        ({"model.norm.weight": np.ones(95, np.float32)}, r"model.norm has shape \[95\], but .* \[96\]"),
    ],
)
def test_an_odd_tensor_is_named(tmp_path, changes, cause):
    folder, _ = random_model("qwen2", tmp_path)
    change_tensors(folder, changes)
    with pytest.raises(CheckpointError, match=cause):
        Decoder(folder)


def test_harmless_tensors_and_copies_of_a_tied_head(tmp_path):
    folder, model = random_model("llama", tmp_path)
    embedding = model.lm_head.weight.detach().numpy().copy()
    extras = {"self_attn.rotary_emb.inv_freq": np.ones(8), "mlp.up_proj.bias": np.zeros(160)}
    change_tensors(folder, {f"model.layers.0.{name}": each for name, each in extras.items()})
    for head, table in ((embedding, embedding), (embedding, None), (2 * embedding, embedding)):
        change_tensors(folder, {"lm_head.weight": head, "model.embed_tokens.weight": table})
        assert read_config(load_weights(folder)).tied_head == (head is embedding)
        model.lm_head.weight = torch.nn.Parameter(torch.tensor(head))
        assert_same_logits(folder, model)


def test_an_adapter_beside_the_weights_is_refused(tmp_path):
    folder = shutil.copytree(golden.checkpoint("ct-w8a16"), tmp_path / "model")
    folder.chmod(0o755)
    edit(folder / "adapter_config.json", peft_type="LORA")
    with pytest.raises(CheckpointError, match="adapter"):
        Decoder(folder)
