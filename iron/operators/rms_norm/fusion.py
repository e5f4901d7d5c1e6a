"""A norm with a residual reads its rows once, if only the step that makes block floats reads its result.

The sum and the result must then leave the core by different channels. The second channel's objects do not
divide a row, so the result's rows are padded, which only such a neighbour can be told.
"""

from dataclasses import replace

from iron.backends.buffers import Role, Store, View
from iron.formats.packing import round_up
from iron.operators.forms.blocks import BlocksTask
from iron.operators.rows.task import RowsTask
from iron.operators.rows.unit import RECORDS_OBJECT, RowsUnit
from iron.operators.rows.work import RowStream
from iron.program.fuse import add_fusion
from iron.program.steps import CoreStep


@add_fusion
def pad_for_blocks(first: CoreStep, second: CoreStep, private: set[Store]) -> list[CoreStep] | None:
    norm, blocks = first.task, second.task
    if not (isinstance(norm, RowsTask) and isinstance(blocks, BlocksTask)):
        return None
    work, y, (x,) = norm.work, first.outputs[0], second.inputs
    if [kind for kind in work.outputs if kind] != ["y", "sum"] or y.store not in private:
        return None
    is_all_of_y = x.store is y.store and x.nbytes == y.store.nbytes
    if not (is_all_of_y and work.line == work.width and blocks.pitch == 2 * work.width):
        return None
    pitch = round_up(2 * work.width, RECORDS_OBJECT)
    work = replace(work, y_pitch=pitch)
    if not work.kept().keeps_rows or work.kept().tile != work.width:
        return None

    padded = View.of(Store(Role.SCRATCH, work.lines * pitch))
    padded = replace(padded, shape=(work.lines, pitch // 2), strides=(pitch, 2), dtype=y.dtype)
    with_both_channels = RowsUnit(work.calls | blocks.unit.calls)
    in_int8 = replace(blocks.in_int8, work=replace(blocks.in_int8.work, streams=(RowStream(2, pitch),)))
    return [
        replace(
            first, task=RowsTask(with_both_channels, norm.grids, work), outputs=(padded, *first.outputs[1:])
        ),
        replace(second, task=replace(blocks, pitch=pitch, in_int8=in_int8), inputs=(padded,)),
    ]
