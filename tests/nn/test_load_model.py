import pickle
import shutil

import pytest
import torch
from support import golden
from support.models import TOKENS, assert_same_logits, compress, drop, edit

import iron.nn
from iron import IronError, IronWarning
from iron.checkpoints import load_weights
from iron.errors import CheckpointError
from iron.formats import QuantizedWeight


@pytest.fixture
def awq(tmp_path):
    return shutil.copytree(golden.checkpoint("awq-4bit-g32"), tmp_path / "model")


@pytest.mark.filterwarnings("ignore:.*DynamicInt8Matmul does not take")
@pytest.mark.parametrize(("activations", "allowed"), [(None, 0.25), ("int8", 0.5)])
@pytest.mark.parametrize("name", golden.CHECKPOINTS)
@pytest.mark.first(6)
def test_golden_logits(name, activations, allowed, monkeypatch):
    monkeypatch.delattr(QuantizedWeight, "dequantize")
    model, expected = (
        iron.nn.load_model(golden.checkpoint(name), activations=activations),
        golden.expected(name),
    )
    logits = model(torch.from_numpy(expected["input_ids"])).logits
    assert (logits.float() - torch.from_numpy(expected["logits"])).abs().max() < allowed
    layers = {name for name, module in model.named_modules() if isinstance(module, iron.nn.Linear)}
    assert layers == set(load_weights(golden.checkpoint(name)))


@pytest.mark.filterwarnings("ignore:the values of an iron.nn.Linear")  # Mamba reads dt_proj.weight
def test_architectures(architecture, tiny, tmp_path):
    """Every linear layer is quantized, untied heads included, but for the last block's."""
    tiny(architecture).save_pretrained(tmp_path)
    dense = (
        "embed_tokens",
        "embed_in",
        "embed_pos",
        "embeddings",
        "wte",
        "wpe",
        "moe",
        "router",
        "experts",
        "A_log",
        ".1.",
    )
    judge = compress(
        tmp_path, lambda name: not any(word in name for word in dense), lambda name: architecture == "gpt2"
    )
    model = iron.nn.load_model(tmp_path)
    assert sum(isinstance(module, iron.nn.Linear) for module in model.modules()) == len(
        load_weights(tmp_path)
    )
    assert_same_logits(model, judge)
    assert not model.training
    assert all(
        0 not in each.stride() and not each.is_meta for each in [*model.parameters(), *model.buffers()]
    )


def test_dense_checkpoints_load_as_transformers_loads_them(tiny, tmp_path):
    dense = tiny("qwen2")
    dense.generation_config.repetition_penalty = 1.3
    dense.save_pretrained(tmp_path, max_shard_size="100KB")
    model = iron.nn.load_model(tmp_path)
    assert torch.equal(model(TOKENS).logits, dense(TOKENS).logits)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.repetition_penalty == 1.3


def test_names_without_the_base_models_prefix(tiny, tmp_path):
    tiny("gpt2").transformer.save_pretrained(tmp_path)
    judge = compress(tmp_path, lambda name: ".c_" in name, lambda name: True)
    assert "h.0.attn.c_attn" in load_weights(tmp_path)
    assert_same_logits(iron.nn.load_model(tmp_path), judge)


def test_a_quantized_head_that_the_config_ties(tiny, tmp_path):
    tiny().save_pretrained(tmp_path)
    judge = compress(tmp_path, lambda name: "lm_head" in name)
    model = iron.nn.load_model(edit(tmp_path, tie_word_embeddings=True))
    model.tie_weights()
    assert_same_logits(model, judge)
    edit(tmp_path, lambda tensors: tensors.pop("model.embed_tokens.weight"))
    with pytest.raises(CheckpointError, match=r"lacks .*model\.embed_tokens\.weight"):
        iron.nn.load_model(tmp_path)


def test_layers_tied_to_a_quantized_layer_share_it(tiny, tmp_path):
    tiny("zamba2").save_pretrained(tmp_path)
    judge = compress(tmp_path, lambda name: "_proj.weight" in name)
    model = iron.nn.load_model(tmp_path)
    first, second = (layer.shared_transformer.self_attn for layer in model.model.layers)
    assert isinstance(first.q_proj, iron.nn.Linear) and first.q_proj is second.q_proj
    assert_same_logits(model, judge)


def test_dtype_progress_generate_and_pickle(awq):
    steps = []
    model = iron.nn.load_model(awq, dtype=torch.bfloat16, progress=lambda *step: steps.append(step))
    assert (model.dtype, model(TOKENS).logits.dtype) == (torch.bfloat16, torch.bfloat16)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    assert steps == sorted(steps) and steps[-1] == (7, 7)
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "use_cache": True, "do_sample": False}
    twin = pickle.loads(pickle.dumps(model))
    assert torch.equal(twin.generate(TOKENS, **settings), model.generate(TOKENS, **settings))
    assert iron.nn.load_model(awq).dtype == torch.float16
    assert model.float()(TOKENS).logits.dtype == torch.float32


