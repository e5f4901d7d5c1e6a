"""`iron bench`: time the operators."""

from dataclasses import asdict
from typing import Any

import click

from iron.backends.host import set_num_threads
from iron.bench import SHAPE, measured, tables
from iron.bench.overheads import overheads
from iron.bench.timing import keep_pages
from iron.bench.workloads import workloads
from iron.cli.options import json_option
from iron.cli.output import print_json, print_table, progress_bar
from iron.operators import OPERATORS

_OVERHEADS = "overheads"
Report = tuple[dict[str, Any], list[tables.Table]]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*OPERATORS, _OVERHEADS]), metavar="[NAME]...")
@click.option("--threads", type=click.IntRange(1), help="For us and for each peer. [default: all CPUs]")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True, help="Turns for each side.")
@json_option
@click.option("--markdown", is_flag=True, help="Print the tables as Markdown.")
def bench(names: tuple[str, ...], threads: int | None, rounds: int, as_json: bool, markdown: bool) -> None:
    """Time the operators on cpu, beside torch, torchao and llama.cpp where those are installed.

    A NAME is an operator from `iron list`, or "overheads". With none, everything runs.
    """
    if as_json and markdown:
        raise click.UsageError("give --json or --markdown, not both")
    if threads:
        set_num_threads(threads)
    report, shown = _measured(list(dict.fromkeys(names or (*OPERATORS, _OVERHEADS))), rounds)
    if as_json:
        print_json(report)
    elif markdown:
        click.echo("\n\n".join(table.markdown() for table in shown))
    else:
        for table in shown:
            click.echo(f"{table.caption}\n")
            print_table(table.headers, table.rows, table.numeric)
            click.echo()


def _measured(names: list[str], rounds: int) -> Report:
    if not keep_pages():
        click.echo("Warning: this C library has no mallopt, so the times include page faults.", err=True)
    machine = measured.machine()
    chosen = [workload for name in names if name != _OVERHEADS for workload in workloads(name)]
    results, costs = [], []
    bar = progress_bar()
    bar.live.auto_refresh = False  # its thread would compete with what is timed
    with bar:
        task = bar.add_task("", total=len(chosen) + (_OVERHEADS in names))
        for workload in chosen:
            bar.update(task, description=workload.operator, refresh=True)
            results.append(measured.measure(workload, SHAPE, rounds))
            bar.advance(task)
        if _OVERHEADS in names:
            bar.update(task, description=_OVERHEADS, refresh=True)
            costs = list(overheads(SHAPE, rounds))
    report = {
        "machine": machine,
        "shape": SHAPE,
        "operators": [asdict(result) for result in results],
        "overheads": [asdict(cost) | {"met": cost.met} for cost in costs],
    }
    shown = tables.measured_table(results, machine, SHAPE), tables.overhead_table(costs)
    return report, [table for table in shown if table.rows]
