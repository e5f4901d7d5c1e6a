"""Activations as the tiles of block floats that npu2's GEMM takes, and the step that makes them.

A tile has 8 values of each of 8 rows, so the DMA brings a band of 8 rows at a time, one record wide.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from iron.dataflow import Design, Int
from iron.dataflow.device import MAX_REPEAT, MAX_STRIDE
from iron.dataflow.patterns.matmul import BAND_ROWS
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.wiring import Grid, share_evenly
from iron.formats.bfp import BFP_BYTES, BFP_VALUES, quantize_bfp
from iron.formats.dtypes import U8
from iron.formats.packing import ceil_div, round_up
from iron.operators.forms.records import Quantized, quantizing_work
from iron.operators.rows.interpreter import Followed
from iron.operators.rows.task import RowsTask, all_grids
from iron.operators.rows.unit import (
    JOB_WORDS,
    OBJECT,
    RECORD,
    RECORD_VALUES,
    Places,
    RoutineCall,
    RowFifos,
    RowJob,
    RowPass,
    RowsUnit,
    Stage,
    routine,
    wired,
)
from iron.operators.rows.work import GROUP
from iron.program import Array, Plan, Task, Unit

ROW_GRANULE = 2 * BAND_ROWS  # Each of a GEMM's two groups of cores starts on a band.
MOST_PITCH = MAX_STRIDE // BAND_ROWS  # A transfer steps from band to band.

_RUN = 2 * RECORD_VALUES
_TILE = BAND_ROWS * RECORD_VALUES  # The rows unit's tile is a band, of so many values.
_TILE_BYTES = BAND_ROWS * RECORD  # of its blocks
_ROUND_TILES = 8  # The blocks of so many fill whole objects, so they need no output channel of their own.
_CALL = RoutineCall(Stage.SCAN, routine("blocks"))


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
            BlocksTask(in_int8.grids, rows // BAND_ROWS, records, in_int8),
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
    in_int8: RowsTask
    unit = RowsUnit(frozenset([_CALL]))

    def design(self, unit: Unit, grid: Grid) -> Design:
        """The cores share out the bands."""
        assert isinstance(unit, RowsUnit)
        (image, cores), script = wired(unit, grid), Script()
        shares = share_evenly(self.bands, min(len(cores), self.bands))
        for first_record in range(0, self.records, MAX_REPEAT):
            records = range(first_record, min(first_record + MAX_REPEAT, self.records))
            for core in range(len(shares)):
                bands = range(sum(shares[:core]), sum(shares[: core + 1]))
                script.command(cores[core].a, _command(unit, len(records) * len(bands)))
                self._move(script, cores[core], core, bands, records)
            script.wait()
        return Design(image, script.sequence(2))

    def portable(self) -> RowsTask:
        return self.in_int8

    def sample(self, values: Sequence[int]) -> "BlocksTask":
        return replace(self, bands=min(self.bands, 16), records=min(self.records, 8))

    def _move(self, script: Script, fifos: RowFifos, core: int, bands: range, records: range) -> None:
        """Queue the tiles of some bands, for one record after another."""
        pitch, record_bytes = self.in_int8.work.streams[0].pitch, self.bands * _TILE_BYTES
        offset = bands.start * BAND_ROWS * pitch + records.start * _RUN
        dims = (BAND_ROWS, pitch), (len(bands), BAND_ROWS * pitch)
        script.send(fifos.a, 0, offset, _RUN, dims, len(records), _RUN)
        offset = records.start * record_bytes + bands.start * _TILE_BYTES
        script.receive(fifos.out, 1, offset, len(bands) * _TILE_BYTES, [(len(records), record_bytes)])
        # Any values fill up the last round. Their blocks go past the end, where each core has its own place.
        if padding := -len(records) * len(bands) % _ROUND_TILES:
            script.send(fifos.a, 0, 0, _RUN, (), padding * BAND_ROWS)
            past_the_end = self.records * record_bytes + core * _ROUND_TILES * _TILE_BYTES
            script.receive(fifos.out, 1, past_the_end, padding * _TILE_BYTES)


def _command(unit: RowsUnit, tiles: int) -> list[Int]:
    """A round's scan converts its tiles, and its main pass only sends their blocks."""
    rounds, x = ceil_div(tiles, _ROUND_TILES), 4 * JOB_WORDS
    a_objects, blocks = 2 * _TILE // OBJECT, x + 2 * _TILE
    scan = RowPass(
        _ROUND_TILES, a_objects, left=rounds * _ROUND_TILES * _TILE, width=RECORD_VALUES, tile_rows=BAND_ROWS
    )
    main = RowPass(tiles=1, out_objects=_ROUND_TILES * _TILE_BYTES // OBJECT, out=blocks)
    places = Places._make([x] * len(Places._fields))._replace(records=blocks)
    job = RowJob(scan, main, places, _TILE, rows=0, scale_objects=0, rounds=rounds, constants=())
    times = [int(call == _CALL) for call in unit.ordered]
    return unit.command(job, times, Followed(tiles=rounds * _ROUND_TILES, a_objects=a_objects))
