"""`iron sweep`."""

import math
import sys
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import click
from rich.text import Text

from iron import testing
from iron.backends import get_builder
from iron.backends.npu import MissingBuildError
from iron.bench.tables import figure
from iron.cli.operators import OperatorType
from iron.cli.options import backend_option, jobs_option, json_option, target_option
from iron.cli.output import counted, print_json, print_table, tracked
from iron.cli.parallel import build_all
from iron.cli.worker import Worker, WorkerError
from iron.errors import IronError, IronValueError
from iron.operators import Operator
from iron.testing import Point, Result
from iron.testing.builds import count_builds
from iron.testing.grid import DEFAULT_SIZES, ROWS
from iron.testing.machine import Machine, describe
from iron.testing.point import REPEATS
from iron.testing.report import CsvReport, JsonReport, as_row

_SECONDS = click.FloatRange(0, 86400, min_open=True)
_OPENING_SECONDS = 60


@click.command()
@click.argument("operators", nargs=-1, type=OperatorType(), metavar="[OPERATOR]...")
@backend_option
@target_option
@click.option(
    "--sizes",
    metavar="LIST",
    default=",".join(map(str, DEFAULT_SIZES)),
    show_default=True,
    help=f"Each is the length of {ROWS} rows, or both sides of a matmul's weight, or a shape RxC.",
)
@click.option("--columns", metavar="LIST", help="Columns of the array, such as 1,2,4,8. [default: all]")
@click.option("--channels", metavar="LIST", help="Cores a column, such as 1,2. [default: the operator's]")
@click.option("--case", "labels", metavar="LABEL", multiple=True, help="Only this case. It may be repeated.")
@click.option("--first-case", is_flag=True, help="Only the first case of each operator.")
@click.option(
    "--csv",
    "csv_path",
    metavar="FILE",
    type=click.Path(dir_okay=False, writable=True, allow_dash=True, path_type=Path),
    help="Write the rows to this file; - is standard output.",
)
@json_option
@click.option("--dry-run", is_flag=True, help="Only count the points and the builds that they need.")
@click.option(
    "--repeats", type=click.IntRange(1), default=REPEATS, show_default=True, help="Timed calls, at most."
)
@click.option("--timeout", type=_SECONDS, default=300, show_default=True, help="Seconds for a point to run.")
@click.option("--build-timeout", type=_SECONDS, default=900, show_default=True, help="Seconds for a build.")
@jobs_option
def sweep(
    operators: tuple[type[Operator], ...],
    backend: str | None,
    target: str | None,
    sizes: str,
    columns: str | None,
    channels: str | None,
    labels: tuple[str, ...],
    first_case: bool,
    csv_path: Path | None,
    as_json: bool,
    dry_run: bool,
    repeats: int,
    timeout: float,
    build_timeout: float,
    jobs: int | None,
) -> None:
    """Check and time each case of these operators, or of all, at every size and grid.

    A grid that an operator or the NPU lacks is left out. Exits with 1 if a point fails.

    \b
    Example:
      iron sweep --backend npu --sizes 1024,2048 --columns 1,2,4,8 --channels 1,2 --csv sweep.csv
    """
    if labels and first_case:
        raise click.UsageError("give --case or --first-case, not both.")
    if math.isnan(timeout + build_timeout):
        raise click.UsageError("--timeout and --build-timeout are numbers of seconds.")
    csv_to_stdout = csv_path == Path("-")
    if as_json and csv_to_stdout:
        raise click.UsageError("--json and `--csv -` cannot share standard output.")
    try:
        cases = 1 if first_case else labels or None
        points = testing.sweep(operators or None, sizes, columns, channels, backend, target, cases)
    except IronValueError as error:
        raise click.UsageError(f"{error}.") from None
    backend, target = points[0].backend, points[0].target
    if dry_run:
        return _print_builds(points, get_builder(backend, target).name, as_json)

    with closing(Worker(lambda _: describe(backend, target), _OPENING_SECONDS)) as opener:
        machine = opener(None)
    points = [replace(point, backend=machine.backend) for point in points]
    results: list[Result] = []
    with ExitStack() as stack:
        reports: list[CsvReport | JsonReport] = []
        if csv_path:
            file = sys.stdout if csv_to_stdout else stack.enter_context(_open(csv_path))
            reports.append(CsvReport(file))
        if as_json:
            reports.append(report := JsonReport(sys.stdout, machine, target))
            stack.callback(lambda: report.close(sum(result.ok for result in results) == len(points)))
        elif not csv_to_stdout:
            stack.callback(_print_results, results, machine)  # after Ctrl-C too
        faults = _build(points, jobs, build_timeout)
        quiet = (as_json or csv_to_stdout) and sys.stdout.isatty()  # the rows show the progress
        for result in stack.enter_context(closing(_run(points, faults, repeats, timeout, quiet))):
            results.append(result)
            for each in reports:
                each.add(as_row(result, machine))
    if not all(result.ok for result in results):
        raise SystemExit(1)


