"""Moving packed bits about, without ever widening a whole layer."""

from collections.abc import Iterator

import numpy as np

from iron.formats.minifloat import pack_nibbles
from iron.tensors import as_bytes

CHUNK_ELEMENTS = 1 << 16  # a chunk's temporaries stay in the CPU's cache


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def by_periods(start: int, stop: int, period: int) -> list[tuple[int, int, int]]:
    """Return the start, length and count of what lies before, in and after the whole periods of a range."""
    low = min(round_up(start, period), stop)
    high = max(stop // period * period, low)
    head = (start, low - start, 1 if low > start else 0)
    tail = (high, stop - high, 1 if stop > high else 0)
    return [head, (low, period, (high - low) // period), tail]


def row_chunks(rows: int, length: int, elements: int = CHUNK_ELEMENTS) -> Iterator[slice]:
    step = max(1, elements // max(1, length))
    return (slice(start, start + step) for start in range(0, rows if length else 0, step))


def transposed(matrix: np.ndarray) -> np.ndarray:
    """Return a C-contiguous copy of `matrix.T`.

    Going band by band is several times faster than NumPy's copy.
    """
    out = np.empty(matrix.shape[::-1], matrix.dtype)
    for start in range(0, len(matrix) if matrix.size else 0, 32):
        out[:, start : start + 32] = matrix[start : start + 32].T
    return out


def row_bytes(words: np.ndarray) -> np.ndarray:
    """Return each row of a matrix of words as its little-endian bytes."""
    return as_bytes(words).reshape(len(words), words.shape[1] * words.itemsize)


def unpack_fields(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Return the first `count` unsigned fields of each row, read as a little-endian bit stream, as uint8."""
    octets = ceil_div(count, 8)  # eight fields fill `bits` bytes exactly
    stream = row_bytes(words)[:, : octets * bits]
    if stream.shape[1] < octets * bits:
        stream = np.pad(stream, [(0, 0), (0, octets * bits - stream.shape[1])])
    stream = stream.reshape(len(words), octets, bits)
    fields = np.empty((len(words), octets, 8), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        field = stream[..., byte] >> shift
        if shift + bits > 8:
            field |= stream[..., byte + 1] << (8 - shift)
        fields[..., index] = field & ((1 << bits) - 1)
    return fields.reshape(len(words), octets * 8)[:, :count]


def centred(fields: np.ndarray, bits: int) -> np.ndarray:
    """Turn unsigned fields into codes or zeros: int4 keeps them, and int8 takes off the midpoint."""
    return fields if bits <= 4 else (fields - np.uint8(1 << (bits - 1))).view(np.int8)


def codes_from_stream(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Return rows of `count` unsigned fields as int4 codes (up to 4 bits) or int8 codes.

    May overwrite `words`.
    """
    if bits == 8:
        codes = row_bytes(words)[:, :count]
        codes ^= 0x80
        return codes.view(np.int8)
    if bits == 4:
        codes = row_bytes(words)[:, : ceil_div(count, 2)]
        if count % 2:
            codes[:, -1] &= 15
        return codes
    narrow = bits < 4
    codes = np.empty((len(words), ceil_div(count, 2) if narrow else count), np.uint8 if narrow else np.int8)
    for rows in row_chunks(len(words), count, 8 * CHUNK_ELEMENTS):
        fields = unpack_fields(words[rows], bits, count)
        codes[rows] = pack_nibbles(fields) if narrow else centred(fields, bits)
    return codes
