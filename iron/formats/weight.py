"""QuantizedWeight: the one form that every checkpoint format becomes."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from iron.errors import IronTypeError, IronValueError, IronWarning
from iron.formats import checks, layouts
from iron.formats.checks import SCALE_DTYPES, WORD_DTYPES
from iron.formats.dtypes import E4M3, E8M0
from iron.formats.minifloat import (
    WIDE_FLOATS,
    decode,
    decode_e8m0,
    round_to,
    to_float64,
    unpack_nibbles,
    wide_float,
)
from iron.formats.mx import BLOCK
from iron.formats.packing import ceil_div, row_chunks, transposed
from iron.formats.quantize import quantize_blocks, quantize_int4, quantize_rows
from iron.tensors import as_numpy

CODE_DTYPES: dict[str, Any] = {
    "int4": np.uint8,
    "int8": np.int8,
    "fp8": E4M3,
    "mxfp8": E4M3,
    "mxfp4": np.uint8,
}
SCHEMES = tuple(CODE_DTYPES)
MX_ELEMENTS = {"mxfp8": "e4m3", "mxfp4": "e2m1"}


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A matrix of shape [N, K] = [out, in], whose value is `(code[n, k] - zeros[n, g]) * scales[n, g]`.

    Column k is in group `g_idx[k]`, or `k // group_size` when `g_idx` is None; there are
    G = ceil(K / group_size) groups. Columns are always in their original order.

    | scheme | codes                          | scales [N, G]    | zeros [N, G]           |
    | int4   | uint8 [N, ceil(K/2)], unsigned | bf16, f16 or f32 | uint8, 0..15           |
    | int8   | int8 [N, K]                    | bf16, f16 or f32 | int8, or None if all 0 |
    | fp8    | float8_e4m3fn [N, K]           | bf16, f16 or f32 | None                   |
    | mxfp8  | float8_e4m3fn [N, K]           | uint8 e8m0 codes | None                   |
    | mxfp4  | uint8 [N, ceil(K/2)], e2m1     | uint8 e8m0 codes | None                   |

    Nibbles come low first. All arrays are C-contiguous and read-only. The `from_*` constructors copy
    their input; calling the class itself keeps the memory that it is given where it can.
    """

    shape: tuple[int, int]
    scheme: str
    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None = None
    group_size: int = -1
    g_idx: np.ndarray | None = None

    def __post_init__(self) -> None:
        scheme = _checked_scheme(self.scheme)
        if not isinstance(self.shape, tuple | list) or len(self.shape) != 2:
            raise IronValueError(f"shape must be (N, K), but got {self.shape!r}")
        n, k = (checks.integer(size, "each size in shape") for size in self.shape)
        checks.check_size(n, k)
        size = checks.resolve_group_size(self.group_size, k)
        if scheme in MX_ELEMENTS:
            _check_mx_group(scheme, self.group_size)
        why = f"an {scheme} weight of shape {[n, k]} in groups of {size}"

        codes = checks.typed(self.codes, "codes", [CODE_DTYPES[scheme]])
        checks.check_shape("codes", codes.shape, (n, ceil_div(k, 2) if scheme.endswith("4") else k), why)
        scales = checks.typed(self.scales, "scales", [np.uint8] if scheme in MX_ELEMENTS else SCALE_DTYPES)
        checks.check_shape("scales", scales.shape, (n, ceil_div(k, size)), why)
        vars(self).update(
            shape=(n, k),
            group_size=size,
            codes=_frozen(codes),
            scales=_frozen(scales),
            zeros=_checked_zeros(self.zeros, scheme, scales.shape, why),
            g_idx=_checked_g_idx(self.g_idx, scheme, k, size, why),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, so that a copy is read-only too.
        return type(self), (
            self.shape,
            self.scheme,
            self.codes,
            self.scales,
            self.zeros,
            self.group_size,
            self.g_idx,
        )

    def __repr__(self) -> str:
        scales = "e8m0" if self.scheme in MX_ELEMENTS else self.scales.dtype
        order = "" if self.g_idx is None else ", act-order"
        return (
            f"QuantizedWeight({self.scheme}, shape={self.shape}, group_size={self.group_size}, "
            f"scales={scales}{order}, nbytes={self.nbytes})"
        )

    @property
    def nbytes(self) -> int:
        return sum(
            part.nbytes for part in (self.codes, self.scales, self.zeros, self.g_idx) if part is not None
        )

    def dequantize(self, dtype: Any = np.float64) -> np.ndarray:
        """The exact values, rounded once to nearest even in `dtype`. Plain NumPy: the operators' judge."""
        n, k = self.shape
        out = np.empty((n, k), wide_float(dtype))
        group = np.arange(k) // self.group_size if self.g_idx is None else self.g_idx
        widen = decode_e8m0 if self.scheme in MX_ELEMENTS else to_float64
        for rows in row_chunks(n, k):
            codes = unpack_nibbles(self.codes[rows], k) if self.scheme.endswith("4") else self.codes[rows]
            if self.scheme.startswith("int"):
                values = codes.astype(np.float64)
            else:
                values = decode(codes, MX_ELEMENTS.get(self.scheme, "e4m3"))
            if self.zeros is not None:
                values -= self.zeros[rows].take(group, axis=1)
            with np.errstate(invalid="ignore"):
                values *= widen(self.scales[rows]).take(group, axis=1)  # exact: at most 9 bits by 24
            out[rows] = round_to(values, out.dtype)
        return out

    @classmethod
    def from_gptq(
        cls,
        qweight: Any,
        scales: Any,
        qzeros: Any,
        g_idx: Any = None,
        *,
        bits: int = 4,
        group_size: int = 128,
        v2: bool = False,
    ) -> Self:
        """From GPTQ's qweight [K*bits/32, N], scales [G, N], qzeros [G, N*bits/32] and g_idx [K].

        `v2` says that qzeros holds the zero points themselves, not each less one.
        """
        qweight = checks.typed(qweight, "qweight", WORD_DTYPES)
        qzeros = checks.typed(qzeros, "qzeros", WORD_DTYPES)
        scales = checks.typed(scales, "scales", SCALE_DTYPES)
        g_idx = None if g_idx is None else as_numpy(g_idx, "g_idx")
        order = None if g_idx is None else g_idx.shape
        bits = checks.integer(bits, "bits")
        n, k, size = layouts.gptq_geometry(
            qweight.shape, scales.shape, qzeros.shape, order, bits, group_size, 32
        )
        if not v2 and layouts.looks_overwritten(qzeros, bits, n):
            warnings.warn(
                "qzeros has words that end in a run of ones, which AutoGPTQ leaves where a zero point of 0 "
                "overwrote its neighbours; read by adding one to every field of the word at once",
                IronWarning,
                stacklevel=2,
            )
        codes, zeros = layouts.gptq_codes(qweight, bits, k), layouts.gptq_zeros(qzeros, bits, n, v2)
        return cls((n, k), "int8" if bits == 8 else "int4", codes, transposed(scales), zeros, size, g_idx)

    @classmethod
    def from_awq(cls, qweight: Any, scales: Any, qzeros: Any, *, group_size: int = 128) -> Self:
        """From AWQ's GEMM layout: qweight [K, N/8], scales [G, N] and qzeros [G, N/8]."""
        qweight = checks.typed(qweight, "qweight", WORD_DTYPES)
        qzeros = checks.typed(qzeros, "qzeros", WORD_DTYPES)
        scales = checks.typed(scales, "scales", SCALE_DTYPES)
        n, k, size = layouts.awq_geometry(qweight.shape, scales.shape, qzeros.shape, group_size)
        codes, zeros = layouts.awq_codes(qweight, n), layouts.awq_zeros(qzeros, n)
        return cls((n, k), "int4", codes, transposed(scales), zeros, size)

    @classmethod
    def from_int8(cls, codes: Any, scales: Any, *, group_size: int | None = None) -> Self:
        """From int8 codes [N, K] and scales that are one value, [N], [N, 1] or [N, G].

        `group_size` is needed only when the last group is short.
        """
        return cls._from_scaled("int8", checks.matrix(codes, "codes", [np.int8]), scales, 1, group_size)

    @classmethod
    def from_fp8(
        cls, codes: Any, scales: Any, *, group_size: int | None = None, block: tuple[int, int] | None = None
    ) -> Self:
        """From e4m3 codes [N, K], with scales as for `from_int8` or one a `block` of (rows, columns)."""
        codes = checks.matrix(codes, "codes", [E4M3, np.uint8]).view(E4M3)
        if block is None:
            return cls._from_scaled("fp8", codes, scales, 1, group_size)
        if group_size is not None:
            raise IronValueError(f"give group_size or block, but got both: {group_size} and {block}")
        if not isinstance(block, tuple | list) or len(block) != 2 or checks.integer(block[0], "block") < 1:
            raise IronValueError(f"block must be two positive sizes, (rows, columns), but got {block!r}")
        return cls._from_scaled("fp8", codes, scales, min(int(block[0]), max(len(codes), 1)), block[1])

    @classmethod
    def from_mx(cls, codes: Any, scales: Any, element: str = "e4m3") -> Self:
        """From MX codes and their scale bytes [N, ceil(K/32)].

        Codes are e4m3 [N, K], or e2m1 two a byte: [N, K/2], or [N, K/32, 16] as in one gpt-oss expert.
        """
        scales = checks.matrix(scales, "scales", [np.uint8, E8M0]).view(np.uint8)
        if element == "e4m3":
            codes = checks.matrix(codes, "codes", [E4M3, np.uint8]).view(E4M3)
            scheme, k = "mxfp8", codes.shape[1]
        elif element == "e2m1":
            codes = as_numpy(codes, "codes")
            if codes.ndim == 3 and codes.shape[2] == BLOCK // 2:
                codes = codes.reshape(len(codes), codes.shape[1] * codes.shape[2])
            scheme, k = "mxfp4", 2 * checks.matrix(codes, "codes", [np.uint8]).shape[1]
        else:
            raise IronValueError(f"a weight's element must be e4m3 or e2m1, but got {element!r}")
        checks.check_size(len(codes), k)
        checks.check_shape(
            "scales", scales.shape, (len(codes), ceil_div(k, BLOCK)), f"K={k} in blocks of {BLOCK}"
        )
        return cls((len(codes), k), scheme, codes.copy(), scales.copy(), None, BLOCK)

    @classmethod
    def quantize(cls, dense: Any, scheme: str, group_size: int = 32) -> Self:
        """Quantizes a finite matrix [N, K]. `group_size` is for int4: int8 and fp8 have one scale a row."""
        _checked_scheme(scheme)
        dense = checks.matrix(dense, "dense", WIDE_FLOATS)
        n, k = dense.shape
        checks.check_size(n, k)
        size = checks.resolve_group_size(group_size, k)
        if scheme == "int4":
            return cls((n, k), scheme, *quantize_int4(dense, size), size)
        if scheme in MX_ELEMENTS:
            _check_mx_group(scheme, group_size)
            codes, scales = quantize_blocks(dense, MX_ELEMENTS[scheme])
            return cls((n, k), scheme, codes.view(CODE_DTYPES[scheme]), scales, None, BLOCK)
        if group_size not in (32, -1):
            message = f"group_size={group_size} is ignored: {scheme} has one scale a row"
            warnings.warn(message, IronWarning, stacklevel=2)
        return cls((n, k), scheme, *quantize_rows(dense, scheme))

    @classmethod
    def _from_scaled(
        cls, scheme: str, codes: np.ndarray, scales: Any, rows: int, group_size: int | None
    ) -> Self:
        n, k = codes.shape
        checks.check_size(n, k)
        scales = _float_scales(scales)
        stated = None if group_size is None else (rows, checks.resolve_group_size(group_size, k))
        if group_size == -1 and rows == 1 and scales.ndim < 2:
            stated = None
        block = layouts.scale_block("scales", scales.shape, n, k, stated)
        return cls((n, k), scheme, codes.copy(), layouts.expand_rows(scales, n, k, block), None, block[1])


def _checked_scheme(scheme: object) -> str:
    if not isinstance(scheme, str) or scheme not in SCHEMES:
        raise IronValueError(f"scheme must be {checks.either(SCHEMES)}, but got {scheme!r}")
    return scheme


def _check_mx_group(scheme: str, group_size: int) -> None:
    if group_size != BLOCK:
        raise IronValueError(f"group_size must be {BLOCK} for {scheme}, but got {group_size}")


def _float_scales(value: Any) -> np.ndarray:
    """Python numbers and float64 arrays are rounded to float32, the widest scale that we keep."""
    scales = as_numpy(value, "scales")
    if scales.dtype == np.float64 or type(value) is int:
        return round_to(scales, np.float32)
    return checks.typed(scales, "scales", SCALE_DTYPES)


def _frozen(array: np.ndarray) -> np.ndarray:
    view = np.require(array, requirements=["C", "A"]).view()
    view.flags.writeable = False
    return view


def _checked_zeros(value: Any, scheme: str, shape: tuple[int, ...], why: str) -> np.ndarray | None:
    if value is None:
        return _frozen(np.full(shape, 8, np.uint8)) if scheme == "int4" else None
    if not scheme.startswith("int"):
        raise IronValueError(f"zeros must be None for {scheme}, which has no zero points")
    zeros = checks.typed(value, "zeros", [CODE_DTYPES[scheme]])
    checks.check_shape("zeros", zeros.shape, shape, why)
    if scheme == "int4" and zeros.max(initial=0) > 15:
        raise IronValueError(f"int4 zeros must be in 0..15, but one is {zeros.max()}")
    return _frozen(zeros) if scheme == "int4" or zeros.any() else None


def _checked_g_idx(value: Any, scheme: str, k: int, size: int, why: str) -> np.ndarray | None:
    if value is None:
        return None
    g_idx = as_numpy(value, "g_idx")
    if g_idx.dtype.kind not in "iu":
        raise IronTypeError(f"g_idx must hold integers, but got {g_idx.dtype}")
    checks.check_shape("g_idx", g_idx.shape, (k,), why)
    if np.array_equal(g_idx, np.arange(k) // size):
        return None
    if scheme in MX_ELEMENTS:
        raise IronValueError(f"g_idx must be None for {scheme}, whose blocks are runs of {BLOCK} columns")
    outside = np.flatnonzero((g_idx < 0) | (g_idx >= ceil_div(k, size)))
    if outside.size:
        raise IronValueError(
            f"g_idx must be in 0..{ceil_div(k, size) - 1} for {why}, "
            f"but g_idx[{outside[0]}] is {g_idx[outside[0]]}"
        )
    return _frozen(g_idx.astype(np.int32))
