"""Where a model's files and settings are found."""

import json
import re
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.checkpoints import (
    awq_layer,
    compressed_settings,
    gptq_layer,
    gptq_settings,
    packed_layer,
    write_checkpoint,
    write_safetensors,
)

from iron.checkpoints import load_weights
from iron.errors import CheckpointError, IronWarning

pytestmark = pytest.mark.filterwarnings("error::iron.errors.IronWarning")
TENSORS, DENSE = gptq_layer(v2=True)
SETTINGS = gptq_settings(checkpoint_format="gptq_v2")
INDEX = "model.safetensors.index.json"


def assert_reads(source, dense=DENSE):
    assert_array_equal(load_weights(source)["a"].dequantize(), dense)


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "mon modèle 模型 [v2]", {"a": TENSORS}, SETTINGS)


@pytest.fixture
def sharded(tmp_path):
    return write_checkpoint(tmp_path / "sharded", {"a": TENSORS}, SETTINGS, shards=3)


def test_shards_with_and_without_their_index(sharded):
    write_safetensors(sharded / "consolidated.safetensors", {"a.scales": np.ones(1)})
    assert_reads(sharded)
    (sharded / INDEX).unlink()
    assert_reads(sharded)


@pytest.mark.parametrize("index", [True, False])
def test_a_missing_shard(sharded, index):
    (sharded / "model-00002-of-00003.safetensors").unlink()
    if not index:
        (sharded / INDEX).unlink()
    with pytest.raises(CheckpointError, match=r"00002-of-00003\.safetensors: this shard is missing"):
        load_weights(sharded)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("../outside.safetensors", "outside the folder"),
        ("sub/../../outside.safetensors", "outside the folder"),
        ("{tmp}/outside.safetensors", "outside the folder"),
        ("pytorch_model.bin", "never load"),
        ("nul\0.safetensors", "shard is missing"),
        ("", "not a regular file"),
        ("model-00002-of-00003.safetensors", "a.qweight is missing"),
        (7, "must be a name"),
    ],
)
def test_a_bad_index(sharded, tmp_path, file, message):
    write_safetensors(tmp_path / "outside.safetensors", {"a.qweight": TENSORS["qweight"]})
    index = json.loads((sharded / INDEX).read_text())
    index["weight_map"]["a.qweight"] = file.format(tmp=tmp_path) if isinstance(file, str) else file
    (sharded / INDEX).write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match=message):
        load_weights(sharded)


def test_a_stale_index_warns(folder):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"a.qweight": "gone.safetensors"}}))
    with pytest.warns(IronWarning, match="reading model.safetensors"):
        assert_reads(folder)


def test_other_file_names(folder):
    file = (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    for stray in ("expected.safetensors", "adapter_model.safetensors", "._model.safetensors"):
        (folder / stray).write_bytes(b"junk")
    assert_reads(folder)
    (folder / "gptq_model-8bit.safetensors").write_bytes(b"junk")
    with pytest.raises(CheckpointError, match="give the file's own path"):
        load_weights(folder)
    assert_reads(file)
    (folder / "quantize_config.json").write_text(json.dumps({"model_file_base_name": file.stem}))
    assert_reads(folder)


def test_links_as_in_the_hub_cache(folder, tmp_path):
    file = folder / "model.safetensors"
    file.symlink_to(file.rename(tmp_path / "blob"))
    assert_reads(folder)
    assert_reads(file)


@pytest.mark.parametrize(
    ("file", "settings", "layer"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}, gptq_layer()),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, awq_layer()),
        ("config.json", {"compression_config": compressed_settings()}, packed_layer()),
        ("config.json", {"text_config": {"quantization_config": gptq_settings()}}, gptq_layer()),
    ],
)
def test_settings_elsewhere(tmp_path, file, settings, layer):
    write_checkpoint(tmp_path, {"a": layer[0]}, None)
    (tmp_path / file).write_text(json.dumps(settings))
    assert_reads(tmp_path, layer[1])


def test_a_side_file_fills_gaps_and_loses_disputes(tmp_path):
    write_checkpoint(tmp_path, {"a": TENSORS}, gptq_settings())
    (tmp_path / "quantize_config.json").write_text(json.dumps(SETTINGS | {"bits": 8}))
    with pytest.warns(IronWarning, match="gives bits as 8.*with 4"):
        assert_reads(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    "case", [str.upper, str.title, lambda key: re.sub("_(.)", lambda m: m[1].upper(), key)]
)
def test_encodings_and_letter_cases(folder, encoding, case):
    settings = {case(key): str(value).upper() for key, value in SETTINGS.items()}
    config = {case("model_type"): "é", "label2id": {"Yes": 1}, case("quantization_config"): settings}
    (folder / "config.json").write_text(json.dumps(config, ensure_ascii=False), encoding=encoding)
    assert_reads(folder)
    config = load_weights(folder).config
    assert config["model_type"] == "é" and config["label2id"] == {"Yes": 1}


@pytest.mark.parametrize("encoding", ["cp1251", "shift_jis"])
def test_an_encoding_is_never_guessed(folder, encoding):
    (folder / "config.json").write_text('{"name": "Да"}', encoding=encoding)
    with pytest.raises(
        CheckpointError, match=r"config\.json: the file is damaged, or was not saved as UTF-8"
    ):
        load_weights(folder)


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16", "utf-8-sig"])
def test_a_safetensors_header_is_plain_utf_8(tmp_path, encoding):
    header = '{"é": {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}}'.encode(encoding)
    (tmp_path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(CheckpointError, match=r"model\.safetensors: the safetensors header.*(?i:utf-8)"):
        load_weights(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[]", "must be a JSON object"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ('{"bits": 4, "BITS": 8}', "bits is given twice"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_bad_config(folder, text, message):
    (folder / "config.json").write_text(text)
    with pytest.raises(CheckpointError, match=rf"config\.json: .*{message}"):
        load_weights(folder)


def test_pickles_are_never_loaded(folder):
    file = (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    for source in (folder, file):
        with pytest.raises(CheckpointError, match=r"pytorch_model\.bin: pickled weights"):
            load_weights(source)


def test_the_config_may_name_the_weights(tmp_path):
    write_checkpoint(tmp_path, {"tuned": gptq_layer()[0]}, None)
    (tmp_path / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    config = {"transformers_weights": "tuned.safetensors"}
    write_checkpoint(tmp_path, {"base": gptq_layer()[0]}, gptq_settings(), config=config)
    assert list(load_weights(tmp_path)) == ["tuned"]
    (tmp_path / "tuned.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"config\.json: transformers_weights"):
        load_weights(tmp_path)


def test_opening_reads_nothing_and_reading_keeps_nothing(tmp_path):
    layer = {
        "qweight": np.zeros((128, 2048), np.int32),
        "qzeros": np.zeros((8, 256), np.int32),
        "scales": np.ones((8, 2048), np.float16),
    }
    write_checkpoint(tmp_path, {f"layers.{i}": layer for i in range(12)}, gptq_settings(group_size=128))
    tracemalloc.start()
    weights = load_weights(tmp_path)
    opened = tracemalloc.get_traced_memory()[1]
    sizes = [weights[name].nbytes for name in weights]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert opened < sizes[0] / 4 and peak < 2.5 * sizes[0]
    assert list(weights) == [f"layers.{i}" for i in range(12)]
