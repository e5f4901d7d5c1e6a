"""Encoders, against sentence-transformers' golden results and against transformers."""

import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from support import decoders, manual
from support.decoders import edit
from support.fake_hub import hub  # noqa: F401

import iron.llm
from iron.cli import main
from iron.errors import CheckpointError, IronError, IronWarning, UnsupportedModelError
from iron.llm.encoders import texts as batching

ROOT = Path(__file__).parents[1] / "data" / "encoders"
# These are the largest errors of a hidden value, and of an embedding. A missing part costs far more.
LIMITS = {"bert-cls": (0.3, 0.04), "embeddinggemma": (0.6, 0.07), "qwen3-last": (0.6, 0.12)}
SENTENCES = [
    "A cat sits on the mat.",
    "Die Donau fließt ins Schwarze Meer. 日本語",
    "An NPU is a grid of small cores, which multiply matrices with little power. " * 6,
]


@pytest.fixture(scope="module")
def bert():
    return iron.llm.load_encoder(ROOT / "bert-cls")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "bert-cls", tmp_path / "bert")


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def assert_golden(encoder, name):
    expected, (most, distance) = decoders.expected(ROOT / name), LIMITS[name]
    states = encoder.hidden_states(expected["input_ids"])
    assert states.dtype == np.float32 and np.abs(states - expected["last_hidden_state"]).max() < most
    cases = decoders.tokens(ROOT / name)["cases"]
    for prompt in {case.get("prompt_name") for case in cases}:
        chosen = [index for index, case in enumerate(cases) if case.get("prompt_name") == prompt]
        texts = [cases[index]["text"] for index in chosen]
        with warnings.catch_warnings(action="ignore"):
            assert encoder.tokenize(texts, prompt) == [cases[index]["ids"] for index in chosen]
            errors = encoder.embed(texts, prompt) - expected["text_embeddings"][chosen]
        assert np.linalg.norm(errors, axis=1).max() < distance


@pytest.mark.first(1)
@pytest.mark.parametrize("quantize", [None, "bf16"])
@pytest.mark.parametrize("name", LIMITS)
def test_golden_encoders(name, quantize):
    assert_golden(iron.llm.load_encoder(ROOT / name, quantize), name)


@pytest.mark.extensive
@pytest.mark.parametrize("name", ["bert-cls", "embeddinggemma"])
def test_on_every_back_end(name, anywhere):
    encoder, expected = iron.llm.load_encoder(ROOT / name, **anywhere), decoders.expected(ROOT / name)
    ids = expected["input_ids"].tolist()
    assert np.linalg.norm(encoder.embed_ids([ids[:9], ids])[1] - expected["embedding"]) < LIMITS[name][1]


def test_a_text_gets_the_same_vector_in_any_batch(bert):
    rng = np.random.default_rng(0)
    texts = [rng.integers(5, 190, length).tolist() for length in rng.integers(1, 65, 40)]
    alone = np.concatenate([bert.embed_ids([ids]) for ids in texts[::8]])
    assert np.linalg.norm(bert.embed_ids(texts)[::8] - alone, axis=1).max() < 0.02
    assert bert.embed([]).shape == (0, 32) and bert.embed("a b").shape == (32,)


def test_batches_are_full_and_come_in_few_sizes():
    lengths = np.random.default_rng(0).integers(1, 257, 1000).tolist() + [1] * 300 + [3000]
    found = list(batching.batches(lengths))
    assert sorted(index for batch in found for index in batch) == list(range(len(lengths)))
    assert max(map(len, found)) <= batching.BATCH_TEXTS
    assert sum(batching.bucket(sum(lengths[i] for i in batch)) for batch in found) < 1.1 * sum(lengths)
    sizes = {tokens: batching.bucket(tokens) for tokens in range(1, 32769)}
    assert all(rows >= tokens for tokens, rows in sizes.items()) and len(set(sizes.values())) < 40


