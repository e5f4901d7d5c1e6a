"""QuantizedWeight: the one form that every checkpoint format becomes."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from iron.errors import IronTypeError, IronValueError, IronWarning
from iron.formats import checks, layouts
from iron.formats.checks import SCALE_DTYPES, WORD_DTYPES
from iron.formats.dtypes import E4M3, E8M0, F32
from iron.formats.minifloat import (
    NAN_SCALE,
    WIDE_FLOATS,
    decode_e8m0,
    round_to,
    unpack_nibbles,
    wide_float,
)
from iron.formats.mx import BLOCK
from iron.formats.packing import ceil_div, row_chunks, transposed
from iron.formats.quantize import quantize_blocks, quantize_int4, quantize_rows
from iron.formats.schemes import SCHEME_TABLE, SCHEMES, Scheme, get_scheme
from iron.tensors import as_numpy

Rows = slice | Sequence[int] | np.ndarray


class Unpacked(NamedTuple):
    """Rows of any weight are exactly `(spec.levels(codes) - zeros) * scales + offsets`, group by group.

    The arrays may be read-only views.
    """

    codes: np.ndarray  # [rows, K], one a byte: int8 if the scheme is signed, else uint8
    scales: np.ndarray  # f32 [rows, G]
    zeros: np.ndarray | None  # [rows, G], typed as the codes are
    offsets: np.ndarray | None  # f32 [rows, G]


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A weight is a matrix [N, K] = [out, in] of the values `(code[n, k] - zeros[n, g]) * scales[n, g]`.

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

    GGUF's schemes are held by the subclass BlockWeight. `spec` and `unpack` describe all schemes alike.
    """

    shape: tuple[int, int]
    scheme: str
    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None = None
    group_size: int = -1
    g_idx: np.ndarray | None = None

    def __post_init__(self) -> None:
        spec = get_scheme(self.scheme, SCHEMES)
        if not isinstance(self.shape, tuple | list) or len(self.shape) != 2:
            raise IronValueError(f"shape must be (N, K), but got {self.shape!r}")
        n, k = (checks.integer(size, "each size in shape") for size in self.shape)
        checks.check_size(n, k)
        size = checks.resolve_group_size(self.group_size, k)
        _check_group(spec, self.group_size)
        why = f"an {spec.name} weight of shape {[n, k]} in groups of {size}"

        codes = checks.typed(self.codes, "codes", [spec.code_dtype])
        checks.check_shape("codes", codes.shape, (n, ceil_div(k * spec.bits, 8)), why)
        scales = checks.typed(self.scales, "scales", [np.uint8] if spec.mx else SCALE_DTYPES)
        checks.check_shape("scales", scales.shape, (n, ceil_div(k, size)), why)
        vars(self).update(
            shape=(n, k),
            group_size=size,
            codes=frozen(codes),
            scales=frozen(scales),
            zeros=_checked_zeros(self.zeros, spec, scales.shape, why),
            g_idx=_checked_g_idx(self.g_idx, spec, k, size, why),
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
        scales = "e8m0" if self.spec.mx else self.scales.dtype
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

    @property
    def spec(self) -> Scheme:
        """Return the scheme's row in the table."""
        return SCHEME_TABLE[self.scheme]

    @property
    def groups(self) -> int:
        """Return G, the number of groups in a row."""
        return ceil_div(self.shape[1], self.group_size)

    @property
    def has_zeros(self) -> bool:
        return self.zeros is not None

    @property
    def offsets(self) -> np.ndarray | None:
        """Return f32 [N, G], which is added after scaling. Only GGUF's schemes have offsets."""
        return None

    def has_finite_scales(self) -> bool:
        if self.spec.mx:
            return bool(self.scales.max(initial=0) != NAN_SCALE)
        with np.errstate(invalid="ignore"):
            return bool(np.isfinite(self.scales).all())

    def unpack(self, rows: Rows = slice(None)) -> Unpacked:
        """Return the codes, scales, zero points and offsets of some rows, in one form for every scheme."""
        rows, spec = self._selection(rows), self.spec
        codes, scales = self.codes[rows], self.scales[rows]
        if not spec.signed:
            codes = unpack_nibbles(codes, self.shape[1]) if spec.bits == 4 else codes.view(np.uint8)
        with np.errstate(invalid="ignore"):
            scales = (decode_e8m0(scales) if spec.mx else scales).astype(F32)
        return Unpacked(codes, scales, None if self.zeros is None else self.zeros[rows], None)

    def dequantize(self, dtype: Any = np.float64) -> np.ndarray:
        """Return the exact values, rounded once to nearest even. The operators are tested against this."""
        n, k = self.shape
        out = np.empty((n, k), wide_float(dtype))
        group = np.arange(k) // self.group_size if self.g_idx is None else self.g_idx
        for rows in row_chunks(n, k):
            codes, scales, zeros, offsets = self.unpack(rows)
            values = self.spec.levels(codes)
            with np.errstate(invalid="ignore"):
                if zeros is not None:
                    values -= zeros.take(group, axis=1)
                values *= scales.take(group, axis=1)  # exact: at most 9 bits by 24
                if offsets is not None:
                    values += offsets.take(group, axis=1)  # exact: both are multiples of 2^-24, below 2^28
            out[rows] = round_to(values, out.dtype)
        return out

    def take_rows(self, rows: Rows) -> Self:
        """Return these rows as a weight, in the order given. A slice of step 1 copies nothing."""
        rows = self._selection(rows)
        codes, zeros = self.codes[rows], None if self.zeros is None else self.zeros[rows]
        shape = len(codes), self.shape[1]
        return replace(self, shape=shape, codes=codes, scales=self.scales[rows], zeros=zeros)

    def can_concatenate(self, other: "QuantizedWeight") -> bool:
        """Tell whether the two have the same scheme, K and groups."""
        alike = (self.scheme, self.shape[1], self.group_size) == (
            other.scheme,
            other.shape[1],
            other.group_size,
        )
        if self.g_idx is None or other.g_idx is None:
            return alike and self.g_idx is other.g_idx
        return alike and np.array_equal(self.g_idx, other.g_idx)

    @staticmethod
    def concatenate(weights: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Return the rows of each weight in turn, with every value unchanged."""
        if not weights:
            raise IronValueError("there must be at least one weight to concatenate")
        first = weights[0]
        for other in weights:
            if not first.can_concatenate(other):
                raise IronValueError(
                    f"weights must have the same scheme, K and groups to be concatenated, "
                    f"but got {first} and {other}"
                )
        return first._stacked(weights)

    def _stacked(self, weights: Sequence[Self]) -> Self:
        codes = np.concatenate([w.codes for w in weights])
        mixed = len({w.scales.dtype for w in weights}) > 1
        scales = np.concatenate([w.scales.astype(F32) if mixed else w.scales for w in weights])
        zeros = None
        if any(w.has_zeros for w in weights):
            zeros = np.concatenate(
                [np.zeros(w.scales.shape, codes.dtype) if w.zeros is None else w.zeros for w in weights]
            )
        return replace(self, shape=(len(codes), self.shape[1]), codes=codes, scales=scales, zeros=zeros)

    def _selection(self, rows: Rows) -> slice | np.ndarray:
        if isinstance(rows, slice):
            return rows
        index, n = as_numpy(rows, "rows"), self.shape[0]
        if index.ndim != 1 or (index.size and index.dtype.kind not in "iu"):
            raise IronTypeError(
                f"rows must be a slice or a list of integers, but got {index.dtype} {list(index.shape)}"
            )
        if (outside := index[(index < 0) | (index >= n)]).size:
            raise IronValueError(f"rows must be in 0..{n - 1}, but one is {outside[0]}")
        return index.astype(np.intp, copy=False)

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
        """Read GPTQ's qweight [K*bits/32, N], scales [G, N], qzeros [G, N*bits/32] and g_idx [K].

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
        """Read AWQ's GEMM layout: qweight [K, N/8], scales [G, N] and qzeros [G, N/8]."""
        qweight = checks.typed(qweight, "qweight", WORD_DTYPES)
        qzeros = checks.typed(qzeros, "qzeros", WORD_DTYPES)
        scales = checks.typed(scales, "scales", SCALE_DTYPES)
        n, k, size = layouts.awq_geometry(qweight.shape, scales.shape, qzeros.shape, group_size)
        codes, zeros = layouts.awq_codes(qweight, n), layouts.awq_zeros(qzeros, n)
        return cls((n, k), "int4", codes, transposed(scales), zeros, size)

    @classmethod
    def from_int8(cls, codes: Any, scales: Any, *, group_size: int | None = None) -> Self:
        """Take int8 codes [N, K], and scales that are one value, [N], [N, 1] or [N, G].

        `group_size` is needed only when the last group is short.
        """
        return cls._from_scaled("int8", checks.matrix(codes, "codes", [np.int8]), scales, 1, group_size)

    @classmethod
    def from_fp8(
        cls, codes: Any, scales: Any, *, group_size: int | None = None, block: tuple[int, int] | None = None
    ) -> Self:
        """Take e4m3 codes [N, K], with scales as for `from_int8` or one a `block` of (rows, columns)."""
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
        """Take MX codes and their scale bytes [N, ceil(K/32)].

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
        """Quantize a finite matrix [N, K]. `group_size` is for int4: int8 and fp8 have one scale a row."""
        spec = get_scheme(scheme, SCHEMES)
        dense = checks.matrix(dense, "dense", WIDE_FLOATS)
        n, k = dense.shape
        checks.check_size(n, k)
        size = checks.resolve_group_size(group_size, k)
        _check_group(spec, group_size)
        if spec.mx and spec.element:
            codes, scales = quantize_blocks(dense, spec.element)
            return cls((n, k), scheme, codes.view(spec.code_dtype), scales, None, BLOCK)
        if spec.bits == 4:
            return cls((n, k), scheme, *quantize_int4(dense, size), size)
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


def _check_group(spec: Scheme, group_size: int) -> None:
    if spec.group_size not in (None, group_size):
        raise IronValueError(f"group_size must be {spec.group_size} for {spec.name}, but got {group_size}")


def _float_scales(value: Any) -> np.ndarray:
    """Python numbers and float64 arrays are rounded to float32, the widest scale that we keep."""
    scales = as_numpy(value, "scales")
    if scales.dtype == np.float64 or type(value) is int:
        return round_to(scales, np.float32)
    return checks.typed(scales, "scales", SCALE_DTYPES)


def frozen(array: np.ndarray) -> np.ndarray:
    view = np.require(array, requirements=["C", "A"]).view()
    view.flags.writeable = False
    return view


def _checked_zeros(value: Any, spec: Scheme, shape: tuple[int, ...], why: str) -> np.ndarray | None:
    if value is None:
        return frozen(np.full(shape, spec.zero_point, spec.code_dtype)) if spec.zero_point else None
    if not spec.zeros:
        raise IronValueError(f"zeros must be None for {spec.name}, which has no zero points")
    zeros, most = checks.typed(value, "zeros", [spec.code_dtype]), (1 << spec.bits) - 1
    checks.check_shape("zeros", zeros.shape, shape, why)
    if spec.bits < 8 and zeros.max(initial=0) > most:
        raise IronValueError(f"{spec.name} zeros must be in 0..{most}, but one is {zeros.max()}")
    return frozen(zeros) if spec.zero_point or zeros.any() else None


def _checked_g_idx(value: Any, spec: Scheme, k: int, size: int, why: str) -> np.ndarray | None:
    if value is None:
        return None
    g_idx = as_numpy(value, "g_idx")
    if g_idx.dtype.kind not in "iu":
        raise IronTypeError(f"g_idx must hold integers, but got {g_idx.dtype}")
    checks.check_shape("g_idx", g_idx.shape, (k,), why)
    if np.array_equal(g_idx, np.arange(k) // size):
        return None
    if spec.mx:
        raise IronValueError(f"g_idx must be None for {spec.name}, whose blocks are runs of {BLOCK} columns")
    outside = np.flatnonzero((g_idx < 0) | (g_idx >= ceil_div(k, size)))
    if outside.size:
        raise IronValueError(
            f"g_idx must be in 0..{ceil_div(k, size) - 1} for {why}, "
            f"but g_idx[{outside[0]}] is {g_idx[outside[0]]}"
        )
    return frozen(g_idx.astype(np.int32))
