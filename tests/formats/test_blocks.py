import copy
import pickle

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.gguf_blocks import TYPES, judged, random_blocks
from support.weights import FORMATS, random_weight

from iron.errors import IronTypeError, IronValueError
from iron.formats import BLOCK_SCHEMES, SCHEME_TABLE, BlockWeight, QuantizedWeight

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
KINDS = [*BLOCK_SCHEMES, *FORMATS, "act-order"]


def any_weight(kind, rows, seed=0):
    if kind in BLOCK_SCHEMES:
        return BlockWeight(kind, random_blocks(kind, rows, 3, seed))
    return random_weight((rows, 203), seed=seed, **FORMATS.get(kind, {"order": "shuffled"}))


@pytest.mark.parametrize("scheme", BLOCK_SCHEMES)
@settings(derandomize=True, max_examples=15)
@given(st.integers(1, 90), st.integers(1, 9), st.integers(0, 1 << 32))
def test_blocks_decode_as_the_gguf_package_does(scheme, rows, count, seed):
    blocks = random_blocks(scheme, rows, count, seed)
    assert_array_equal(BlockWeight(scheme, blocks).dequantize("f32"), judged(scheme, blocks))


@pytest.mark.parametrize("scheme", BLOCK_SCHEMES)
def test_the_table_describes_the_blocks(scheme):
    spec, weight = SCHEME_TABLE[scheme], BlockWeight(scheme, random_blocks(scheme, 64, 2))
    assert spec.gguf_type == TYPES[scheme]
    assert (spec.block.values, spec.block.nbytes) == gguf.GGML_QUANT_SIZES[TYPES[scheme]]
    assert len(np.unique(weight.codes)) == 1 << spec.bits and weight.codes.dtype == spec.code_dtype
    assert weight.scales.shape == (64, 2 * spec.block.values // spec.group_size)
    assert (weight.offsets is not None) == spec.offsets
    assert (weight.zeros == spec.zero_point).all() if spec.zero_point else weight.zeros is None


@pytest.mark.parametrize("kind", KINDS)
def test_rows_are_taken_and_joined_exactly(kind):
    weight = any_weight(kind, 9)
    dense = weight.dequantize()
    for rows in (slice(2, 7), slice(None, None, -2), [8, 0, 0, 3], np.uint8([4]), [], slice(20, 30)):
        assert_array_equal(weight.take_rows(rows).dequantize(), dense[rows])
        assert_array_equal(weight.unpack(rows).codes, weight.unpack().codes[rows])
    joined = QuantizedWeight.concatenate([weight.take_rows(slice(5, 9)), weight])
    assert_array_equal(joined.dequantize(), np.vstack([dense[5:], dense]))


def test_joining_widens_scales_and_fills_in_zero_points():
    parts = [random_weight((3, 64), "int8", 32), random_weight((2, 64), "int8", 32, np.float32, zeros=True)]
    assert_array_equal(
        QuantizedWeight.concatenate(parts).dequantize(), np.vstack([p.dequantize() for p in parts])
    )


def test_a_block_weight_keeps_the_bytes_it_is_given():
    blocks = random_blocks("q6_k", 4, 2)
    weight = BlockWeight("q6_k", blocks)
    assert weight.nbytes == 4 * 420 and np.shares_memory(weight.take_rows(slice(1, 3)).blocks, blocks)
    assert repr(weight) == "BlockWeight(q6_k, shape=(4, 512), nbytes=1680)"
    for twin in (pickle.loads(pickle.dumps(weight)), copy.deepcopy(weight)):
        assert_array_equal(twin.blocks, blocks)
        assert twin.scheme == "q6_k" and not twin.blocks.flags.writeable
    assert BlockWeight("q4_k", np.empty((3, 0), np.uint8)).unpack().offsets.shape == (3, 0)


def test_refusals():
    weight = any_weight("q4_0", 4)
    with pytest.raises(IronValueError, match="whole blocks of 144 bytes, but got 54"):
        BlockWeight("q4_k", weight.blocks)
    with pytest.raises(IronValueError, match="'q4_k', a GGUF type that we read"):
        QuantizedWeight.quantize(np.ones((1, 256)), "q4_k")
    for rows in ([4], [-1]):
        with pytest.raises(IronValueError, match=r"rows must be in 0\.\.3"):
            weight.take_rows(rows)
    with pytest.raises(IronTypeError, match="a slice or a list of integers"):
        weight.take_rows([0.5])
    for pair in ([weight, any_weight("iq4_nl", 4)], [any_weight("act-order", 2, seed) for seed in (0, 1)]):
        with pytest.raises(IronValueError, match="same scheme, K and groups"):
            QuantizedWeight.concatenate(pair)
