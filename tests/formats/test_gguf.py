import json
import pickle
import re
import shutil
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal
from support import golden
from support.gguf_blocks import judged, random_blocks, small_model, write_gguf

from iron import QuantizedWeight, load_weights
from iron.errors import CheckpointError, MissingLayerError
from iron.formats import BLOCK_SCHEMES

pytestmark = pytest.mark.filterwarnings(
    "error::iron.errors.IronWarning", "error::RuntimeWarning", "ignore:.*scales are NaN"
)
WIDENED = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"]
Type, Value = gguf.GGMLQuantizationType, gguf.GGUFValueType
MADE_BY_LLAMA_CPP = Path(__file__).parents[3] / "shared" / "golden" / "gguf"


def assert_holds(checkpoint, tensors):
    assert checkpoint.tensor_names == tuple(tensors)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            assert_array_equal(checkpoint[name.removesuffix(".weight")].dequantize("f32"), judged(*tensor))
        else:
            assert_array_equal(checkpoint.tensor(name), tensor, strict=True)


def stored(checkpoint, name):
    layer = name.removesuffix(".weight")
    return (
        checkpoint[layer].dequantize("f32") if layer in checkpoint else checkpoint.tensor(name).astype("f4")
    )


@pytest.mark.parametrize("alignment", [1, 32, 4096])
def test_every_type(tmp_path, alignment):
    dense = np.random.default_rng(0).standard_normal((3, 7), np.float32)
    tensors = {f"{scheme}.weight": (scheme, random_blocks(scheme, 5, 3)) for scheme in BLOCK_SCHEMES}
    tensors |= {"f32.weight": dense, "f16.weight": dense.astype(np.float16), "q4_0.bias": dense[0]}
    (file,) = write_gguf(tmp_path / "m.gguf", tensors, lambda writer: writer.add_custom_alignment(alignment))
    checkpoint = load_weights(file)
    assert_holds(checkpoint, tensors)
    assert tuple(checkpoint) == BLOCK_SCHEMES
    assert checkpoint.dense_names == ("f32.weight", "f16.weight", "q4_0.bias")
    for name, weight in checkpoint.items():
        assert isinstance(weight, QuantizedWeight) and weight.nbytes == tensors[f"{name}.weight"][1].nbytes
        expected = weight.shape, name, weight.group_size, weight.scales.dtype, weight.zeros is not None, False
        assert checkpoint.describe(name) == expected
    assert_array_equal(checkpoint.tensor("q6_k.weight"), tensors["q6_k.weight"][1])
    with pytest.raises(MissingLayerError, match=r"m\.gguf has no quantized layer.*stored unquantized"):
        checkpoint["f16"]


def test_bf16_and_a_stack_of_experts(tmp_path):
    dense, experts = np.arange(6).astype(bfloat16).reshape(2, 3), random_blocks("mxfp4_gguf", 6, 2)
    tensors = {"a": (Type.BF16, dense.view(np.uint8)), "b.weight": ("mxfp4_gguf", experts.reshape(3, 2, -1))}
    checkpoint = load_weights(*write_gguf(tmp_path / "m.gguf", tensors))
    assert_array_equal(checkpoint.tensor("a"), dense, strict=True)
    assert_array_equal(checkpoint["b"].dequantize("f32"), judged("mxfp4_gguf", experts))


def test_metadata_of_every_type(tmp_path):
    values = {
        **dict.fromkeys((Value.UINT8, Value.UINT16, Value.UINT32), 200),
        **dict.fromkeys((Value.INT8, Value.INT16, Value.INT32), -100),
        Value.UINT64: 2**64 - 1,
        Value.INT64: -(2**63),
        Value.FLOAT32: 0.25,
        Value.FLOAT64: 0.1,
        Value.BOOL: True,
        Value.STRING: "\ufeff▁é\0",
    }

    def metadata(writer):
        for kind, value in values.items():
            writer.add_key_value(f"One.{kind.name}", value, kind)
            writer.add_key_value(f"many.{kind.name}", [value] * 3, Value.ARRAY, kind)
        writer.add_array("nested", [[1, 2], ["a"]])

    config = load_weights(*write_gguf(tmp_path / "vocabulary.gguf", {}, metadata)).config
    expected = {"general.architecture": "llama", "nested": [[1, 2], ["a"]]}
    for kind, value in values.items():
        expected |= {f"One.{kind.name}": value, f"many.{kind.name}": [value] * 3}
    assert json.dumps(config, sort_keys=True) == json.dumps(expected, sort_keys=True)


@pytest.mark.parametrize("kind", [kind for kind in Type if kind.name not in ("F32", "F16", "BF16", "MXFP4")])
def test_other_types_are_refused_by_name(tmp_path, kind):
    data = np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    (file,) = write_gguf(tmp_path / "m.gguf", {"blk.3.ffn_up.weight": (kind, data)})
    if kind.name.lower() in BLOCK_SCHEMES:
        assert load_weights(file)["blk.3.ffn_up"].scheme == kind.name.lower()
    elif kind.name in WIDENED:
        assert load_weights(file)["blk.3.ffn_up"].scheme == "int8"
    else:
        with pytest.raises(
            CheckpointError, match=rf"m\.gguf.*blk\.3\.ffn_up\.weight.*type, {kind.name}, is not"
        ):
            load_weights(file)


