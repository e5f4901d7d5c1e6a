"""The same values in odd places in memory."""

import numpy as np
from hypothesis import strategies as st

GUARD, JUNK = 256, 0xA5


def read_only(array):
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    moved[...] = array
    return moved


def byte_swapped(array):
    return array.byteswap().view(array.dtype.newbyteorder())


def strided(array):
    sparse = np.zeros((*array.shape, 3), array.dtype)[..., 1]
    sparse[...] = array
    return sparse


def backwards(array):
    return np.flip(np.flip(array).copy()) if array.ndim else array


def column_major(array):
    return array.copy(order="F")


LAYOUTS = [read_only, unaligned, byte_swapped, strided, backwards, column_major]
layouts = st.sampled_from([np.asarray, *LAYOUTS])


class Guarded:
    """An array of junk, shaped like another, between bytes that nothing may touch."""

    def __init__(self, like):
        self._raw = np.full(like.nbytes + 2 * GUARD, JUNK, np.uint8)
        self.array = np.ndarray(like.shape, like.dtype, self._raw, GUARD)

    @property
    def intact(self):
        return (self._raw[:GUARD] == JUNK).all() and (self._raw[-GUARD:] == JUNK).all()
