"""Saved models, judged by transformers with the compressed-tensors package."""

import copy
import gc
import json
import pickle
import weakref

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from support import golden
from support.models import TOKENS, assert_same_logits

import iron.nn
from iron import IronError, IronWarning, QuantizedWeight, load_weights
from iron.cli import main
from iron.formats import SCHEMES


def quantize(source, out, *options):
    words = ["quantize", source, "-o", out, *options]
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return out


def judge(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    model(TOKENS)  # it decompresses on the first call
    return model


def assert_same_weights(model, folder, rtol=1e-6):
    for name, weight in load_weights(folder).items():
        theirs = model.get_submodule(name).weight.detach().double()
        np.testing.assert_allclose(theirs, weight.dequantize(), rtol=rtol)


def tensors(folder):
    checkpoint = load_weights(folder)
    arrays = {name: checkpoint.tensor(name) for name in checkpoint.tensor_names}
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_command_and_save_pretrained_write_the_same(scheme, tiny, tmp_path):
    dense = tiny("qwen2").bfloat16() if scheme.startswith("mx") else tiny("qwen2")  # it makes MX into bf16
    dense.save_pretrained(tmp_path / "dense")
    (tmp_path / "dense/chat_template.jinja").write_text("template")
    expected = tensors(quantize(tmp_path / "dense", tmp_path / "command", "--scheme", scheme))
    model = iron.nn.load_model(tmp_path / "dense", quantize=scheme)
    model.save_pretrained(tmp_path / "loaded")
    iron.nn.quantize_model(dense, scheme).save_pretrained(tmp_path / "in_place")
    assert tensors(tmp_path / "loaded") == tensors(tmp_path / "in_place") == expected
    for folder in (tmp_path / "command", tmp_path / "loaded"):
        assert (folder / "chat_template.jinja").read_text() == "template"
        assert torch.equal(iron.nn.load_model(folder)(TOKENS).logits, model(TOKENS).logits)
        assert_same_weights(judge(folder), folder)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"group_size": 64}),  # 96 inputs are no whole number of groups
        ("llama", {"group_size": -1}),
        ("llama", {"group_size": 128, "skip": "layers.0"}),
        ("qwen2", {"lm_head": True}),
        ("gpt_neox", {}),
        ("opt", {}),
        ("mixtral", {"scheme": "int8"}),
        ("qwen3_moe", {"scheme": "fp8", "skip": "self_attn"}),
    ],
)
def test_other_models_and_options(kind, options, tiny, tmp_path):
    tiny(kind).save_pretrained(tmp_path / "dense")
    flags = [f"--{key.replace('_', '-')}={value}".removesuffix("=True") for key, value in options.items()]
    quantize(tmp_path / "dense", tmp_path / "command", *flags)
    options = dict(options)
    model = iron.nn.load_model(tmp_path / "dense", quantize=options.pop("scheme", "int4"), **options)
    model.save_pretrained(tmp_path / "saved")
    assert tensors(tmp_path / "saved") == tensors(tmp_path / "command")
    for folder in (tmp_path / "command", tmp_path / "saved"):
        assert_same_logits(model, judge(folder))
        assert_same_logits(model, iron.nn.load_model(folder))


@pytest.mark.parametrize(
    ("kind", "scheme", "why"),
    [("gpt2", "int8", "Conv1D"), ("falcon", "int8", "only in fp8"), ("mixtral", "int4", "zero points")],
)
@pytest.mark.first(1)
def test_what_transformers_cannot_read_is_saved_only_on_request(kind, scheme, why, tiny, tmp_path):
    dense, saved = tmp_path / "dense", tmp_path / "saved"
    tiny(kind).save_pretrained(dense)
    model = iron.nn.load_model(dense, quantize=scheme)
    with pytest.raises(IronError, match=f"{why}.*iron_only=True"):
        model.save_pretrained(saved)
    refused = CliRunner().invoke(main, ["quantize", str(dense), "-o", str(saved), "--scheme", scheme])
    assert refused.exit_code == 1 and "--iron-only" in refused.stderr
    assert list(tmp_path.iterdir()) == [dense]

    model.save_pretrained(saved, iron_only=True)
    assert tensors(quantize(dense, tmp_path / "command", "--scheme", scheme, "--iron-only")) == tensors(saved)
    assert torch.equal(iron.nn.load_model(saved)(TOKENS).logits, model(TOKENS).logits)
    with pytest.raises((AssertionError, AttributeError, RuntimeError)):  # Else the refusal can go.
        judge(saved)


