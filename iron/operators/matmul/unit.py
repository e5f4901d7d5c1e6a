"""The cores of the matmuls: the formats that they know, and the kernels that they hold for each."""

from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, Literal, NamedTuple, Protocol

from iron.backends.host.size import PROGRAM_BYTES, estimated_bytes
from iron.dataflow import Image, Kernel, KernelSource
from iron.dataflow.patterns.matmul import (
    BAND_ROWS,
    MAX_ROUTINES,
    MOST_CORE_ROWS,
    Guest,
    Matmul,
    Routine,
    matmul_image,
)
from iron.dataflow.patterns.wiring import ALIGNMENT, Grid
from iron.formats.dtypes import DTYPES
from iron.formats.packing import round_up
from iron.operators.common.kernels import source
from iron.operators.matmul import size
from iron.operators.matmul.layout import CHANNELS, DENSE, DEPTH, SLICE, Layout
from iron.operators.rows.unit import RECORD
from iron.program import Unit

# A kernel takes plain rows of bf16 or int8, codes with a scale for each row or each slice, or block floats.
Activations = Literal["bf16", "plain", "row", "slice", "block"]
# A GEMV multiplies a row at each call, or a band of them.
Kind = Literal["gemm", "row", "band"]

_SMALL_RECORD = 9216  # a record of Q4_0
_SIMILAR = 1.14  # records whose sizes are within this ratio share the larger object
_WORK_BYTES = {
    "int8": 17408,
    "weight_only": 2 * CHANNELS * DEPTH,
    "dense": 8192,
    "bfp": 12352,
}  # of each GEMM's kernel
_PLAIN_INT8_WORK_BYTES = 13312
_GATES_BYTES = 2 * CHANNELS * MOST_CORE_ROWS  # They follow those, as bf16.
_HOST_ROWS = 32  # in an object of x
_GUEST_GRANULE = 256  # A guest's objects are whole rows of up to so many bytes.


class MatmulFormat(NamedTuple):
    """The weights and the activations that one routine multiplies."""

    layout: Layout
    activations: Activations

    @classmethod
    def of(cls, layout: Layout, activations: Activations) -> "MatmulFormat":
        """The order of a strip's channels is nothing to a kernel."""
        return cls(replace(layout, in_pieces=False), activations)

    @property
    def family(self) -> str:
        """Name the first part of its kernels' files."""
        if self.layout.is_dense:
            return "dense"
        return {"bf16": "weight_only", "block": "bfp"}.get(self.activations, "int8")

    @property
    def tag(self) -> str:
        return f"{self.layout.tag}_{self.activations}" if self.family == "int8" else self.layout.tag

    @property
    def x_bytes(self) -> int:
        """Count the bytes of one row of x, for one record."""
        if self.activations == "bf16":
            return 2 * self.layout.depth
        return DEPTH if self.activations == "plain" else RECORD

    @property
    def work_bytes(self) -> int:
        """Count the bytes that its GEMM works in."""
        is_plain_int8 = self.family == "int8" and not self.layout.offsets and self.layout.group >= SLICE
        return _PLAIN_INT8_WORK_BYTES if is_plain_int8 else _WORK_BYTES[self.family]

    @property
    def has_band(self) -> bool:
        """Dense weights need none, as DRAM is slow enough to hide eight single rows."""
        return self.family == "weight_only" or self.activations == "slice"

    def kernel(self, stem: str, function: str = "", suffix: str = "", **more: int) -> Kernel:
        """Name a function of the file `stem` of its family. `suffix` tells two builds of one file apart."""
        defines: dict[str, int | str] = dict(more)
        if self.family != "dense":
            names = "bits", "group", "scales", "midpoint", "zeros", "offsets"
            defines |= {name: getattr(self.layout, name) for name in names}
        if self.family == "weight_only":
            defines["codes"] = self.layout.element or "int8"
        elif self.family == "bfp":  # It reads the weights of int8's format for slices.
            defines["activations"] = "slice"
        elif self.family == "int8":
            defines |= {"activations": self.activations, "row_major": self.layout.order == "rows"}
        untagged, tag = source(f"{self.family}_{stem}", **defines), self.tag + suffix
        tagged = KernelSource(untagged.path, (*untagged.defines, ("IRON_TAG", tag)))
        return Kernel(f"{self.family}_{function or stem}_{tag}", tagged)

    def routine(self, kinds: tuple[Kind, ...]) -> Routine:
        record = self.layout.record_bytes
        if self.family == "bfp":  # Once they are expanded, all formats are alike.
            return Routine(Kernel("bfp_gemm", source("bfp_gemm")), record, self.kernel("expand"))
        if "gemm" in kinds:
            return Routine(self.kernel("gemm"), record, self.kernel("gemm", "expand"))
        routine = Routine(self.kernel("gemv", rows=1) if "row" in kinds else None, record)
        if "band" not in kinds:
            return routine
        if self.family == "int8":
            return replace(routine, band=self.kernel("band"), band_has_tiles=True)
        return replace(routine, band=self.kernel("gemv", suffix="_band", rows=BAND_ROWS))


