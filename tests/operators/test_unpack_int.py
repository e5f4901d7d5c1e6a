import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import golden
from support.arrays import layouts
from support.numerics import assert_ulps, leading_axes, random_bits, seeds

from iron.errors import IronTypeError, IronValueError
from iron.operators import UnpackInt

each_mode = pytest.mark.parametrize(("bits", "signed"), [(4, False), (4, True), (8, False), (8, True)])


def fields(packed, bits, signed):
    """Bit by bit."""
    stream = np.unpackbits(packed.view(np.uint8), axis=-1, bitorder="little")
    places = 2 ** np.arange(bits)
    places[-1] *= -1 if signed else 1
    values = stream.reshape(*stream.shape[:-1], stream.shape[-1] // bits, bits) @ places
    return values.astype(np.int8 if signed else np.uint8)


def test_the_lowest_field_comes_first(place):
    word = np.array([0x89ABCDEF], np.uint32).view(np.int32)
    assert UnpackInt(**place)(word).tolist() == [15, 14, 13, 12, 11, 10, 9, 8]
    assert UnpackInt(signed=True, **place)(word).tolist() == [-1, -2, -3, -4, -5, -6, -7, -8]
    assert UnpackInt(8, **place)(word).tolist() == [0xEF, 0xCD, 0xAB, 0x89]


def test_gptq_zero_points(on):
    v = golden.vectors("gptq_zero_wrap")
    assert_ulps(UnpackInt(**on)(v["gptqmodel.qzeros_v2"]), v["true_zeros"])


@each_mode
def test_every_byte_in_every_lane(bits, signed, place):
    packed = np.resize(np.arange(257).astype(np.uint8), 257 * 64)
    assert_ulps(UnpackInt(bits, signed, **place)(packed), fields(packed, bits, signed))


@each_mode
@given(leading_axes, st.integers(0, 3000), st.sampled_from([np.int32, np.uint8]), layouts, seeds)
def test_any_shape(bits, signed, place, rows, k, dtype, layout, seed):
    packed, op = random_bits((*rows, k), dtype, seed), UnpackInt(bits, signed, **place)
    assert_ulps(op(layout(packed)), fields(packed, bits, signed))
    assert_ulps(op.reference(layout(packed)), fields(packed, bits, signed))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: UnpackInt(3), IronValueError, "bits.*4, 8.*3"),
        (lambda: UnpackInt(4.0), IronValueError, "bits.*4.0"),
        (lambda: UnpackInt(signed="no"), IronValueError, "signed.*'no'"),
        (lambda: UnpackInt()(np.zeros(4, np.int16)), IronTypeError, "int32, uint8 or uint32.*int16"),
        (lambda: UnpackInt()(np.int32(1)), IronValueError, r"at least 1.*\(\)"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()
