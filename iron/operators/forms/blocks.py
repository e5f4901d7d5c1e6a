"""Activations as the tiles of block floats that npu2's GEMM takes, and the step that makes them.

A tile has 8 values of each of 8 rows, so the DMA brings a band of 8 rows at a time, one record wide.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from iron.dataflow import Design
from iron.dataflow.device import MAX_REPEAT, MAX_STRIDE
from iron.dataflow.patterns.matmul import BAND_ROWS
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.wiring import Grid, share_evenly
from iron.formats.bfp import BFP_BYTES, BFP_VALUES, quantize_bfp
from iron.formats.dtypes import U8
from iron.formats.packing import ceil_div, round_up
from iron.operators.forms.records import Quantized, quantizing_work
from iron.operators.rows.task import JobWriter, RowsTask, all_grids
from iron.operators.rows.unit import RECORD, RECORD_VALUES, RowPass, RowsUnit, routine, wired
from iron.operators.rows.work import GROUP, ColumnBlock, RowStream, RowWork
from iron.program import Array, Plan, Task, Unit

ROW_GRANULE = 2 * BAND_ROWS  # Each of a GEMM's two groups of cores starts on a band.
MOST_PITCH = MAX_STRIDE // BAND_ROWS  # A transfer steps from band to band.

_RUN = 2 * RECORD_VALUES
_WORK = RowWork(
    lines=BAND_ROWS,
    line=RECORD_VALUES,
    width=RECORD_VALUES,
    streams=(RowStream(2, _RUN),),
    outputs=("records",),
    quantize=routine("blocks"),
    least_tile=BAND_ROWS * RECORD_VALUES,
)


@dataclass(frozen=True)
class InBlocks:
    """This form holds bf16 x [M, K] as uint8 [ceil(K / 256), M rounded up to 16, 288].

    A record's bytes are blocks [band][k / 32][k / 8 % 2][k / 16 % 2][row of the band]. What lies past M or K
    is junk. Where the plan has turned portable, the same bytes hold `Quantized(32)` instead.
    """

    def check(self, q: np.ndarray, x: np.ndarray) -> bool:
        (rows, k), slices = x.shape, RECORD_VALUES // GROUP
        by_row = q.reshape(len(q), -1, slices, 2, 2, BAND_ROWS, BFP_BYTES).transpose(1, 5, 0, 2, 4, 3, 6)
        if np.array_equal(
            by_row.reshape(q.shape[1], -1)[:rows, : k // BFP_VALUES * BFP_BYTES], quantize_bfp(x)
        ):
            return True
        return Quantized(GROUP).check(
            q.reshape(-1)[: len(q) * rows * RECORD].reshape(len(q), rows, RECORD), x
        )


def in_blocks(plan: Plan, op: Any, x: Array, any_width: bool) -> Array:
    """Give the blocks of x, whose rows are whole groups. One step makes them for all the matmuls."""
    if (q := plan.form(x, InBlocks())) is None:
        rows, records = round_up(len(x), ROW_GRANULE), ceil_div(x.shape[1], RECORD_VALUES)
        q = plan.scratch((records, rows, RECORD), U8)
        work, sources = quantizing_work(plan, x, GROUP, any_width)
        in_int8 = RowsTask(RowsUnit(work.calls), all_grids(op.target), work)
        plan.step(
            BlocksTask(in_int8.grids, rows // BAND_ROWS, records, work.streams[0].pitch, in_int8),
            sources,
            (q,),
        )
        plan.offer(x, InBlocks(), q)
    return q


@dataclass(frozen=True)
class BlocksTask(Task):
    grids: tuple[Grid, ...]
    bands: int
    records: int
    pitch: int  # of the rows of x
    in_int8: RowsTask
    unit = RowsUnit(_WORK.calls)

    def design(self, unit: Unit, grid: Grid) -> Design:
        """The cores share out the bands."""
        assert isinstance(unit, RowsUnit)
        (image, cores), script = wired(unit, grid), Script()
        shares = share_evenly(self.bands, min(len(cores), self.bands))
        for first_record in range(0, self.records, MAX_REPEAT):
            records = range(first_record, min(first_record + MAX_REPEAT, self.records))
            for core, share in enumerate(shares):
                bands = range(sum(shares[:core]), sum(shares[: core + 1]))
                work = replace(_WORK, lines=len(records) * share * BAND_ROWS)
                job = script, work, work.lines * work.line, cores[core], core, 0, work.lines
                _BandsWriter(*job, self, bands, records).write(unit, work.blocks[0])
            script.wait()
        return Design(image, script.sequence(2))

    def portable(self) -> RowsTask:
        return self.in_int8

    def sample(self, values: Sequence[int]) -> "BlocksTask":
        return replace(self, bands=min(self.bands, 16), records=min(self.records, 8))


@dataclass
class _BandsWriter(JobWriter):
    """Queues a job whose lines are the rows of some bands, for one record after another."""

    task: BlocksTask
    bands: range
    records: range

    def _move_values(self, block: ColumnBlock, trip: RowPass, output: str, out_itemsize: int) -> None:
        pitch = self.task.pitch
        offset = self.bands.start * BAND_ROWS * pitch + self.records.start * _RUN
        dims = (BAND_ROWS, pitch), (len(self.bands), BAND_ROWS * pitch)
        self.script.send(self.fifos.a, 0, offset, _RUN, dims, len(self.records), _RUN)

    def _receive_records(self, block: ColumnBlock, trip: RowPass) -> None:
        band, record = BAND_ROWS * RECORD, self.task.bands * BAND_ROWS * RECORD
        offset = self.records.start * record + self.bands.start * band
        self.script.receive(
            self.fifos.records, 1, offset, len(self.bands) * band, [(len(self.records), record)]
        )
