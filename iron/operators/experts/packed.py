"""The weights of many experts, packed alike and held as one stack."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from iron.backends import Resident
from iron.errors import IronValueError
from iron.formats.dtypes import U8
from iron.operators.common.arrays import empty
from iron.operators.matmul.packed import PackedWeight


@dataclass(frozen=True, eq=False, repr=False)
class PackedExperts:
    """This is what `Experts.repack` returns. `packed[e]` is one expert, as the operator's matmul takes it."""

    kind: PackedWeight  # This says how each is packed, and holds no bytes.
    stack: Resident  # These are bytes [experts, strips, bytes of a strip].

    @classmethod
    def of(cls, experts: Iterable[PackedWeight], count: int) -> "PackedExperts":
        """Copy them in as they come, so that no second copy of them all is ever held."""
        for index, expert in enumerate(experts):
            if index == 0:
                first, data = expert, empty((count, *expert.strips().shape), U8)
            elif _format(expert) != _format(first):
                raise IronValueError(
                    f"experts must agree in shape, format and column order, but expert {index} is "
                    f"{expert!r}, and the first is {first!r}"
                )
            data[index] = expert.strips()
        return cls(replace(first, slabs=()), Resident(data))

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self), *self.kind.shape

    @property
    def nbytes(self) -> int:
        return self.stack.data.nbytes + self.kind.nbytes

    def blank(self, rows: int, count: int) -> "PackedExperts":
        """Make so many experts of so many rows, all zeros. They have a cost, but take no memory."""
        one = self[0].blank(rows)
        strips = sum(len(slab.data) for slab in one.slabs)
        return PackedExperts(
            replace(one, slabs=()), Resident(np.zeros((count, strips, self.stack.data.shape[2]), U8))
        )

    def __len__(self) -> int:
        return len(self.stack.data)

    def __getitem__(self, expert: int) -> PackedWeight:
        return replace(self.kind, slabs=(Resident(self.stack.data[expert]),))

    def __repr__(self) -> str:
        kind = self.kind
        return f"PackedExperts({kind.scheme}, shape={self.shape}, bias={kind.has_bias}, nbytes={self.nbytes})"


def _format(packed: PackedWeight) -> tuple[object, ...]:
    return packed.scheme, packed.info, None if packed.order is None else packed.order.tobytes()
