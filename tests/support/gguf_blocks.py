"""Random GGUF blocks and files, and what the `gguf` package makes of them."""

import gguf
import numpy as np

from iron.formats import BLOCK_SCHEMES

TYPES = {name: gguf.GGMLQuantizationType[name.removesuffix("_gguf").upper()] for name in BLOCK_SCHEMES}


def random_blocks(scheme, rows, count, seed=0):
    """`count` blocks a row of arbitrary bytes, so that scales may be anything: subnormal, Inf or NaN."""
    size = gguf.GGML_QUANT_SIZES[TYPES[scheme]][1]
    return np.random.default_rng(seed).integers(0, 256, (rows, count * size), np.uint8)


def judged(scheme, blocks):
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, TYPES[scheme])


def write_gguf(path, tensors, metadata=lambda writer: None, **options):
    """Writes with the `gguf` package. A tensor is an array, or (type, bytes). Gives the files."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    metadata(writer)
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
        writer.add_tensor(name, data, raw_dtype=TYPES.get(kind, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def small_model(path, **options):
    """Two layers and a norm, with a vocabulary. Gives the files, and the tensors as they were written."""

    def metadata(writer):
        writer.add_block_count(1)
        writer.add_token_list(["a", "é", "<eos>"])
        writer.add_token_scores([0.5, -1.0, 2.0])

    tensors = {
        "blk.0.attn_q.weight": ("q4_k", random_blocks("q4_k", 2, 1)),
        "blk.0.attn_norm.weight": np.arange(5, dtype=np.float32),
        "blk.0.ffn_down.weight": ("q8_0", random_blocks("q8_0", 8, 2)),
    }
    return write_gguf(path, tensors, metadata, **options), tensors
