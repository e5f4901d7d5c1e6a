import errno
import json
import signal
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors
from support.checkpoints import write_checkpoint

from iron import QuantizedWeight, load_weights
from iron.checkpoints import quantize, roles
from iron.formats import SCHEMES

CONFIG = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
LAYERS = {"model.layers.0.mlp.up_proj": (35, 64), "model.layers.0.mlp.down_proj": (64, 96)}
OTHERS = {"model.embed_tokens": (11, 64), "model.layers.0.mlp.gate": (4, 64), "model.norm": (3,)}


def dense_model(folder, shapes=LAYERS | OTHERS):
    rng = np.random.default_rng(0)
    layers = {
        name: {"weight": rng.normal(size=shape).astype(ml_dtypes.bfloat16)} for name, shape in shapes.items()
    }
    return write_checkpoint(folder, layers, None, config=CONFIG, shards=2)


@pytest.fixture
def dense(tmp_path):
    return dense_model(tmp_path / "dense")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_reads_back_bit_for_bit_and_reports_the_truth(iron, dense, out, scheme):
    report = iron("quantize", dense, "--scheme", scheme, "-o", out, "--json")
    source, saved = load_weights(dense), load_weights(out)
    assert set(saved) == set(LAYERS)
    for name in LAYERS:
        values = source.tensor(f"{name}.weight")
        expected, weight = QuantizedWeight.quantize(values, scheme), saved[name]
        assert (weight.scheme, weight.scales.dtype) == (scheme, expected.scales.dtype)
        assert weight.codes.tobytes() == expected.codes.tobytes()
        assert np.array_equal(weight.scales, expected.scales) and np.array_equal(weight.zeros, expected.zeros)
        values = values.astype(np.float64)
        error = np.linalg.norm(weight.dequantize() - values) / np.linalg.norm(values)
        assert report["layers"][name] == pytest.approx(error)
    for name in OTHERS:
        assert saved.tensor(f"{name}.weight").tobytes() == source.tensor(f"{name}.weight").tobytes()
    stored = safetensors.deserialize((out / "model.safetensors").read_bytes())
    assert report["bytes_after"] == sum(len(tensor["data"]) for _, tensor in stored)
    assert report["bytes_before"] == sum(2 * np.prod(shape) for shape in (LAYERS | OTHERS).values())


def test_the_tokenizer_and_templates_come_along_as_plain_utf8(iron, dense, out):
    (dense / "additional_chat_templates").mkdir()
    kept = {"tokenizer.model": b"\xff\x00", "merges.txt": b"a b", "additional_chat_templates/rag.jinja": b"x"}
    for name, data in (kept | {"pytorch_model.bin": b"x", "trainer_state.json": b"{}"}).items():
        (dense / name).write_bytes(data)
    (dense / "chat_template.jinja").write_text("é", "utf-8-sig")
    (dense / "tokenizer_config.json").write_text('{"eos_token": "é"}', "utf-16")
    said = iron("quantize", dense, "-o", out).stdout
    assert "2 layers in int4" in said and "kB before" in said and "error" in said
    names = {str(path.relative_to(out)) for path in out.rglob("*.*")}
    assert names == {
        *kept,
        "config.json",
        "model.safetensors",
        "chat_template.jinja",
        "tokenizer_config.json",
    }
    assert all((out / name).read_bytes() == data for name, data in kept.items())
    assert (out / "chat_template.jinja").read_text("utf-8") == "é"
    assert json.loads((out / "tokenizer_config.json").read_text("utf-8")) == {"eos_token": "é"}


def test_the_head_and_skipped_layers(iron, dense, out):
    iron("quantize", dense, "-o", out, "--lm-head", "--skip", "up_*")
    saved = load_weights(out)
    assert set(saved) == {"lm_head", "model.layers.0.mlp.down_proj"}
    assert saved.config["tie_word_embeddings"] is False
    expected = QuantizedWeight.quantize(saved.tensor("model.embed_tokens.weight"), "int4")
    assert np.array_equal(saved["lm_head"].dequantize(), expected.dequantize())


