"""BlockWeight: a QuantizedWeight that stays in GGUF's own blocks."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from iron.errors import IronValueError
from iron.formats import checks
from iron.formats.blocks import Block, DecodedBlocks
from iron.formats.dtypes import F16, F32, U8
from iron.formats.schemes import BLOCK_SCHEMES, get_scheme
from iron.formats.weight import QuantizedWeight, Rows, Unpacked, frozen

_F16_EXPONENT = 0x7C00  # all of its bits are set in NaN and Inf


class BlockWeight(QuantizedWeight):
    """A weight stays in the blocks of a GGUF file: uint8 [N, bytes of a row].

    It keeps that memory, and nothing else. `codes` (one a byte), `scales`, `zeros` and `offsets` decode the
    whole weight at each use, so take a large one in pieces, with `unpack(rows)`.
    """

    blocks: np.ndarray
    block: Block

    def __init__(self, scheme: str, blocks: Any) -> None:
        spec, blocks = get_scheme(scheme, BLOCK_SCHEMES), checks.matrix(blocks, "blocks", [U8])
        assert spec.block
        count, rest = divmod(blocks.shape[1], spec.block.nbytes)
        if rest:
            raise IronValueError(
                f"a row of {scheme} is whole blocks of {spec.block.nbytes} bytes, but got {blocks.shape[1]}"
            )
        shape = len(blocks), count * spec.block.values
        checks.check_size(*shape)
        vars(self).update(
            shape=shape, scheme=scheme, group_size=spec.group_size, blocks=frozen(blocks), block=spec.block
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.scheme, self.blocks)

    def __repr__(self) -> str:
        return f"BlockWeight({self.scheme}, shape={self.shape}, nbytes={self.nbytes})"

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes

    @property
    def has_zeros(self) -> bool:
        return self.spec.zero_point != 0

    @property
    def codes(self) -> np.ndarray:
        return frozen(self.unpack().codes)

    @property
    def scales(self) -> np.ndarray:
        return frozen(self.unpack().scales)

    @property
    def zeros(self) -> np.ndarray | None:
        shape = self.shape[0], self.groups
        return np.broadcast_to(np.uint8(self.spec.zero_point), shape) if self.has_zeros else None

    @property
    def offsets(self) -> np.ndarray | None:
        return self.unpack().offsets

    def has_finite_scales(self) -> bool:
        """Look only at the f16 factors, and at their bits, since NumPy is slow with f16."""
        records = self.records()
        factors = [name for name in ("d", "e") if name in (records.dtype.names or ())]
        halves = [records[name].view(np.uint16) for name in factors if records[name].dtype == F16]
        return all((bits & _F16_EXPONENT).max(initial=0) != _F16_EXPONENT for bits in halves)

    def records(self, rows: Rows = slice(None)) -> np.ndarray:
        """Return these rows as [rows, blocks of a row], with the named parts of `block.record`."""
        return np.ascontiguousarray(self.blocks[self._selection(rows)]).view(self.block.record)

    def fields(self, rows: Rows = slice(None)) -> DecodedBlocks:
        """Decode these rows, and keep the two levels of their scales apart. Each field is a matrix."""
        records = self.records(rows)
        fields, (n, count) = self.block.decode(records.reshape(-1)), records.shape
        parts: list[Any] = [f if f is None else f.reshape(n, count * f.shape[1]) for f in fields]
        return DecodedBlocks(*parts)

    def unpack(self, rows: Rows = slice(None)) -> Unpacked:
        fields = self.fields(rows)
        scales = _product(fields.scale, fields.sub_scales)
        zeros = np.broadcast_to(np.uint8(self.spec.zero_point), scales.shape) if self.has_zeros else None
        offsets = None if fields.offset is None else _product(fields.offset, fields.sub_offsets)
        return Unpacked(fields.codes, scales, zeros, offsets)

    def take_rows(self, rows: Rows) -> Self:
        return type(self)(self.scheme, self.blocks[self._selection(rows)])

    def _stacked(self, weights: Sequence[Self]) -> Self:
        return type(self)(self.scheme, np.concatenate([weight.blocks for weight in weights]))


def _product(of_block: np.ndarray, of_group: np.ndarray | None) -> np.ndarray:
    """Multiply the two levels of scales. That is exact in f32: 11 bits by at most 8."""
    with np.errstate(invalid="ignore"):
        wide = of_block.astype(F32)
        if of_group is None:
            return wide
        return np.repeat(wide, of_group.shape[1] // max(wide.shape[1], 1), axis=1) * of_group
