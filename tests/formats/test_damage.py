"""A damaged checkpoint gives the right weights or an IronError, never anything else."""

import copy
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support import checkpoints
from support.checkpoints import compressed_group, compressed_settings, read_raw, write_checkpoint, write_raw

from iron.checkpoints import load_weights
from iron.errors import CheckpointError, IronError
from iron.limits import MAX_HEADER_BYTES

pytestmark = pytest.mark.filterwarnings("ignore::iron.errors.IronWarning", "error::RuntimeWarning")

MODELS = {
    "gptq": (
        checkpoints.gptq_layer(act_order=True),
        checkpoints.gptq_settings(
            desc_act=True, meta={"quantizer": ["x"]}, dynamic={"-:b": {}, "a": {"bits": 4}}
        ),
    ),
    "awq": (checkpoints.awq_layer(), checkpoints.awq_settings()),
    "autoround": (
        checkpoints.gptq_layer(bits=8),
        checkpoints.gptq_settings(quant_method="auto-round", extra_config={"a": {"bits": 8}}, act_bits=16),
    ),
    "packed": (
        checkpoints.packed_layer(sym=False, act_order=True),
        compressed_settings(
            compressed_group(symmetric=False, actorder="group") | {"input_activations": {"dynamic": True}},
            ignore=["re:b"],
        ),
    ),
    "fp8": (checkpoints.fp8_layer(), {"quant_method": "fp8", "weight_block_size": [16, 16]}),
}
REMOVED = object()
JUNK = [
    REMOVED,
    None,
    True,
    -1,
    0,
    1,
    3,
    1 << 31,
    1 << 70,
    0.5,
    float("inf"),
    "",
    "x",
    "(",
    "I32",
    "F32",
    "U8",
]
JUNK += [[], [0], [1 << 40, 1 << 40], [[]], {}, {"x": None}]


def places(value, path=()):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, child in children:
        yield (*path, key)
        yield from places(child, (*path, key))


def every_damage(original):
    for *path, last in places(original):
        for junk in JUNK:
            damaged = parent = copy.deepcopy(original)
            for key in path:
                parent = parent[key]
            if junk is REMOVED:
                del parent[last]
            else:
                parent[last] = junk
            yield damaged


def assert_right_or_refused(folder, dense):
    try:
        read = [weight.dequantize() for weight in load_weights(folder).values()]
    except IronError:
        return
    assert len(read) == 1
    assert_array_equal(read[0], dense)


def write(folder, model):
    (tensors, dense), quantization = MODELS[model]
    return write_checkpoint(folder, {"a": tensors}, quantization) / "model.safetensors", dense


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.extensive
def test_every_setting_replaced_by_junk(tmp_path, model):
    _, dense = write(tmp_path, model)
    for config in every_damage({"quantization_config": MODELS[model][1]}):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert_right_or_refused(tmp_path, dense)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.extensive
def test_every_header_field_replaced_by_junk(tmp_path, model):
    file, dense = write(tmp_path, model)
    header, data = read_raw(file)
    for damaged in every_damage(header):
        write_raw(file, damaged, data)
        assert_right_or_refused(tmp_path, dense)


@settings(max_examples=300)
@given(st.sampled_from(list(MODELS)), st.data())
@pytest.mark.extensive
def test_a_changed_or_lost_header_byte(tmp_path_factory, model, data):
    folder = tmp_path_factory.getbasetemp() / "damaged-header"
    file, dense = write(folder, model)
    raw = file.read_bytes()
    at = data.draw(st.integers(0, len(raw) - len(read_raw(file)[1]) - 1))
    new = data.draw(st.binary(max_size=1) | st.sampled_from([b"0", b"1", b"8", b" ", b'"', b"."]))
    file.write_bytes(raw[:at] + new + raw[at + 1 :])
    assert_right_or_refused(folder, dense)


@pytest.mark.parametrize(
    ("length", "message"), [(0, "only 0 bytes"), (50, "its header needs"), (-1, "tensor a.g_idx ends at")]
)
def test_truncation(tmp_path, length, message):
    file, _ = write(tmp_path, "gptq")
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(CheckpointError, match=rf"model\.safetensors: the file is truncated.*{message}"):
        load_weights(tmp_path)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04\x00\x00\x08\x08", "a pickle"),
        ((MAX_HEADER_BYTES + 1).to_bytes(8, "little"), "the most we take is 100,000,000"),
    ],
)
def test_files_that_are_something_else(tmp_path, start, message):
    (tmp_path / "model.safetensors").write_bytes(start)
    with pytest.raises(CheckpointError, match=message):
        load_weights(tmp_path)


def test_absurd_sizes_are_refused_from_the_header(tmp_path):
    file, _ = write(tmp_path, "awq")
    write_raw(file, {"x": {"dtype": "U8", "shape": [1 << 20, 1 << 20], "data_offsets": [0, 1 << 40]}}, b"")
    with pytest.raises(CheckpointError, match="elements of tensor x is 1,099,511,627,776"):
        load_weights(tmp_path)
    os.truncate(tmp_path / "config.json", MAX_HEADER_BYTES + 1)
    with pytest.raises(CheckpointError, match=r"config\.json: its size in bytes"):
        load_weights(tmp_path)


def test_a_file_that_changes_after_opening(tmp_path):
    file, _ = write(tmp_path, "awq")
    weights = load_weights(tmp_path)
    os.truncate(file, 100)
    with pytest.raises(CheckpointError, match="changed since it was opened"):
        weights["a"]
    file.unlink()
    with pytest.raises(CheckpointError, match="the file is missing"):
        weights["a"]
