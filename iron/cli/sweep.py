"""`iron sweep`: check and time operators over sizes and grids."""

import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path

import click
from rich.text import Text

from iron import testing
from iron.backends import get_builder
from iron.bench.tables import figure
from iron.cli.operators import OperatorType
from iron.cli.options import backend_option, jobs_option, json_option, target_option
from iron.cli.output import counted, print_json, print_table, progress
from iron.errors import IronValueError
from iron.operators import Operator
from iron.testing import Point, Result
from iron.testing.grid import DEFAULT_SIZES, ROWS
from iron.testing.point import REPEATS
from iron.testing.report import CsvReport, JsonReport, Machine, as_row
from iron.testing.runs import build_points, count_builds, describe_from_child, run_points

_SECONDS = click.FloatRange(0, 86400, min_open=True)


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

    machine = describe_from_child(backend, target)
    points = [replace(point, backend=machine.backend) for point in points]
    results: list[Result] = []
    with ExitStack() as stack:
        reports: list[CsvReport | JsonReport] = []
        if csv_to_stdout:
            reports.append(CsvReport(sys.stdout))
        elif csv_path:
            file = stack.enter_context(csv_path.open("w", encoding="utf-8", errors="replace", newline=""))
            reports.append(CsvReport(file))
        # The callbacks run after Ctrl-C too.
        if as_json:
            report = JsonReport(sys.stdout, machine, target)
            reports.append(report)
            stack.callback(lambda: report.close(len(results) == len(points) and all(r.ok for r in results)))
        elif not csv_to_stdout:
            stack.callback(_print_results, results, machine)
        with progress("Building") as show:
            faults = build_points(points, show, jobs, build_timeout)
        rows_show_progress = (as_json or csv_to_stdout) and sys.stdout.isatty()
        if not rows_show_progress:
            show = stack.enter_context(progress("Running", is_timed=True))
        for result in stack.enter_context(closing(run_points(points, faults, repeats, timeout))):
            results.append(result)
            show(len(results), len(points))
            for each in reports:
                each.add(as_row(result, machine))
    if not all(result.ok for result in results):
        raise SystemExit(1)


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
    where, figures = ("Size", "Columns", "Channels"), ("µs", "GB/s", "Modelled NPU µs")
    headers = "Operator", "Case", *where, "Worst error", *figures, "Result"
    print_table(headers, map(_cells, results), right=(*where, *figures))
    failed = [result for result in results if not result.ok]
    for r in failed:
        click.echo(f"\n{r.operator}, {r.case}, size {r.size}, {r.columns}x{r.channels} cores: {r.error}")
    total = counted(len(results), "point")
    outcome = f"{len(failed)} of {total} FAILED" if failed else f"{total} passed"
    click.echo(f"\n{outcome} on {machine.backend}, for {results[0].target}.")
    click.echo(f"Device: {machine.device}. Driver: {machine.driver}. Toolchain: {machine.toolchain}.")


def _cells(result: Result) -> list[str | Text]:
    where = result.operator, result.case, str(result.size), str(result.columns), str(result.channels)
    values = result.latency_us, result.gb_per_s, result.modelled_us
    figures = ("-" if value is None else figure(value) for value in values)
    return [*where, worst_cell(result), *figures, outcome_cell(result)]


def worst_cell(result: Result) -> str:
    if result.unit is None:
        return "-"
    worst = math.inf if result.worst is None else result.worst
    return f"{worst:.2g} {result.unit}"


def outcome_cell(result: Result) -> Text:
    return Text("ok", "green") if result.ok else Text("FAILED", "bold red")