class MatmulGuest(Guest, Protocol):
    """Other work on the cores of a GEMM in block floats, and the room that it needs."""

    work_bytes: ClassVar[int]
    least_w_bytes: ClassVar[int]
    operations: ClassVar[int]
    functions: ClassVar[int]


@dataclass(frozen=True)
class MatmulUnit(Unit):
    target: str
    gemm: bool
    output: str  # "bf16", "f16", "f32" or "int32"
    formats: frozenset[MatmulFormat]
    guest: MatmulGuest | None = None
    activation: str | None = None  # A GEMM with one can be gated.
    share: ClassVar[float] = 8  # nearly all the bytes and the work of a model are a matmul's

    @property
    def takes_blocks(self) -> bool:
        return self.gemm

    @property
    def ordered(self) -> list[MatmulFormat]:
        return sorted(self.formats, key=lambda each: (each.tag, each.family))

    @property
    def quantized(self) -> list[MatmulFormat]:
        return [each for each in self.ordered if each.family != "dense"]

    @property
    def has_whole_rows(self) -> bool:
        """Tell whether some format's x has one scale for each row, or none. Its sums may be integers."""
        return any(each.activations in ("row", "plain") for each in self.formats)

    def kinds(self, own: MatmulFormat) -> tuple[Kind, ...]:
        """Choose a format's kernels. A GEMV that has no room for two of each keeps the more useful one."""
        return self._kinds(own, is_lean=self._program_bytes(is_lean=False) > PROGRAM_BYTES)

    @property
    def program_bytes(self) -> int:
        full = self._program_bytes(is_lean=False)
        return full if full <= PROGRAM_BYTES else self._program_bytes(is_lean=True)

    def _kinds(self, own: MatmulFormat, is_lean: bool) -> tuple[Kind, ...]:
        if self.gemm:
            return ("gemm",)
        if not own.has_band:
            return ("row",)
        if not is_lean:
            return "row", "band"
        # An int8 band is about as fast as one row, and one of bf16 takes several times as long.
        return ("band",) if own.family == "int8" else ("row",)

    def _program_bytes(self, is_lean: bool) -> int:
        counts = [
            size.kernel_operations(own.family, kind, own.layout, own.activations == "row", self.target)
            for own in self.formats
            for kind in self._kinds(own, is_lean)
        ]
        calls = 2 * len(counts) if self.gemm else len(counts)  # A GEMM's format also has its expansion.
        operations, functions = size.shared(self.gemm, self.has_whole_rows, self.target)
        if in_blocks := [own for own in self.formats if own.family == "bfp"]:
            operations, calls = operations + size.BFP_PRODUCT_OPERATIONS, calls + 1 - len(in_blocks)
        operations, functions = operations + sum(counts) + size.CALL_OPERATIONS * calls, functions + calls
        if self.activation:
            operations += size.gate_operations(self.activation, calls, self.target)
            functions += 1
        if self.guest:
            operations, functions = operations + self.guest.operations, functions + self.guest.functions
        return estimated_bytes(operations, functions)

    def image(self, grid: Grid) -> Image:
        return matmul_image(spec(self), grid)

    def joined(self, other: Unit) -> Unit | None:
        """Dense weights join any others, since their kernels take x from objects of any size."""
        if not isinstance(other, MatmulUnit):
            return None
        both = self._with_all_of(other)
        if other._with_all_of(self) != both:
            return None
        if len({each.x_bytes for each in both.quantized}) > 1 or len(both.formats) > MAX_ROUTINES:
            return None
        if both.guest and any(each.family != "bfp" for each in both.quantized):
            return None
        return both if both.fits else None

    @property
    def fits(self) -> bool:
        needs_room = self.guest or self.activation
        return self.program_bytes <= PROGRAM_BYTES and not (needs_room and spec(self).spare_bytes < 0)

    def _with_all_of(self, other: "MatmulUnit") -> "MatmulUnit":
        guest, activation = self.guest or other.guest, self.activation or other.activation
        return replace(self, formats=self.formats | other.formats, guest=guest, activation=activation)


