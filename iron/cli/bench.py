"""`iron bench`: time the operators on `cpu`, or model them on the NPU."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import click

from iron.backends.host import set_num_threads
from iron.bench import SHAPE, llama, measured, modelled, tables
from iron.bench.model import NPUS
from iron.bench.overheads import overheads
from iron.bench.timing import keep_pages
from iron.bench.workloads import workloads
from iron.cli.options import json_option
from iron.cli.output import print_json, print_table, progress_bar
from iron.operators import OPERATORS

_OVERHEADS, _LLAMA = "overheads", "llama"
_Item = TypeVar("_Item")
_Report = tuple[dict[str, Any], list[tables.Table]]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*OPERATORS, _OVERHEADS, _LLAMA]), metavar="[NAME]...")
@click.option("--modelled", "is_modelled", is_flag=True, help="Model the NPUs from sim's counts instead.")
@click.option(
    "--threads",
    type=click.IntRange(1),
    help="For us and each peer. [default: IRON_NUM_THREADS, else all CPUs]",
)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True, help="Turns for each side.")
@json_option
@click.option("--markdown", is_flag=True, help="Print the tables as Markdown.")
@click.option(
    "--save",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write the JSON report to this file.",
)
def bench(
    names: tuple[str, ...],
    is_modelled: bool,
    threads: int | None,
    rounds: int,
    as_json: bool,
    markdown: bool,
    save: Path | None,
) -> None:
    """Time the operators on cpu, beside torch, torchao and llama.cpp where those are installed.

    A NAME is an operator from `iron list`, or "overheads", or with --modelled "llama". The default is all.
    """
    if as_json and markdown:
        raise click.UsageError("give --json or --markdown, not both")
    if _OVERHEADS in names and is_modelled:
        raise click.UsageError(f"{_OVERHEADS} are measured, so leave out --modelled")
    if _LLAMA in names and not is_modelled:
        raise click.UsageError(f"{_LLAMA} is modelled, so add --modelled")
    if threads:
        set_num_threads(threads)
    operators = [name for name in dict.fromkeys(names or OPERATORS) if name in OPERATORS]
    if is_modelled:
        report, shown = _modelled(operators, with_llama=_LLAMA in names or not names)
    else:
        report, shown = _measured(operators, rounds, with_overheads=_OVERHEADS in names or not names)
    shown = [table for table in shown if table.rows]
    if as_json:
        print_json(report)
    elif markdown:
        click.echo("\n\n".join(table.markdown() for table in shown))
    else:
        for table in shown:
            click.echo(f"{table.caption}\n")
            print_table(table.headers, table.rows, table.numeric)
            click.echo()
    if save:  # last, so that a path that cannot be written loses no result
        save.write_text(json.dumps(report, indent=2) + "\n")


def _measured(operators: list[str], rounds: int, with_overheads: bool) -> _Report:
    if not keep_pages():
        click.echo("Warning: this C library has no mallopt, so the times include page faults.", err=True)
    machine = measured.machine()
    chosen = [workload for name in operators for workload in workloads(name)]
    results = [measured.measure(workload, SHAPE, rounds) for workload in _tracked(chosen, "Timing")]
    costs = list(overheads(SHAPE, rounds)) if with_overheads else []
    report = {
        "machine": machine,
        "shape": SHAPE,
        "operators": [asdict(result) for result in results],
        "overheads": [asdict(cost) | {"met": cost.met} for cost in costs],
    }
    return report, [tables.measured_table(results, machine, SHAPE), tables.overhead_table(costs)]


def _modelled(operators: list[str], with_llama: bool) -> _Report:
    chosen = [(name, case, target) for target in NPUS for name in operators for case in modelled.cases(name)]
    results = [modelled.model(*choice, SHAPE) for choice in _tracked(chosen, "Counting")]
    ways = list(itertools.product(llama.MATMULS, (128, 32), NPUS)) if with_llama else []
    tokens = [llama.token(*way) for way in _tracked(ways, "Llama 3.2 1B")]
    report = {
        "modelled": True,
        "npus": {target: asdict(npu) for target, npu in NPUS.items()},
        "shape": SHAPE,
        "operators": [asdict(result) for result in results],
        "llama": [asdict(token) for token in tokens],
    }
    return report, [
        tables.npu_table(NPUS),
        *(tables.modelled_table(results, target, SHAPE) for target in reversed(NPUS)),
        tables.missed_table(results),
        tables.llama_table(tokens),
    ]


def _tracked(items: Sequence[_Item], description: str) -> Iterator[_Item]:
    bar = progress_bar()
    bar.live.auto_refresh = False  # its thread would compete with what is timed
    with bar:
        task = bar.add_task(description, total=len(items))
        for item in items:
            yield item
            bar.update(task, advance=1, refresh=True)
