"""A damaged GGUF file opens or gives a CheckpointError that names it: at once, and with little memory."""

import os
import random
import struct
import tracemalloc

import gguf
import pytest
from support.gguf_blocks import small_model

from iron import load_weights
from iron.errors import CheckpointError
from iron.limits import MAX_GGUF_ENTRIES, MAX_GGUF_ITEMS, MAX_HEADER_BYTES

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*scales are NaN")
HUGE = (1 << 63) - 1


@pytest.fixture
def file(tmp_path):
    return small_model(tmp_path / "m.gguf")[0][0]


def assert_refused(source, cause, named=None):
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=cause) as caught:
            load_weights(source)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
    assert str(named or source) in str(caught.value)


def patch(file, after, skip, layout, *values):
    """Overwrites what lies `skip` bytes after some text."""
    data = bytearray(file.read_bytes())
    struct.pack_into(f"<{layout}", data, data.index(after) + len(after) + skip, *values)
    file.write_bytes(data)


# A tensor's name is followed by its rank (4 bytes), sizes (8 each), type (4) and offset (8).
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ((b"GGUF", -4, "4s", b"tjgg"), "old GGML file"),
        ((b"GGUF", -4, "9s", b"<!DOCTYPE"), "not a GGUF file: it starts with b'<!DOCTYPE"),
        ((b"GGUF", -4, "24s", b"version https://git-lfs."), "git lfs pull"),
        ((b"GGUF", 0, "I", 1), "version 1 is too old"),
        ((b"GGUF", 0, "I", 4), "version 4 is unknown"),
        ((b"GGUF", 4, "Q", HUGE), "list of 9,223,372,036,854,775,807 tensors reaches byte"),
        ((b"GGUF", 4, "Q", 2), "damaged"),
        ((b"GGUF", 12, "Q", HUGE), "keys reaches byte"),
        ((b"GGUF", 20, "Q", HUGE), "the name of key 0 reaches byte"),
        ((b"general.architecture", 0, "I", 13), "'general.architecture' has the unknown value type 13"),
        ((b"general.architecture", 12, "B", 0xFF), "'general.architecture' is not UTF-8"),
        ((b"ggml.tokens", 8, "Q", HUGE), "'tokenizer.ggml.tokens' reaches byte"),
        ((b"ggml.tokens", 16, "Q", 1 << 32), "'tokenizer.ggml.tokens' reaches byte"),
        ((b"ggml.scores", 8, "Q", 1 << 20), "'tokenizer.ggml.scores' reaches byte"),
        ((b"ggml.scores", -6, "6s", b"tokens"), "comes twice"),
        ((b"llama.block_count", -17, "17sII", b"general.alignment", 4, 0), "power of two, but is 0"),
        ((b"llama.block_count", -17, "17sII", b"general.alignment", 4, 1 << 31), "ends at byte"),
        ((b"attn_q.weight", 0, "I", 5), "axes of tensor 'blk.0.attn_q.weight' is 5"),
        ((b"attn_q.weight", 4, "Q", 255), "attn_q.weight'.*Q4_K is blocks of 256 values, but it has 255"),
        ((b"attn_q.weight", 4, "QQ", 1 << 21, 0), "K is 2,097,152"),
        ((b"attn_q.weight", 4, "QQ", 1 << 32, 1 << 32), "attn_q.weight'.*number of elements"),
        ((b"attn_q.weight", 12, "Q", 1 << 20), "attn_q.weight' ends at byte"),
        ((b"attn_q.weight", 12, "Q", 1), "attn_norm.weight' follows a gap"),
        ((b"attn_q.weight", 12, "Q", 3), "attn_norm.weight' overlaps"),
        ((b"attn_q.weight", 20, "I", 999), "attn_q.weight'.*number 999, is not supported"),
        ((b"attn_q.weight", 24, "Q", HUGE), "attn_q.weight' ends at byte"),
        ((b"attn_q.weight", 24, "Q", 2), "attn_q.weight' has an offset that is not aligned"),
        ((b"ffn_down.weight", 12, "Q", 1), "its tensors end at byte"),
    ],
)
def test_a_damaged_header(file, change, cause):
    patch(file, *change)
    assert_refused(file, cause)


def test_a_cut_at_any_byte(file):
    for size in reversed(range(file.stat().st_size)):
        os.truncate(file, size)
        with pytest.raises(CheckpointError, match=r"m\.gguf: the file is truncated"):
            load_weights(file)


