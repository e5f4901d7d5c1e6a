"""What has been loaded keeps its values, or says that its file has changed. Errors name a weight's file."""

import os
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file
from support import decoders

import iron.llm
from iron import load_weights
from iron.errors import CheckpointError, IronWarning

IDS = [5, 300, 400]


def write_over(file):
    """Do as `cp` does, and then hide it from the file's size and time."""
    before = file.stat()
    file.write_bytes(bytes([17]) * before.st_size)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace(file):
    file.with_name("new").write_bytes(b"another model")
    file.with_name("new").replace(file)


HARMFUL = [write_over, lambda file: os.truncate(file, 0)]
HARMLESS = [replace, os.remove, os.utime, lambda file: file.rename(file.with_name("moved"))]


@pytest.fixture(params=["folder", "gguf"])
def files(request, tmp_path):
    """Give what is loaded, the file of its weights, and the name of its embedding."""
    if request.param == "gguf":
        file = shutil.copyfile(decoders.locate("llama-iq4_xs"), tmp_path / "m.gguf")
        return file, file, "token_embd"
    save_file(
        {"table.weight": np.arange(448 * 3, dtype=np.float16).reshape(448, 3)}, tmp_path / "model.safetensors"
    )
    return tmp_path, tmp_path / "model.safetensors", "table"


@pytest.mark.parametrize("change", HARMFUL + HARMLESS)
def test_a_table_gives_its_first_rows_or_an_error(files, change):
    source, file, name = files
    checkpoint = load_weights(source)
    whole = checkpoint[name].dequantize("f32") if name in checkpoint else checkpoint.tensor(f"{name}.weight")
    table = checkpoint.table(name)
    change(file)
    if change in HARMLESS:
        assert_array_equal(table(IDS), whole[IDS])
    else:
        with pytest.raises(CheckpointError, match=f"{file.name}: tensor {name}.weight: the file has changed"):
            table(IDS)


@pytest.mark.parametrize("change", HARMFUL)
def test_a_gguf_weight_and_a_model_outlive_their_file(tmp_path, change):
    file = shutil.copyfile(decoders.locate("llama-iq4_xs"), tmp_path / "m.gguf")
    weight, model = load_weights(file)["blk.0.ffn_up"], iron.llm.load(file)
    before = weight.dequantize("f32")
    change(file)
    assert_array_equal(weight.dequantize("f32"), before)
    with pytest.raises(CheckpointError, match="has changed"):
        model.logits(IDS)


def test_a_table_closes_its_file(files):
    before = len(os.listdir("/proc/self/fd"))
    load_weights(files[0]).table(files[2])
    assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.parametrize("quantize", [None, "int4", "bf16"])
@pytest.mark.parametrize("layer", ["model.layers.1.mlp.up_proj", "lm_head"])
def test_a_weight_that_is_not_finite_is_named(tmp_path, layer, quantize):
    folder, _ = decoders.random_model("qwen2", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors[f"{layer}.weight"][3, 4] = np.nan
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=rf"model\.safetensors: layer {layer}: .*\[3, 4\] is nan"):
        iron.llm.load(folder, quantize)


def test_a_norm_or_a_gguf_scale_that_is_not_finite_is_named(tmp_path):
    tensor = load_weights(decoders.locate("llama-iq4_xs"))._tensors["blk.0.ffn_up.weight"]
    data = bytearray(tensor.file.read_bytes())
    data[tensor.offset : tensor.offset + 2] = np.float16(np.inf).tobytes()
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.warns(IronWarning, match=r"m\.gguf: layer blk\.0\.ffn_up: some scales are NaN or Inf"):
        load_weights(tmp_path / "m.gguf")["blk.0.ffn_up"]
    norm = load_weights(tensor.file).tensor("output_norm.weight") * np.nan
    path = decoders.rewrite_gguf("llama-iq4_xs", tmp_path / "n.gguf", tensors={"output_norm.weight": norm})
    with pytest.warns(IronWarning, match=r"n\.gguf: tensor output_norm\.weight holds NaN"):
        iron.llm.load(path)