def test_ragged_blocks_stay_dense(iron, tmp_path, out):
    source = dense_model(tmp_path / "dense", LAYERS | {"model.odd_proj": (8, 40)})
    assert "model.odd_proj, stay dense" in iron("quantize", source, "-o", out, "--scheme", "mxfp4").stderr
    assert set(load_weights(out)) == set(LAYERS)


def test_nothing_is_overwritten_unasked(iron, dense, out, tmp_path, monkeypatch):
    out.mkdir()
    iron("quantize", dense, "-o", out)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/config.json").write_text("mine")
    (tmp_path / "link").symlink_to(dense)
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    for words, message in [
        ([out], "replace it with --force"),
        (["notes", "--force"], "no model"),
        (["notes/config.json", "--force"], "is a file"),
        (["notes/config.json/inner"], "cannot write"),
        (["link", "--force"], "would be lost"),
        (["link/", "--force"], "would be lost"),
        ([""], "needs a name"),
    ]:
        assert message in iron("quantize", dense, "-o", *words, status=1).stderr
    assert contents(tmp_path) == before
    iron("quantize", dense, "-o", out, "--scheme", "int8", "--force")
    assert {weight.scheme for weight in load_weights(out).values()} == {"int8"}
    assert contents(tmp_path).keys() == before.keys()


def no_space():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("mishap", "status"),
    [
        (no_space, 1),
        (lambda: signal.raise_signal(signal.SIGTERM), 130),
        (lambda: signal.raise_signal(signal.SIGHUP), 130),
    ],
)
def test_a_run_that_stops_midway_changes_nothing(
    iron, dense, out, tmp_path, monkeypatch, mishap, status, request
):
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The suite may run under nohup.
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, previous))
    iron("quantize", dense, "-o", out)
    before = contents(tmp_path)
    monkeypatch.setattr(quantize, "_report", lambda *_: mishap())
    for destination in (out, tmp_path / "new"):
        iron("quantize", dense, "-o", destination, "--force", status=status)
    assert contents(tmp_path) == before


def test_bad_input(iron, dense, out, tmp_path):
    iron("quantize", dense, "-o", tmp_path / "done")
    nan = write_checkpoint(tmp_path / "nan", {"a.fc": {"weight": np.full((2, 32), np.nan, "f4")}}, None)
    adapted, damaged = dense_model(tmp_path / "adapted"), dense_model(tmp_path / "damaged")
    (adapted / "adapter_config.json").write_text("{}")
    (damaged / "tokenizer.json").write_text("{")
    for words, message in [
        ([tmp_path / "done"], "quantized already"),
        ([nan], "safetensors: layer a.fc: dense must be finite"),
        ([nan, "--lm-head"], "no causal language model"),
        ([adapted], "adapter_config.json"),
        ([damaged], "tokenizer.json"),
        ([dense, "--skip", "nothing"], "no module's name"),
        ([dense, "--skip", "mlp"], "no linear layer left"),
        ([dense, "--scheme", "mxfp4", "--group-size", 64], "group_size must be 32"),
    ]:
        assert message in iron("quantize", *words, "-o", out, status=1).stderr
        assert not out.exists() and not list(tmp_path.glob(".*"))


def test_memory_does_not_grow_with_the_layers(iron, tmp_path):
    def peak(count):
        source = dense_model(tmp_path / f"in{count}", {f"h.{i}.fc": (256, 512) for i in range(count)})
        tracemalloc.start()
        try:
            iron("quantize", source, "-o", tmp_path / f"out{count}", "--scheme", "int8")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(24) < peak(2) + 4 * 256 * 512


def test_it_needs_no_torch(dense, out):
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None); from iron.cli import main; main()"
    )
    subprocess.run([sys.executable, "-c", script, "quantize", dense, "-o", out], check=True)
    assert len(load_weights(out)) == len(LAYERS)


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("table", "wpe shared a.position_embeddings a.0.relative_attention_bias a.embed_tokens.3"),
        ("head", "lm_head embed_out language_model.lm_head cls.predictions.decoder"),
        ("router", "a.0.block_sparse_moe.gate a.0.feed_forward.router a.0.router.layer"),
        ("linear", "a.0.mlp.gate_proj a.project_in a.embedding_projection a.0.output.dense"),
    ],
)
def test_what_names_say(role, names):
    assert {roles.role(name) for name in names.split()} == {role}