def test_a_big_endian_file(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", endianess=gguf.GGUFEndian.BIG)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert_refused(tmp_path / "m.gguf", "big-endian")


@pytest.mark.parametrize(
    ("counts", "value", "cause"),
    [
        ((MAX_GGUF_ENTRIES + 1, 0), b"", "number of tensors is 65,537, but the most we take"),
        ((0, MAX_GGUF_ENTRIES + 1), b"", "number of keys is 65,537, but the most we take"),
        ((0, 1), struct.pack("<IQ", 8, MAX_HEADER_BYTES), "header's size in bytes.*the most we take"),
        ((0, 1), struct.pack("<IIQ", 9, 0, MAX_GGUF_ITEMS + 1), "array items.*the most we take"),
        ((0, 1), struct.pack("<IIQ", 9, 9, MAX_GGUF_ENTRIES + 1), "array items.*the most we take"),
        ((0, 1), struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 2000, "nesting.*the most we take"),
    ],
    ids=["tensors", "keys", "header", "items", "arrays", "nesting"],
)
def test_limits_hold_in_a_file_that_is_large_enough(file, counts, value, cause):
    file.write_bytes(struct.pack("<4sIQQQs", b"GGUF", 3, *counts, 1, b"k") + value)
    os.truncate(file, 2 * MAX_HEADER_BYTES)
    assert_refused(file, cause)


def test_parts_that_are_missing_misnamed_or_mixed(tmp_path):
    (first, second, third), _ = small_model(tmp_path / "m.gguf", split_max_tensors=1)
    kept = second.rename(tmp_path / "sha256-5c1e")
    assert_refused(third, "part 2 of 3 is missing", second)
    assert_refused(kept, r"part 2 of 3.*name it NAME-00002-of-00003\.gguf")
    second.write_bytes(third.read_bytes())
    assert_refused(first, "its name says part 2 of 3, but it is part 3 of 3", second)
    patch(second, b"split.no", 4, "H", 1)
    assert_refused(first, "ffn_down.weight': it is stored twice", third)
    kept.rename(second)
    patch(second, b"split.tensors.count", 4, "i", 4)
    assert_refused(first, "part of another model", second)
    for part in (first, third):
        patch(part, b"split.tensors.count", 4, "i", 4)
    assert_refused(first, "should hold 4 tensors, but hold 3")
    first.unlink()
    assert_refused(tmp_path, "part 1 of 3 is missing", first)


def test_a_file_that_shrinks_after_opening(file):
    checkpoint = load_weights(file)
    os.truncate(file, 100)
    for read in (lambda: checkpoint["blk.0.ffn_down"], lambda: checkpoint.tensor("blk.0.attn_norm.weight")):
        with pytest.raises(CheckpointError, match=r"m\.gguf.*has changed since it was opened"):
            read()


def test_a_pipe_is_never_opened(tmp_path):
    os.mkfifo(tmp_path / "m.gguf")
    assert_refused(tmp_path, "not a regular file")


@pytest.mark.parametrize("split", [0, 2])
@pytest.mark.parametrize("rounds", [1500, pytest.param(15000, marks=pytest.mark.extensive)])
def test_fuzz(tmp_path, split, rounds):
    files, _ = small_model(tmp_path / "m.gguf", split_max_tensors=split)
    originals, rng, opened = [file.read_bytes() for file in files], random.Random(rounds), 0
    words = [0, 1, 2, 8, 9, 12, 30, 32, 39, 256, 1 << 20, 1 << 31, (1 << 32) - 1, HUGE, (1 << 64) - 1]
    for _ in range(rounds):
        index = rng.randrange(len(files))
        data = bytearray(originals[index])
        for _ in range(rng.choice([1, 1, 2, 5])):
            at, size = rng.randrange(min(420, len(data))), rng.choice([1, 4, 8])
            new = rng.choice([rng.randbytes(size), rng.choice(words).to_bytes(8, "little")[:size]])
            data[at : at + rng.choice([size, size, size, 0, 9])] = new
        files[index].write_bytes(data)
        try:
            checkpoint = load_weights(files[0])
        except CheckpointError as error:
            assert str(tmp_path) in str(error) and len(str(error)) < 1000
        else:
            opened += 1
            for name in checkpoint:
                if checkpoint.describe(name).scheme == "int8":
                    continue  # a type that is widened, which these random scales do not allow
                weight = checkpoint[name]
                assert weight.dequantize("f32").shape == checkpoint.describe(name).shape
            assert sum(checkpoint.tensor(name).nbytes for name in checkpoint.tensor_names) < 2000
        files[index].write_bytes(originals[index])
    assert rounds // 50 < opened < rounds // 2
