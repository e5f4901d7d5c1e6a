"""Outputs of public quantizers, unpacked from tests/data once a process. See tests/data/README.md."""

import atexit
import functools
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

ARCHIVE = Path(__file__).parent.parent / "data" / "golden.tar.xz"

CHECKPOINTS = [
    "autoround-gptq-4bit-g128-negative-scales",
    "awq-4bit-g128",
    "awq-4bit-g32",
    "ct-fp8-block",
    "ct-fp8-channel-dynamic",
    "ct-fp8-tensor-static",
    "ct-mxfp4",
    "ct-mxfp8",
    "ct-w4a16-g128",
    "ct-w4a16-g128-asym",
    "ct-w4a16-g64-actorder",
    "ct-w8a16",
    "ct-w8a8-dynamic",
    "fp8-block128-scale-inv",
    "gptq-2bit-g32-asym",
    "gptq-3bit-g64-asym",
    "gptq-4bit-channelwise",
    "gptq-4bit-g128-sym",
    "gptq-4bit-g32-actorder-asym",
    "gptq-4bit-g64-asym-zero-wrap",
    "gptq-8bit-g128-sym",
    "gptq-v2-4bit-g64-asym",
]

DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


@functools.cache
def root():
    """Each process unpacks its own copy, so parallel workers never meet."""
    folder, owner = tempfile.mkdtemp(prefix="iron-golden-"), os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(folder, ignore_errors=True))
    with tarfile.open(ARCHIVE) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # new in Python 3.11.4
        archive.extractall(folder)
    return Path(folder)


def read_safetensors(path):
    """`(tensors, metadata)`, read apart from the library's own reader."""
    data = Path(path).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    notes = header.pop("__metadata__", {})
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        flat = np.frombuffer(data[start + begin : start + end], DTYPES[entry["dtype"]])
        tensors[name] = flat.reshape(entry["shape"]).copy()
    return tensors, notes


def checkpoint(name):
    """The folder of a golden checkpoint. Copy it before changing anything."""
    return root() / "checkpoints" / name


def expected(name):
    """Two dequantized layers of a checkpoint, with `input_ids`, `logits` and mostly `logits_tool`."""
    return read_safetensors(checkpoint(name) / "expected.safetensors")[0]


def vectors(name):
    return read_safetensors(root() / "vectors" / f"{name}.safetensors")[0]


def metadata(name):
    """A vector file's metadata, as strings."""
    return read_safetensors(root() / "vectors" / f"{name}.safetensors")[1]


def edge_rows(name):
    """The names of the rows of an MX vector file's `edge.*` tensors."""
    return json.loads(metadata(name)["edge_rows"])