def _open(path: Path) -> Any:
    return path.open("w", encoding="utf-8", errors="replace", newline="")


def _build(points: Sequence[Point], jobs: int | None, timeout: float) -> dict[Point, str]:
    """All of it before any timing. Returns why the points that cannot be built cannot."""
    faults: dict[Point, str] = {}

    def build(group: list[Point]) -> None:
        for index, point in enumerate(group):
            start = time.monotonic()
            try:
                op, inputs = point.example()
                op.compile(*inputs)
            except MissingBuildError:
                continue  # the run raises it again, with the command that builds it
            except Exception as error:
                if time.monotonic() - start >= timeout:
                    faults.update(
                        dict.fromkeys(group[index:], f"its build hung: not done after {timeout:g} s")
                    )
                    return
                faults[point] = str(error) if isinstance(error, IronError) else repr(error)

    # The sizes of one image go to one job, so that no other waits for it.
    by_image = groupby(points, lambda p: (p.operator, p.case.label, p.columns, p.channels))
    build_all(build, [list(group) for _, group in by_image], jobs, timeout)
    return faults


def _run(
    points: Sequence[Point], faults: dict[Point, str], repeats: int, timeout: float, quiet: bool
) -> Generator[Result, None, None]:
    with closing(Worker(lambda index: points[index].run(repeats), timeout)) as worker:
        for index, point in enumerate(points if quiet else tracked(points, "Running")):
            try:
                yield point.failed(faults[point]) if point in faults else worker(index)
            except WorkerError as error:
                yield point.failed(str(error))


def _print_builds(points: Sequence[Point], backend: str, as_json: bool) -> None:
    count = count_builds(points, backend)
    if as_json:
        return print_json({"backend": backend, "target": points[0].target, **asdict(count)})
    if count.cached is None:
        detail = "one for each kernel, less what the cache holds"
    else:
        detail = (
            f"they run on {counted(count.images, 'xclbin')} of {counted(count.kernels, 'kernel')}, "
            f"and the cache holds {count.cached}"
        )
    click.echo(
        f"{counted(count.points, 'point')} on {backend}, for {points[0].target}, "
        f"would need {counted(count.builds, 'build')}: {detail}."
    )


def _print_results(results: Sequence[Result], machine: Machine) -> None:
    if not results:
        return
    numeric = "Size", "Columns", "Channels", "µs", "GB/s", "Modelled NPU µs"
    headers = "Operator", "Case", *numeric[:3], "Worst error", *numeric[3:], "Result"
    print_table(headers, map(_cells, results), right=numeric)
    failed = [result for result in results if not result.ok]
    for r in failed:
        click.echo(f"\n{r.operator}, {r.case}, size {r.size}, {r.columns}x{r.channels} cores: {r.error}")
    total = counted(len(results), "point")
    outcome = f"{len(failed)} of {total} FAILED" if failed else f"{total} passed"
    click.echo(f"\n{outcome} on {machine.backend}, for {results[0].target}.")
    click.echo(f"Device: {machine.device}. Driver: {machine.driver}. Toolchain: {machine.toolchain}.")


def _cells(r: Result) -> tuple[str | Text, ...]:
    worst = "-" if r.unit is None else f"{float('inf') if r.worst is None else r.worst:.2g} {r.unit}"
    figures = ("-" if value is None else figure(value) for value in (r.latency_us, r.gb_per_s, r.modelled_us))
    outcome = Text("ok", "green") if r.ok else Text("FAILED", "bold red")
    return r.operator, r.case, str(r.size), str(r.columns), str(r.channels), worst, *figures, outcome
