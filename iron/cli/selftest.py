"""`iron selftest`."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import click
from rich.text import Text

from iron.backends import default_target, get_backend
from iron.backends.npu import MissingBuildError
from iron.checkpoints import load_weights
from iron.cli.operators import shape_text
from iron.cli.options import backend_option, json_option, target_option
from iron.cli.output import counted, print_json, print_table, progress_bar
from iron.cli.parallel import build_all
from iron.cli.trials import Trial, case_trials, distinct_layers, layer_trials
from iron.errors import DeviceError, SimulationError
from iron.operators import OPERATORS

_QUICK_CASES = 2
_RUNS = 5
_TIMING_SECONDS = 0.1


@dataclass
class _Row:
    operator: str
    case: str
    shape: tuple[int, ...]
    backend: str
    ok: bool = False
    worst: float | None = None  # also None when it is not finite, which JSON cannot hold
    allowed: float | None = None
    unit: str | None = None
    gb_per_s: float | None = None
    error: str | None = None


@click.command()
@click.argument("checkpoint", required=False)
@backend_option
@target_option
@click.option("--all-cases", is_flag=True, help=f"Every case of each operator, not its first {_QUICK_CASES}.")
@json_option
def selftest(
    checkpoint: str | None, backend: str | None, target: str | None, all_cases: bool, as_json: bool
) -> None:
    """Check every operator against its reference. Exits with 1 on a mismatch.

    With CHECKPOINT, a folder, a GGUF file or a Hugging Face id, the inputs are that model's own layers: one
    of each shape and format.
    """
    placement = {"backend": get_backend(backend, target).name, "target": target or default_target()}
    rows: list[_Row] = []
    for trials in _batches(checkpoint, all_cases, placement):
        build_all(_build, trials)
        with progress_bar() as bar:
            rows += map(_run, bar.track(trials, description="Checking"))
    failed = sum(not row.ok for row in rows)
    if as_json:
        print_json({**placement, "ok": not failed, "results": [asdict(row) for row in rows]})
    else:
        headers = ("Operator", "Case", "Shape", "Back end", "Worst error", "GB/s", "Result")
        print_table(headers, map(_cells, rows), right=("Shape", "GB/s"))
        for row in rows:
            if row.error:
                click.echo(f"\n{row.operator}, {row.case}: {row.error}")
        outcome = (
            f"{failed} of {counted(len(rows), 'check')} FAILED"
            if failed
            else f"All {len(rows)} checks passed"
        )
        click.echo(f"\n{outcome} on {placement['backend']}, for {placement['target']}.")
    if failed:
        raise SystemExit(1)


def _batches(source: str | None, all_cases: bool, placement: dict[str, Any]) -> Iterator[list[Trial]]:
    """A layer at a time, to spare memory. Then the cases of the operators that no layer used."""
    used: set[str] = set()
    if source is not None:
        checkpoint = load_weights(source)
        for name in distinct_layers(checkpoint):
            trials = list(layer_trials(checkpoint, name, placement))
            used.update(trial.op.name for trial in trials)
            yield trials
    rest = (operator for name, operator in OPERATORS.items() if all_cases or name not in used)
    count = None if all_cases else _QUICK_CASES
    yield [trial for operator in rest for trial in case_trials(operator, count, placement)]


def _build(trial: Trial) -> None:
    with suppress(MissingBuildError):  # the run raises it again, with the command that builds it
        trial.op.compile(*trial.inputs)


def _run(trial: Trial) -> _Row:
    op, inputs = trial.op, trial.inputs
    row, seconds = _Row(op.name, trial.label, trial.shape, op.backend, error=trial.fault), list[float]()
    if trial.fault:
        return row
    try:
        while len(seconds) < _RUNS and sum(seconds[1:]) < _TIMING_SECONDS:
            start = time.perf_counter()
            result = op(*inputs)
            seconds.append(time.perf_counter() - start)
    except (DeviceError, MissingBuildError, SimulationError) as error:
        row.error = str(error)
        return row
    verdict = op.check(result, *inputs)
    row.ok, row.allowed, row.unit = bool(verdict.ok), verdict.allowed, verdict.unit
    row.worst = verdict.worst if math.isfinite(verdict.worst) else None
    row.gb_per_s = op.traffic(*inputs) / min(seconds) / 1e9
    return row


def _cells(row: _Row) -> tuple[str | Text, ...]:
    worst = "-" if row.error else f"{math.inf if row.worst is None else row.worst:.2g} {row.unit}"
    if not row.ok and not row.error:
        worst += f" (allowed: {row.allowed:.2g})"
    speed = "-" if row.gb_per_s is None else f"{row.gb_per_s:.3g}"
    result = Text("ok", "green") if row.ok else Text("FAILED", "bold red")
    return row.operator, row.case, shape_text(row.shape), row.backend, worst, speed, result
