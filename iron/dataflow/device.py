"""The NPUs and their tiles."""

from dataclasses import dataclass
from typing import NamedTuple

COLUMNS = {"npu1": 4, "npu2": 8}
ARCHITECTURES = {"npu1": "aie2", "npu2": "aie2p"}
TARGETS = tuple(COLUMNS)
CORES_PER_COLUMN = 4
FIRST_CORE_ROW = 2


class Tile(NamedTuple):
    """Row 0 is the shim, which reaches DRAM; row 1 is the memory tile; the rows above are cores."""

    column: int
    row: int

    @classmethod
    def shim(cls, column: int) -> "Tile":
        return cls(column, 0)

    @classmethod
    def memory(cls, column: int) -> "Tile":
        return cls(column, 1)

    @classmethod
    def core(cls, column: int, index: int) -> "Tile":
        return cls(column, FIRST_CORE_ROW + index)

    @property
    def kind(self) -> str:
        return "core" if self.row >= FIRST_CORE_ROW else ("shim", "memory")[self.row]

    def __str__(self) -> str:
        return f"{self.kind} tile ({self.column}, {self.row})"


@dataclass(frozen=True)
class Device:
    """The first `columns` columns of an NPU."""

    target: str
    columns: int