@pytest.mark.filterwarnings("error::iron.IronWarning")
def test_harmless_extras(awq):
    expected = iron.nn.load_model(awq)(TOKENS).logits
    extras = {
        "model.layers.0.mlp.up_proj.bias": torch.zeros(256).half(),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(16),
        "model.layers.0.self_attn.k_scale": torch.ones(1),
    }
    model = iron.nn.load_model(edit(awq, lambda tensors: tensors.update(extras)))
    torch.testing.assert_close(model(TOKENS).logits, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": drop("model.norm")}, r"lacks model\.norm\.weight"),
        ({"tensors": drop("k_proj")}, r"lacks model\.layers\.0\.self_attn\.k_proj\.weight"),
        ({"mlp_bias": True}, r"lacks .*down_proj\.bias"),
        ({"num_hidden_layers": 2}, r"lacks model\.layers\.1\..* and 6 more"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1,000,000,000, but the model has only"),
        ({"num_hidden_layers": 0}, r"(?s)no place for model\.layers\.0\..*strict=False"),
        (
            {"intermediate_size": 64},
            r"down_proj has shape \[128, 256\], but config.json calls for \[128, 64\]",
        ),
        ({"vocab_size": 65}, r"has shape \[64, 128\], but config.json calls for \[65, 128\]"),
        ({"model_type": "vit"}, r"lacks .*which ViTModel needs"),
        ({"model_type": "novel"}, "'novel' is unknown to transformers"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}, "needs remote code"),
        ({"hidden_size": "wide"}, "cannot build this model"),
    ],
)
def test_contradictions(awq, changes, message):
    with pytest.raises(CheckpointError, match=message):
        iron.nn.load_model(edit(awq, **changes))


def test_stray_weights_can_be_left_out(awq):
    edit(awq, lambda tensors: tensors.update({"adapter.weight": torch.ones(3)}))
    with pytest.warns(IronWarning, match=r"no place for adapter\.weight"):
        assert iron.nn.load_model(awq, strict=False)(TOKENS).logits.isfinite().all()


def test_a_quantized_embedding_becomes_dense(tiny, tmp_path):
    tiny("qwen2").save_pretrained(tmp_path)
    judge = compress(tmp_path, lambda name: "embed" in name)
    torch.testing.assert_close(iron.nn.load_model(tmp_path)(TOKENS).logits, judge(TOKENS).logits)


def test_stacked_expert_codes_do_not_pass_for_values(tiny, tmp_path):
    def pack_experts(tensors):
        name = "model.layers.0.mlp.experts.down_proj"
        experts, k, n = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.zeros(experts, n, k // 32, 16, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.zeros(experts, n, k // 32, dtype=torch.uint8)

    tiny("gpt_oss").save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="down_proj_blocks is quantized, but is not a linear"):
        iron.nn.load_model(edit(tmp_path, pack_experts, quantization_config={"quant_method": "mxfp4"}))


def test_bad_options(awq):
    for options, message in [
        ({"quantize": "int8"}, "quantized already"),
        ({"lm_head": True}, "none was given"),
        ({"dtype": torch.int8}, "dtype must be"),
    ]:
        with pytest.raises(IronError, match=message):
            iron.nn.load_model(awq, **options)


@pytest.mark.filterwarnings("error::iron.IronWarning")
@pytest.mark.parametrize("kind", ["falcon", "gpt_neox"])
def test_awq_activation_scales(kind, tiny, tmp_path):
    def scale_activations(tensors):
        for name in [name for name in tensors if name.endswith("dense_4h_to_h.weight")]:
            scales = 2.0 ** torch.randint(-1, 2, tensors[name].shape[1:])
            tensors[name] *= scales
            tensors[name.replace("dense_4h_to_h.weight", "act.scales")] = scales

    dense = tiny(kind)
    dense.save_pretrained(tmp_path)
    edit(tmp_path, scale_activations)
    torch.testing.assert_close(iron.nn.load_model(tmp_path)(TOKENS).logits, dense(TOKENS).logits)
    logits, expected = iron.nn.load_model(tmp_path, quantize="int8")(TOKENS).logits, dense(TOKENS).logits
    assert (logits - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(("name", "size"), [("mlp.act_fn", 5), ("mlp.absent", 256), ("mlp", 128)])
def test_scales_that_fit_no_activation_are_refused(awq, name, size):
    edit(awq, lambda tensors: tensors.update({f"model.layers.0.{name}.scales": torch.ones(size)}))
    with pytest.raises(CheckpointError, match=rf"no place for .*{name}\.scales"):
        iron.nn.load_model(awq)


def test_a_model_needs_no_tokenizer_config(awq):
    expected = iron.nn.load_model(awq)(TOKENS).logits
    (awq / "tokenizer_config.json").write_text("{")
    assert torch.equal(iron.nn.load_model(awq)(TOKENS).logits, expected)