def test_a_long_text_is_cut_with_a_warning_and_a_huge_one_is_not_read_whole(bert, monkeypatch):
    seen, encode = [], bert._reader._tokenizer.encode
    monkeypatch.setattr(
        bert._reader._tokenizer, "encode", lambda text: seen.append(len(text)) or encode(text)
    )
    with pytest.warns(IronWarning, match="2 of 3 texts had more than the model's 64 tokens"):
        short, long, huge = bert.tokenize(["the", "the " * 100, "the " * 1_000_000])
    assert long == huge and len(long) == 64 and long[-1] == short[-1] and max(seen) < 10_000


@pytest.mark.parametrize("includes_prompt", [True, False])
def test_every_pooling(folder, bert, includes_prompt):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    edit(folder / "1_Pooling/config.json", pooling_mode=modes, include_prompt=includes_prompt)
    edit(folder / "config_sentence_transformers.json", prompts={"q": "the the "}, default_prompt_name="q")
    (folder / "modules.json").write_text(json.dumps(json.loads((folder / "modules.json").read_text())[:2]))
    states = bert.hidden_states(bert.tokenize(["the the name of it"])[0])
    first = 0 if includes_prompt else len(bert.tokenize(["the the"])[0]) - 1
    rows, weights = states[first:], np.arange(first, len(states)) + 1
    sums = rows.mean(0), rows.sum(0) / np.sqrt(len(rows)), weights @ rows / weights.sum()
    expected = np.concatenate([rows[-1], rows[0], rows.max(0), *sums])
    np.testing.assert_allclose(iron.llm.load_encoder(folder).embed("name of it"), expected, atol=1e-5)


def test_a_dense_step_with_its_bias_and_tanh(folder, bert):
    from safetensors.numpy import save_file

    rng = np.random.default_rng(0)
    weight, bias = rng.normal(0, 0.2, (10, 32)).astype("f"), rng.normal(size=10).astype("f")
    (folder / "3_Dense").mkdir()
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "3_Dense/model.safetensors")
    edit(folder / "3_Dense/config.json", in_features=32, out_features=10)
    dense = {"path": "3_Dense", "type": "sentence_transformers.base.modules.dense.Dense"}
    (folder / "modules.json").write_text(
        json.dumps([*json.loads((folder / "modules.json").read_text()), dense])
    )
    texts = [f"the {number}" for number in range(20)]
    expected = np.tanh(bert.embed(texts) @ weight.T + bias)
    np.testing.assert_allclose(iron.llm.load_encoder(folder).embed(texts), expected, atol=0.02)


@pytest.mark.extensive
def test_roberta_skips_padding_when_it_counts_positions(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_attention_heads": 1, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = transformers.RobertaConfig(
        vocab_size=99, max_position_embeddings=22, initializer_range=0.2, **sizes
    )
    judge = transformers.RobertaForMaskedLM(config).eval()
    judge.save_pretrained(tmp_path)
    ids, encoder = [0, 7, 1, 1, *range(20, 35), 2], iron.llm.load_encoder(tmp_path)
    with torch.no_grad():
        expected = judge.roberta(torch.tensor([ids])).last_hidden_state[0].numpy()
    assert np.abs(encoder.hidden_states(ids) - expected).max() < 0.2
    assert np.abs(encoder.embed_ids([ids])[0] - expected.mean(0)).max() < 0.1
    with pytest.raises(IronError, match="1 to 20 tokens"):
        encoder.hidden_states([*ids, 2])


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"hidden_act": "relu"}, "hidden_act"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"model_type": "mpnet"}, "mpnet.*an encoder must be bert"),
        ("config.json", {"num_hidden_layers": 1}, "layer.1.* is no part of a bert"),
        ("config.json", {"intermediate_size": 64}, r"has shape \[96, 32\]"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "none of its prompts"),
    ],
)
def test_what_would_change_the_result_is_refused(folder, file, changes, named):
    edit(folder / file, **changes)
    with pytest.raises(CheckpointError, match=named):
        iron.llm.load_encoder(folder)


@pytest.mark.parametrize(
    ("module", "named"),
    [
        ({"type": "custom.Normalize"}, "custom.Normalize"),
        ({"type": "sentence_transformers.Dense", "path": ".."}, "path"),
    ],
)
def test_an_odd_module_is_refused(folder, module, named):
    (folder / "modules.json").write_text(
        json.dumps([*json.loads((folder / "modules.json").read_text()), module])
    )
    with pytest.raises(CheckpointError, match=named):
        iron.llm.load_encoder(folder)


