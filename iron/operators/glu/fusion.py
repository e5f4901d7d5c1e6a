"""A GLU of two parts of one GEMM's result moves to the end of that GEMM, which has many more cores."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from iron.backends.buffers import Role, Store, View
from iron.errors import DeviceError
from iron.formats.dtypes import BF16
from iron.operators.common.calls import OperatorCall
from iron.operators.common.trials import Trial
from iron.operators.matmul.design import MatmulTask
from iron.operators.matmul.layout import STRIP
from iron.operators.rows.task import RowsTask
from iron.operators.rows.unit import RowsUnit
from iron.operators.rows.work import RowStream
from iron.program import Plan
from iron.program.fuse import add_fusion, handoffs
from iron.program.steps import CoreStep, TrialCall
from iron.program.views import contiguous

_STRIP_BYTES = STRIP * BF16.itemsize  # of a row of the result


@add_fusion
def gate_in_gemm(plan: Plan) -> dict[CoreStep, list[CoreStep]]:
    replaced: dict[CoreStep, list[CoreStep]] = {}
    for first, second in handoffs(plan):
        if steps := _gated_steps(first, second):
            replaced |= {first: steps, second: []}
    return replaced


def _gated_steps(first: CoreStep, second: CoreStep) -> list[CoreStep] | None:
    matmul, glu = first.task, second.task
    if not (isinstance(matmul, MatmulTask) and isinstance(glu, RowsTask) and _is_whole_gemm(matmul)):
        return None
    if not (isinstance(first.origin, OperatorCall) and isinstance(second.origin, OperatorCall)):
        return None
    work, (product,) = glu.work, first.outputs
    if not (work.main and work.main.kind == "glu" and len(second.inputs) == 2):
        return None
    gates, ups = (_first_strip(view, product, work.lines, work.line) for view in second.inputs)
    if gates is None or ups is None or work.streams != (RowStream(2, matmul.product.y_pitch),) * 2:
        return None
    activation = str(dict(work.main.options)["activation"])
    gated = _gated(matmul, activation, gates, ups, work.line // STRIP)
    if not gated.unit.fits:
        return None

    origin = GatedCall(first.origin, second.origin)
    y, *records = second.outputs
    if "y" not in work.outputs:
        y = contiguous(Store(Role.SCRATCH, 2 * work.lines * work.line), 0, (work.lines, work.line), BF16)
    steps = [CoreStep(gated, first.inputs, (y,), origin)]
    if "records" in work.outputs:  # The rows unit still quantizes it.
        rest = replace(work, streams=(RowStream(2, 2 * work.line),), outputs=("records",), main=None)
        steps.append(CoreStep(RowsTask(RowsUnit(rest.calls), glu.grids, rest), (y,), tuple(records), origin))
    return steps


def _is_whole_gemm(task: MatmulTask) -> bool:
    """Tell whether it is a GEMM that gives all of a result in bf16, from packed weights."""
    own = task.product
    is_plain = own.y_pieces == 1 and not own.w_pitch and not task.later and own.gates_offset is None
    is_whole = own.y_offset == 0 and own.strips * _STRIP_BYTES == own.y_pitch
    return task.unit.gemm and task.unit.output == "bf16" and is_plain and is_whole


def _first_strip(part: View, whole: View, rows: int, columns: int) -> int | None:
    """Find where a part of a GEMM's result begins, if it is whole strips of all the rows."""
    start = part.offset - whole.offset
    if part.store is not whole.store or not isinstance(start, int) or rows != whole.shape[0]:
        return None
    is_inside = 0 <= start <= whole.strides[0] - 2 * columns
    return start // _STRIP_BYTES if is_inside and not start % _STRIP_BYTES and not columns % STRIP else None


def _gated(task: MatmulTask, activation: str, gates: int, ups: int, strips: int) -> MatmulTask:
    own = task.product
    product = replace(
        own,
        strips=strips,
        y_pitch=strips * _STRIP_BYTES,
        w_offset=ups * own.strip_bytes,
        gates_offset=gates * own.strip_bytes,
    )
    in_int8 = task.in_int8 and _gated(task.in_int8, activation, gates, ups, strips)
    return replace(task, unit=replace(task.unit, activation=activation), product=product, in_int8=in_int8)


class GatedCall(NamedTuple):
    """The origin of the fused steps. Its trials are the matmul's, each followed by the GLU."""

    matmul: OperatorCall
    glu: OperatorCall

    @property
    def label(self) -> str:
        return f"{self.matmul.label} and {self.glu.label}"

    def kind(self) -> Hashable:
        return self.trials_name()

    def trials_name(self) -> str:
        return f"{self.matmul.trials_name()} and {self.glu.trials_name()}"

    def trials(self) -> list[TrialCall]:
        trials = self.matmul.op.trials(*self.matmul.inputs, **self.matmul.keywords)
        wide = [each for each in trials if each.inputs[1].shape[0] >= 2 * STRIP]
        return [TrialCall(partial(self._call, each), partial(self._judge, each)) for each in wide]

    def sample(self) -> Callable[[], Any]:
        return self.trials()[0].call

    def _call(self, trial: Trial) -> Any:
        """Give the product as it is too, since the fused steps never show it."""
        op = self.matmul.op
        return op(*trial.inputs), self.glu.op(*_halves(op(*trial.inputs)))

    def _judge(self, trial: Trial, results: Any) -> None:
        product, gated = results
        fault = trial.fault(self.matmul.op, product)
        if fault := fault or Trial(trial.label, _halves(product)).fault(self.glu.op, gated):
            raise DeviceError(f"on {trial.label}, {self.label} differ from their references {fault}")


def _halves(product: Any) -> tuple[Any, Any]:
    width = product.shape[1] // (2 * STRIP) * STRIP
    return product[:, :width], product[:, width : 2 * width]
