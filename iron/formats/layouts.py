"""From the tensor layouts of GPTQ, AWQ and block-scaled weights to QuantizedWeight's own."""

from collections.abc import Sequence

import numpy as np

from iron.errors import IronValueError
from iron.formats.checks import check_shape, check_size, either, integer, resolve_group_size
from iron.formats.packing import (
    ceil_div,
    centred,
    codes_from_stream,
    row_bytes,
    row_chunks,
    transposed,
    unpack_fields,
)

Shape = tuple[int, ...]

GPTQ_BITS = (2, 3, 4, 8)
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # the column, of a word's eight, that each nibble holds


def _check_words(
    name: str, given: Shape, axis: int, sizes: Shape, bits: int, word_bits: int, why: str
) -> None:
    """Check the shape of a matrix of `sizes` fields that is packed along `axis`."""
    expected = list(sizes)
    expected[axis] = ceil_div(sizes[axis] * bits, word_bits)
    if bits == 3 and given[axis] == 3 * ceil_div(sizes[axis], word_bits):
        expected[axis] = given[axis]  # 3-bit packers may finish their run of three words
    check_shape(name, given, expected, why)


def _check_matrices(**shapes: Shape) -> None:
    for name, shape in shapes.items():
        if len(shape) != 2:
            raise IronValueError(f"{name} must have two axes, but got shape {list(shape)}")


def gptq_geometry(
    qweight: Shape,
    scales: Shape,
    qzeros: Shape,
    g_idx: Shape | None,
    bits: int,
    group_size: int,
    word_bits: int,
) -> tuple[int, int, int]:
    """Return `(N, K, group size)` from a GPTQ layer's tensor shapes, which must agree with each other."""
    if integer(bits, "bits") not in GPTQ_BITS:
        raise IronValueError(f"bits must be {either(GPTQ_BITS)}, but got {bits}")
    _check_matrices(qweight=qweight, scales=scales, qzeros=qzeros)
    if g_idx is not None and len(g_idx) != 1:
        raise IronValueError(f"g_idx must have one axis, but got shape {list(g_idx)}")
    n, k = qweight[1], qweight[0] * word_bits // bits if g_idx is None else g_idx[0]
    check_size(n, k)
    size = resolve_group_size(group_size, k)
    groups = ceil_div(k, size)
    why = f"a {bits}-bit GPTQ weight with N={n}, K={k} and group_size={group_size}"
    _check_words("qweight", qweight, 0, (k, n), bits, word_bits, f"{bits} bits and a g_idx of length {k}")
    check_shape("scales", scales, (groups, n), why)
    _check_words("qzeros", qzeros, 1, (groups, n), bits, word_bits, why)
    return n, k, size


def gptq_codes(qweight: np.ndarray, bits: int, k: int) -> np.ndarray:
    return codes_from_stream(transposed(qweight), bits, k)


def gptq_zeros(qzeros: np.ndarray, bits: int, n: int, v2: bool) -> np.ndarray:
    """Return the zero points [N, G]. Version 1 stores each less one."""
    if v2:
        fields = unpack_fields(qzeros, bits, n)
    elif bits == 3:
        fields = (unpack_fields(qzeros, bits, n) + 1) & 7
    else:
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        words = qzeros.view(f"u{qzeros.itemsize}")
        ones = sum(1 << shift for shift in range(0, 8 * words.itemsize, bits))
        fields = unpack_fields(words + words.dtype.type(ones), bits, n)
    return centred(transposed(fields), bits)


def looks_overwritten(qzeros: np.ndarray, bits: int, n: int) -> bool:
    """Look for AutoGPTQ's mark in v1 zeros: from each all-ones field, ones up to the top of its word."""
    if bits == 3 or not qzeros.size:
        return False
    per_word = 8 * qzeros.itemsize // bits
    full = unpack_fields(qzeros, bits, n - n % per_word).reshape(-1, per_word) == (1 << bits) - 1
    return bool(full[:, :-1].any() and (full[:, 1:] >= full[:, :-1]).all())


def awq_geometry(qweight: Shape, scales: Shape, qzeros: Shape, group_size: int) -> tuple[int, int, int]:
    """Return `(N, K, group size)` from an AWQ layer's tensor shapes, which must agree with each other."""
    _check_matrices(qweight=qweight, scales=scales, qzeros=qzeros)
    n, k = scales[1], qweight[0]
    check_size(n, k)
    size = resolve_group_size(group_size, k)
    groups = ceil_div(k, size)
    why = f"an AWQ weight with N={n}, K={k} and group_size={group_size}"
    check_shape("qweight", qweight, (k, ceil_div(n, 8)), f"AWQ scales of shape {list(scales)}")
    check_shape("scales", scales, (groups, n), why)
    check_shape("qzeros", qzeros, (groups, ceil_div(n, 8)), why)
    return n, k, size


def awq_codes(qweight: np.ndarray, n: int) -> np.ndarray:
    k, words = qweight.shape
    codes = np.empty((words, 8, ceil_div(k, 2)), np.uint8)
    for pairs in row_chunks(ceil_div(k, 2), 8 * words, 1 << 20):
        band = qweight[2 * pairs.start : 2 * pairs.stop]
        band = row_bytes(np.pad(band, [(0, 1), (0, 0)]) if len(band) % 2 else band)
        even, odd = band[0::2], band[1::2]
        # A byte holds two columns at one k, and we want one column at two k: swap nibbles, then transpose.
        for nibble, merged in enumerate([(even & 0x0F) | (odd * np.uint8(16)), (even >> 4) | (odd & 0xF0)]):
            codes[:, AWQ_ORDER[nibble::2], pairs] = transposed(merged).reshape(words, 4, -1)
    return codes.reshape(8 * words, ceil_div(k, 2))[:n]


def awq_zeros(qzeros: np.ndarray, n: int) -> np.ndarray:
    groups, words = qzeros.shape
    fields = unpack_fields(qzeros, 4, 8 * words).reshape(groups, words, 8)[..., np.argsort(AWQ_ORDER)]
    return transposed(fields.reshape(groups, 8 * words)[:, :n])


def scale_block(name: str, scales: Shape, n: int, k: int, block: Sequence[int] | None) -> tuple[int, int]:
    """Return the rows and columns that share one scale.

    Without `block`, only shapes with one reading are taken.
    """
    if block is not None:
        rows, columns = block
        why = f"a weight of shape {[n, k]} in blocks of {[rows, columns]}"
        check_shape(name, scales, (ceil_div(n, rows), ceil_div(k, columns)), why)
        return rows, columns
    if scales in ((n,), (n, 1)):
        return 1, max(k, 1)
    if scales in ((), (1,), (1, 1)):
        return max(n, 1), max(k, 1)
    if len(scales) == 2 and scales[0] == n and 0 < scales[1] <= k and k % scales[1] == 0:
        return 1, k // scales[1]
    raise IronValueError(
        f"{name} must be one value, or have shape [{n}], [{n}, 1] or [{n}, G] with G dividing K={k}, "
        f"but got {list(scales)}; other groupings need their size stated"
    )


def expand_rows(values: np.ndarray, n: int, k: int, block: tuple[int, int]) -> np.ndarray:
    """Return one value a block, as a fresh [N, G] array."""
    if n == 0 or k == 0:
        return np.empty((n, ceil_div(k, block[1])), values.dtype)
    return values.reshape(ceil_div(n, block[0]), ceil_div(k, block[1]))[np.arange(n) // block[0]]