@pytest.mark.filterwarnings("ignore::iron.IronWarning")
@pytest.mark.parametrize(
    "name",
    [
        name if "actorder" in name else pytest.param(name, marks=pytest.mark.extensive)
        for name in golden.CHECKPOINTS
    ],
)
def test_every_format_is_saved_with_its_values(name, tmp_path):
    iron.nn.load_model(golden.checkpoint(name)).save_pretrained(tmp_path, iron_only="actorder" in name)
    source, saved = load_weights(golden.checkpoint(name)), load_weights(tmp_path)
    assert set(saved) == set(source)
    for layer in source:
        assert np.array_equal(saved[layer].dequantize(), source[layer].dequantize())
    assert (tmp_path / "tokenizer.json").read_bytes() == (source.folder / "tokenizer.json").read_bytes()


def test_mixed_schemes_and_zero_points(tiny, tmp_path):
    model = iron.nn.quantize_model(tiny(), "fp8", skip="mlp")
    iron.nn.quantize_model(model, "int4")
    rng = np.random.default_rng(0)
    codes, zeros = (rng.integers(-128, 128, (96, k), np.int8) for k in (64, 2))
    weight = QuantizedWeight(
        (96, 64), "int8", codes, rng.uniform(5e-4, 1e-3, (96, 2)).astype("f4"), zeros, 32
    )
    model.model.layers[0].mlp.up_proj = iron.nn.Linear(weight)
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path)
    assert np.array_equal(load_weights(tmp_path)["model.layers.0.mlp.up_proj"].codes, codes)
    assert_same_weights(judge(tmp_path), tmp_path)


def test_an_existing_model_is_replaced_only_on_request(tiny, tmp_path):
    tiny().save_pretrained(tmp_path)
    before, model = tensors(tmp_path), iron.nn.quantize_model(tiny(), "int8")
    for options, message in [({}, "overwrite=True"), ({"push_to_hub": True}, "push_to_hub")]:
        with pytest.raises(IronError, match=message):
            model.save_pretrained(tmp_path, **options)
    assert tensors(tmp_path) == before
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(tmp_path, overwrite=True, safe_serialization=True)
    assert len(load_weights(tmp_path)) == 14
    assert json.loads((tmp_path / "generation_config.json").read_text())["repetition_penalty"] == 1.5


@pytest.mark.parametrize("way", ["loaded", "in place", "a part", "a copy", "moved before", "a subfolder"])
def test_the_weights_that_a_model_was_made_from_are_never_replaced(way, tiny, tmp_path, monkeypatch):
    dense = tmp_path / "dense"
    tiny().save_pretrained(dense)
    before = tensors(dense)
    (tmp_path / "generation_config.json").write_text("{}")  # transformers seeks it above a subfolder.
    monkeypatch.chdir(tmp_path)
    if way in ("loaded", "a part"):
        model = iron.nn.load_model("dense", quantize="int8")
    else:
        name, options = (".", {"subfolder": "dense"}) if way == "a subfolder" else ("dense", {})
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
        if way == "moved before":
            monkeypatch.chdir(dense)
        iron.nn.quantize_model(model, "int8")
    model = {"a part": model.model, "a copy": pickle.loads(pickle.dumps(model))}.get(way, model)
    monkeypatch.chdir(dense)
    with pytest.raises(IronError, match="made from"):
        model.save_pretrained(".", overwrite=True)
    assert tensors(dense) == before


def test_a_tokenizer_that_was_saved_first_is_kept(tmp_path):
    source = golden.checkpoint("gptq-4bit-g128-sym")
    model, tokenizer = iron.nn.load_model(source), transformers.AutoTokenizer.from_pretrained(source)
    for word, overwrite in (("<one>", False), ("<two>", True)):
        tokenizer.add_tokens([word])
        tokenizer.save_pretrained(tmp_path)
        model.save_pretrained(tmp_path, overwrite=overwrite)
        assert word in transformers.AutoTokenizer.from_pretrained(tmp_path).get_vocab()


def test_a_copy_saves_itself_and_a_dropped_model_is_freed_at_once(tiny, tmp_path):
    model = copy.deepcopy(iron.nn.quantize_model(tiny(), "int8"))
    model.generation_config = transformers.GenerationConfig(repetition_penalty=1.5)
    model.save_pretrained(tmp_path)
    assert iron.nn.load_model(tmp_path).generation_config.repetition_penalty == 1.5
    gc.disable()
    try:
        model = iron.nn.load_model(tmp_path)
        weights = weakref.ref(model.model.layers[0].mlp.up_proj.projection.stack)
        del model
        assert weights() is None
    finally:
        gc.enable()


def test_mx_in_float32_is_saved_as_transformers_can_run_it(tiny, tmp_path):
    with pytest.warns(IronWarning, match='dtype="bfloat16"'):
        iron.nn.quantize_model(tiny(), "mxfp4").save_pretrained(tmp_path)
    assert_same_weights(judge(tmp_path), tmp_path)


@pytest.mark.extensive
def test_a_real_model_answers_in_transformers(smollm, tmp_path):
    folder = quantize(smollm, tmp_path / "int4")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(
        judge(folder).generate(**inputs, max_new_tokens=10, do_sample=False)[0]
    )