def test_bad_input_is_named(bert):
    for use, message in [
        (lambda: bert.embed(["a", 1]), "text 1 is 1"),
        (lambda: bert.embed(None), "list of strings"),
        (lambda: bert.embed(["a"], "passage"), "named query or document"),
        (lambda: bert.hidden_states([]), "1 to 80 tokens"),
        (lambda: bert.hidden_states([190]), "no token 190"),
        (lambda: bert.cost(81), "from 1 to the model's 80"),
        (lambda: iron.llm.load(ROOT / "embeddinggemma"), "load_encoder"),
        (lambda: iron.llm.load_encoder(decoders.locate("phi3-q5_1")), "not from GGUF"),
    ]:
        with pytest.raises(IronError, match=message):
            use()


def test_from_the_hub_and_refused_before_its_weights(hub, folder, bert):  # noqa: F811
    hub.add(folder)
    assert np.array_equal(iron.llm.load_encoder("owner/M").embed("the"), bert.embed("the"))
    edit(folder / "config.json", model_type="mpnet")
    hub.add(folder)
    hub.sent.clear()
    with pytest.raises(UnsupportedModelError):
        iron.llm.load_encoder("owner/M")
    assert "model.safetensors" not in hub.sent


def test_the_command(bert, tmp_path):
    def embed(*arguments, text=None):
        return CliRunner().invoke(main, ["embed", str(ROOT / "bert-cls"), *map(str, arguments)], input=text)

    expected = bert.embed(["café", "", "the name"])
    done = embed("café", "", "the name")
    assert np.array_equal([json.loads(line) for line in done.stdout.splitlines()], expected)
    assert "Weights: int8, quantized from f32" in done.stderr
    from_windows = "\ufeffcafé\r\n\r\nthe name\r\n".encode()
    assert np.array_equal(json.loads(embed("--json", text=from_windows).stdout)["embeddings"], expected)
    assert embed("-o", tmp_path / "v.npy", text="café\n\nthe name").stdout == ""
    assert embed("-o", tmp_path / "v.npy", "a").exit_code == 2
    assert np.array_equal(np.load(tmp_path / "v.npy"), expected)
    assert "not UTF-8" in embed(text="café".encode("latin-1")).stderr


@pytest.mark.parametrize("name", ["bert-cls", "embeddinggemma"])
@pytest.mark.first(1)
def test_all_batches_run_on_the_images_that_compile_builds(name, target):
    encoder = iron.llm.load_encoder(ROOT / name, target=target)
    images = {design.image for design in encoder.designs()}
    for texts in ([[5]], [[5] * 60] * 8):
        assert {design.image for design in encoder._program.designs(*encoder._inputs(texts))} <= images
    done = CliRunner().invoke(main, ["compile", "--model", str(ROOT / name), "--target", target, "--dry-run"])
    assert done.exit_code == 0 and all(image.name in done.stdout for image in images)


def published(name):
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"needs {name}: {error}")


@pytest.mark.extensive
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/roberta-base"])
def test_published_models_against_transformers(name):
    path = published(name)
    tokenizer, judge = (
        transformers.AutoTokenizer.from_pretrained(path),
        transformers.AutoModel.from_pretrained(path),
    )
    with torch.no_grad():
        states = [
            judge(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].numpy() for text in SENTENCES
        ]
    expected = unit(np.array([each.mean(0) for each in states]))
    assert (unit(iron.llm.load_encoder(path).embed(SENTENCES)) * expected).sum(1).min() > 0.999


@pytest.mark.extensive
def test_the_example_and_the_manual(capsys):
    path = published("sentence-transformers/all-MiniLM-L6-v2")
    done = subprocess.run(
        [sys.executable, manual.ROOT / "examples/semantic_search.py", path],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "NPU" in done.stdout.splitlines()[0]
    vectors = manual.run(*manual.snippets("docs/encoders.md"))["vectors"]
    assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.3