@cache
def spec(unit: MatmulUnit) -> Matmul:
    routines = tuple(each.routine(unit.kinds(each)) for each in unit.ordered)
    return _matmul(unit, routines, BAND_ROWS if unit.gemm else 1)


def host_spec(unit: MatmulUnit, rows: int) -> Matmul:
    """Choose the cores on `cpu`, for a unit of one format.

    A processor pays for each row of a band, and gains nothing from tiles. So the GEMV's kernels take any
    number of rows, from objects of many, and a row's bits are the same however many there are. Long
    integer sums are faster in the GEMM, and the same. Block floats come here only to check an NPU's.
    """
    (own,) = unit.formats
    if unit.gemm and own.activations in ("plain", "row", "block"):
        return spec(unit)
    return _host_gemv(
        replace(unit, gemm=False), min(round_up(rows, BAND_ROWS), _HOST_ROWS) if rows > 1 else 1
    )


@cache
def _host_gemv(unit: MatmulUnit, object_rows: int) -> Matmul:
    (own,) = unit.formats
    step = own.kernel("gemv", rows=_HOST_ROWS if object_rows > 1 else 1)
    return _matmul(unit, (Routine(step, own.layout.record_bytes),), object_rows)


def _matmul(unit: MatmulUnit, routines: tuple[Routine, ...], object_rows: int) -> Matmul:
    x_sizes = [each.x_bytes for each in unit.formats]
    work_sizes = [each.work_bytes for each in unit.formats]
    gates_at, gate = 0, None
    if unit.activation:
        gates_at = max(work_sizes)
        work_sizes.append(gates_at + _GATES_BYTES)
        gate = Kernel(
            "matmul_gate", source("matmul_gate", activation=unit.activation, a="bf16", gates_at=gates_at)
        )
    if unit.guest:
        x_sizes.append(RECORD)
        work_sizes.append(unit.guest.work_bytes)
    x_bytes, w_bytes = max(x_sizes), _object_bytes(unit)
    is_staged = any(routine.record_bytes > w_bytes for routine in routines)
    ends = source(
        "matmul_ends",
        output=unit.output,
        object=w_bytes if is_staged else 0,
        gathered=round_up(x_bytes, ALIGNMENT) if any(routine.band for routine in routines) else 0,
        gates_at=gates_at,
        whole_rows=unit.has_whole_rows,
    )
    family = "bfp" if unit.guest else unit.quantized[0].family if unit.quantized else "dense"
    return Matmul(
        name=f"{family}_{'gemm' if unit.gemm else 'gemv'}",
        routines=routines,
        begin=Kernel("matmul_begin", ends),
        stage=Kernel("matmul_stage", ends),
        gather=Kernel("matmul_gather", ends),
        finish=Kernel("matmul_finish", ends),
        x_bytes=x_bytes,
        w_bytes=w_bytes,
        y_bytes=CHANNELS * (4 if unit.output == "int32" else DTYPES[unit.output].itemsize),
        work_bytes=max(work_sizes) if unit.gemm else 0,
        object_rows=object_rows,
        guest=unit.guest,
        gate=gate,
    )


def _object_bytes(unit: MatmulUnit) -> int:
    """Choose the size in which all the unit's weights arrive."""
    sizes = [each.layout.record_bytes for each in unit.formats]
    if unit.guest:
        return round_up(max([*sizes, unit.guest.least_w_bytes]), _GUEST_GRANULE)
    # A GEMM has no room to stage records, and DRAM has time to spare.
    if unit.gemm or max(sizes) <= _SIMILAR * min(sizes):
        return max(sizes)
    quantized = [each.layout.record_bytes for each in unit.quantized]
    if small := [nbytes for nbytes in quantized if nbytes <= _SIMILAR * _SMALL_RECORD]:
        return max(small)
    if max(quantized) > _SIMILAR * min(quantized):
        return _SMALL_RECORD
    # Dense weights stand beside large records, which must lose nothing by that.
    half = round_up(max(quantized) // 2, ALIGNMENT)
    return half if half >= DENSE.record_bytes else max(quantized)
