"""Random GGUF blocks, and what the `gguf` package makes of them."""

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
