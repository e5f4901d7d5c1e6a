"""Models of other architectures, and in other shapes, than a plain decoder's."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from click.testing import CliRunner
from support import golden
from support.models import TOKENS, assert_same_logits, compress, drop, edit

import iron.nn
from iron import IronWarning, load_weights
from iron.cli import main
from iron.errors import CheckpointError
from iron.nn.plan import model_designs

BLOCKS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = BLOCKS | {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 16}
VISION = BLOCKS | {"image_size": 16, "patch_size": 8}
WHISPER = {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 4, "decoder_start_token_id": 1} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "vocab_size": 64}
WORDS, PIXELS = {"input_ids": TOKENS}, {"pixel_values": torch.linspace(-1, 1, 768).view(1, 3, 16, 16)}
ANSWER = {"decoder_input_ids": TOKENS}
MODELS = {
    "BertModel": (TEXT, WORDS),
    "BertForMaskedLM": (TEXT, WORDS),
    "RobertaForSequenceClassification": (TEXT, WORDS),
    "LlamaModel": (DECODER, WORDS),
    "Qwen2ForSequenceClassification": (DECODER, WORDS),
    "ViTForImageClassification": (VISION, PIXELS),
    "T5EncoderModel": (T5, WORDS),
    "T5ForConditionalGeneration": (T5, WORDS | ANSWER),
    "WhisperForConditionalGeneration": (
        WHISPER | {key: TEXT[key] for key in TEXT.keys() - BLOCKS.keys()},
        ANSWER | {"input_features": torch.linspace(-1, 1, 64).view(1, 8, 8)},
    ),
}


def saved(name, settings, folder):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval().requires_grad_(False)
    model.save_pretrained(folder)
    return model


def count(model):
    return sum(isinstance(module, iron.nn.Linear) for module in model.modules())


def assert_close(result, expected):
    assert (result - expected).norm() < 0.03 * expected.norm()


@pytest.mark.filterwarnings("error::iron.IronWarning")
@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_as_its_own_architecture(name, tmp_path):
    (settings, inputs), source, copy = MODELS[name], tmp_path / "dense", tmp_path / "int8"
    expected = saved(name, settings, source)(**inputs)[0]
    words = ["quantize", str(source), "-o", str(copy), "--scheme=int8", "--iron-only"]
    assert CliRunner().invoke(main, words).exit_code == 0
    models = [iron.nn.load_model(source, quantize="int8", strict=False), iron.nn.load_model(copy)]
    models[0].save_pretrained(tmp_path / "saved", iron_only=True)
    for model in (*models, iron.nn.load_model(tmp_path / "saved")):
        assert type(model).__name__ == name and count(model) == len(load_weights(copy))
        assert_close(model(**inputs)[0], expected)
    assert set(model_designs(source, "npu2", quantize="int8")) == set(model_designs(copy, "npu2"))


def test_an_encoder_with_parts_of_its_pretraining_or_without_its_pooler(tmp_path):
    saved("BertForPreTraining", TEXT, tmp_path)
    expected = transformers.BertForMaskedLM.from_pretrained(tmp_path)(TOKENS).logits
    model = iron.nn.load_model(edit(tmp_path, architectures=["BertForMaskedLM"]))
    assert torch.equal(model(TOKENS).logits, expected)
    model = iron.nn.load_model(edit(tmp_path, drop("pooler"), architectures=None))
    assert type(model) is transformers.BertModel and model(TOKENS).pooler_output is None


MULTIMODAL = {
    "Llama4ForConditionalGeneration": {
        "text_config": DECODER | {"intermediate_size_mlp": 64, "num_local_experts": 2},
        "vision_config": VISION
        | dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 32),
    },
    "MllamaForConditionalGeneration": {
        "text_config": DECODER | {"num_hidden_layers": 2, "cross_attention_layers": [1]},
        "vision_config": VISION
        | {
            "attention_heads": 2,
            "num_global_layers": 1,
            "intermediate_layers_indices": [0],
            "vision_output_dim": 64,
        },
    },
    "Gemma3ForConditionalGeneration": {
        "text_config": DECODER,
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "LlavaForConditionalGeneration": {"text_config": DECODER, "vision_config": VISION},
}


@pytest.mark.filterwarnings("error::iron.IronWarning")
@pytest.mark.parametrize("name", MULTIMODAL)
def test_a_multimodal_model_answers_text(name, tmp_path):
    kind = type(saved(name, MULTIMODAL[name], tmp_path))
    judge = compress(tmp_path, lambda key: "self_attn" in key, kind=kind)
    model = iron.nn.load_model(tmp_path)
    assert count(model) >= 4
    assert_close(model(input_ids=TOKENS).logits, judge(input_ids=TOKENS).logits)


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss"])
def test_a_quantized_router(kind, tiny, tmp_path):
    tiny(kind).save_pretrained(tmp_path)
    judge = compress(tmp_path, lambda name: name.endswith(("gate.weight", "router.weight", "q_proj.weight")))
    assert_same_logits(iron.nn.load_model(tmp_path), judge)


def test_an_adapter_is_refused_by_name(tiny, tmp_path):
    tiny().save_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    for load in (iron.nn.load_model, lambda folder: model_designs(folder, "npu2")):
        with pytest.raises(CheckpointError, match=r"adapter_config\.json"):
            load(tmp_path)


def test_an_overflow_in_float16_is_warned_of(tiny, tmp_path, recwarn):
    dense = tiny()
    dense.model.layers[0].post_attention_layernorm.weight *= 5000
    dense.save_pretrained(tmp_path)
    assert iron.nn.load_model(tmp_path, quantize="int8", dtype="bf16")(TOKENS).logits.isfinite().all()
    assert not [each for each in recwarn if each.category is IronWarning]
    with pytest.warns(IronWarning, match="overflow float16.*bf16"):
        iron.nn.load_model(tmp_path, quantize="int8", dtype="f16")(TOKENS)


@pytest.mark.extensive
def test_threads_load_models_at_once():
    folders = [golden.checkpoint(name) for name in ("ct-w4a16-g128", "gptq-4bit-g128-sym")]  # bf16, f16

    def logits(folder):
        return iron.nn.load_model(folder)(TOKENS).logits

    expected = list(map(logits, folders))
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(logits, folders * 6), expected * 6))
    assert torch.get_default_dtype() == torch.float32


def test_generation_settings_in_an_old_config(tiny, tmp_path):
    tiny().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = iron.nn.load_model(edit(tmp_path, repetition_penalty=1.5, eos_token_id=[2, 9])).generation_config
    assert (config.repetition_penalty, config.eos_token_id) == (1.5, [2, 9])
    (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": "many"}))
    with pytest.raises(CheckpointError, match=r"generation_config\.json"):
        iron.nn.load_model(tmp_path)


@pytest.mark.extensive
@pytest.mark.parametrize(
    ("repo", "inputs"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", {"input_ids": torch.tensor([[101, 7592, 2088, 102]])}),
        ("openai/whisper-tiny", ANSWER | {"input_features": torch.zeros(1, 80, 3000)}),
    ],
)
def test_real_encoders(repo, inputs):
    try:
        checkpoint = load_weights(repo)
    except CheckpointError as error:
        if "the Hub did not supply it" not in str(error):
            raise
        pytest.skip(f"{repo} cannot be downloaded here")
    model = iron.nn.load_model(checkpoint, quantize="int8")
    judge = getattr(transformers, checkpoint.config["architectures"][0]).from_pretrained(checkpoint.folder)
    result, expected = model(**inputs)[0], judge(**inputs)[0]
    assert type(model) is type(judge) and (result - expected).norm() < 0.1 * expected.norm()