@pytest.mark.parametrize("name", WIDENED)
def test_a_low_bit_type_is_widened(tmp_path, name):
    blocks = np.random.default_rng(0).integers(0, 256, (120, gguf.GGML_QUANT_SIZES[Type[name]][1]), np.uint8)
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.dequantize(blocks, Type[name])).all(axis=1)
    data = blocks[is_finite][:80].reshape(40, -1)
    checkpoint = load_weights(*write_gguf(tmp_path / "m.gguf", {"a.weight": (Type[name], data)}))
    exact, values = gguf.dequantize(data, Type[name]), checkpoint["a"].dequantize("f32")
    assert values.shape == checkpoint.describe("a").shape == (40, 512)
    largest = np.abs(exact).reshape(-1, 32).max(axis=1, keepdims=True)
    assert (np.abs(values - exact).reshape(-1, 32) <= 0.004 * largest).all()
    assert_array_equal(checkpoint.table("a")([7, 3]), values[[7, 3]])


def test_opening_and_a_table_hold_little(tmp_path):
    blocks = random_blocks("q4_k", 16384, 8)
    (file,) = write_gguf(tmp_path / "m.gguf", {"a.weight": ("q4_k", blocks)})
    tracemalloc.start()
    row = load_weights(file).table("a")([4000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < blocks.nbytes // 10
    assert_array_equal(row, judged("q4_k", blocks[4000:4001]))


def test_zeros_after_the_tensors_and_a_name_in_latin_1(tmp_path):
    (file,) = write_gguf(tmp_path / "m.gguf", {"a": np.ones(3, np.float32)}, lambda w: w.add_name("Mod?le"))
    file.write_bytes(file.read_bytes().replace(b"Mod?le", "Modèle".encode("latin-1")) + bytes(5000))
    checkpoint = load_weights(file)
    assert checkpoint.config["general.name"] == "Mod\ufffdle" and checkpoint.tensor("a").tolist() == [1, 1, 1]


def test_a_file_is_known_by_its_magic(tmp_path):
    (file,), tensors = small_model(tmp_path / "m.gguf")
    for name in ("sha256-74701a8c35f6", "My Modèle [1].GGUF", "model.bin"):
        file = file.rename(tmp_path / name)
        assert_holds(load_weights(file), tensors)
        if name != "model.bin":
            assert load_weights(tmp_path).gguf == file


def test_version_2_has_the_same_layout(tmp_path):
    (file,), tensors = small_model(tmp_path / "m.gguf")
    file.write_bytes(b"GGUF\2" + file.read_bytes()[5:])
    assert_holds(load_weights(file), tensors)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_part_opens_a_split_file(tmp_path, small_first_shard):
    files, tensors = small_model(
        tmp_path / "m.gguf", split_max_tensors=1, small_first_shard=small_first_shard
    )
    assert len(files) == 3 + small_first_shard
    for source in (*files, tmp_path):
        checkpoint = load_weights(source)
        assert_holds(checkpoint, tensors)
        assert checkpoint.gguf == files[0] and checkpoint.config["tokenizer.ggml.tokens"][1] == "é"
    assert_holds(pickle.loads(pickle.dumps(checkpoint)), tensors)


def test_a_folder(tmp_path):
    (file,), _ = small_model(tmp_path / "m-Q4_0-imatrix.gguf")
    for name in ("mmproj-F16.gguf", "m.imatrix.gguf", "._m.gguf"):
        shutil.copy(file, tmp_path / name)
    (tmp_path / "config.json").write_text("not read")
    (tmp_path / "LICENSE").write_text("no model")
    assert load_weights(tmp_path).gguf == file
    small_model(tmp_path / "m-Q8_0.gguf", split_max_tensors=2)
    listed = re.escape("any of m-Q4_0-imatrix.gguf, m-Q8_0-00001-of-00002.gguf could be the model")
    with pytest.raises(CheckpointError, match=listed):
        load_weights(tmp_path)


def test_a_folder_of_safetensors_stays_one_with_a_gguf_file_in_it(tmp_path):
    folder = shutil.copytree(golden.checkpoint("awq-4bit-g32"), tmp_path / "model")
    (file,), tensors = small_model(folder / "converted.gguf")
    assert load_weights(folder).gguf is None and "model.layers.0.mlp.down_proj" in load_weights(folder)
    assert_holds(load_weights(file), tensors)


@pytest.mark.extensive
@pytest.mark.skipif(not MADE_BY_LLAMA_CPP.is_dir(), reason="needs ../shared/golden/gguf")
def test_files_made_by_llama_cpp():
    files = sorted(MADE_BY_LLAMA_CPP.glob("*.gguf"))
    assert files
    for file in files:
        checkpoint, reader = load_weights(file), gguf.GGUFReader(file)
        for tensor in reader.tensors:
            assert_array_equal(
                stored(checkpoint, tensor.name), gguf.dequantize(tensor.data, tensor.tensor_type)
            )
        if file == checkpoint.gguf:
            fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
            assert checkpoint.config == {key: field.contents() for key, field in fields.items()}
        stem = re.sub(r"-\d+-of-\d+$", "", file.stem)
        expected, _ = golden.read_safetensors(file.with_name(f"{stem}.expected.safetensors"))
        for name in expected.keys() - {"input_ids", "logits"}:
            assert_array_equal(stored(checkpoint, name)[: len(expected[name])], expected[name])
