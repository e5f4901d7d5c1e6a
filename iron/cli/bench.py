"""`iron bench`: time the operators or a whole model, on `cpu` or the NPU, or model them."""

import itertools
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from iron.backends import default_target
from iron.backends.host import set_num_threads
from iron.bench import SHAPE, llama, measured, modelled, tables
from iron.bench.model import NPUS
from iron.bench.overheads import overheads
from iron.bench.timing import keep_pages
from iron.bench.workloads import workloads
from iron.cli import bench_model
from iron.cli.operators import ShapeType, shape_text
from iron.cli.options import json_option
from iron.cli.output import print_json, print_table, tracked
from iron.operators import OPERATORS
from iron.testing.machine import describe

_OVERHEADS, _LLAMA = "overheads", "llama"
_Report = tuple[dict[str, Any], list[tables.Table]]


@click.command(params=list(bench_model.OPTIONS))
@click.argument("names", nargs=-1, type=click.Choice([*OPERATORS, _OVERHEADS, _LLAMA]), metavar="[NAME]...")
@click.option(
    "--backend",
    type=click.Choice(["cpu", "npu", "sim"]),
    default="cpu",
    show_default=True,
    help="Where ours run; sim only with --model.",
)
@click.option(
    "--shape",
    type=ShapeType(),
    default=shape_text(SHAPE),
    show_default=True,
    help="Rows and columns of the input; NxK of a weight.",
)
@click.option("--modelled", "is_modelled", is_flag=True, help="Model the NPUs from sim's counts instead.")
@click.option(
    "--threads",
    type=click.IntRange(1),
    help="For us and each peer. [default: IRON_NUM_THREADS, else all CPUs]",
)
@click.option("--rounds", type=click.IntRange(1), help="Turns for each side. [default: 5; with --model, 3]")
@json_option
@click.option("--markdown", is_flag=True, help="Print the tables as Markdown.")
@click.option(
    "--save",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write the JSON report to this file.",
)
def bench(
    names: tuple[str, ...],
    backend: str,
    shape: tuple[int, int],
    is_modelled: bool,
    threads: int | None,
    rounds: int | None,
    as_json: bool,
    markdown: bool,
    save: Path | None,
    **whole: Any,
) -> None:
    """Time the operators, beside torch, torchao and llama.cpp where those are installed.

    A NAME is an operator from `iron list`, or "overheads", or with --modelled "llama". The default is all.

    With --model, time a language model's prefill, decode and start-up, and take its peak memory.
    """
    if as_json and markdown:
        raise click.UsageError("give --json or --markdown, not both")
    if _OVERHEADS in names and is_modelled:
        raise click.UsageError(f"{_OVERHEADS} are measured, so leave out --modelled")
    if _LLAMA in names and not is_modelled:
        raise click.UsageError(f"{_LLAMA} is modelled, so add --modelled")
    if backend != "cpu" and is_modelled:
        raise click.UsageError(f"--backend {backend} measures, so leave out --modelled")
    if backend == "npu" and _OVERHEADS in names:
        raise click.UsageError(f"{_OVERHEADS} are those of cpu, so leave out --backend npu")
    source = click.get_current_context().get_parameter_source
    given = [name for name in (*whole, "shape") if source(name) is not ParameterSource.DEFAULT]
    if "model" in given and (names or "shape" in given):
        raise click.UsageError("a NAME and --shape are for operators, so leave them out with --model")
    if "model" not in given and (stray := [name for name in given if name in whole]):
        raise click.UsageError(f"--{stray[0].replace('_', '-')} goes with --model")
    if "model" not in given and backend == "sim":
        raise click.UsageError("--backend sim goes with --model; for the operators, try --modelled")
    if threads:
        set_num_threads(threads)
    operators = [name for name in dict.fromkeys(names or OPERATORS) if name in OPERATORS]
    if "model" in given:
        report, shown = bench_model.run(backend=backend, is_modelled=is_modelled, rounds=rounds or 3, **whole)
    elif is_modelled:
        report, shown = _modelled(operators, shape, with_llama=_LLAMA in names or not names)
    else:
        with_overheads = backend == "cpu" and (_OVERHEADS in names or not names)
        report, shown = _measured(operators, backend, shape, rounds or 5, with_overheads)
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


def _measured(
    operators: list[str], backend: str, shape: tuple[int, int], rounds: int, with_overheads: bool
) -> _Report:
    npu = asdict(describe(backend, default_target())) if backend == "npu" else None
    if not keep_pages():
        click.echo("Warning: this C library has no mallopt, so the times include page faults.", err=True)
    machine = measured.machine() | ({"npu": npu} if npu else {})
    chosen = [workload for name in operators for workload in workloads(name)]
    if (backend, shape) != ("cpu", SHAPE):
        chosen = [replace(workload, target=None) for workload in chosen]
    results = [measured.measure(workload, shape, rounds, backend) for workload in tracked(chosen, "Timing")]
    costs = list(overheads(shape, rounds)) if with_overheads else []
    report = {
        "backend": backend,
        "machine": machine,
        "shape": shape,
        "operators": [asdict(result) for result in results],
        "overheads": [asdict(cost) | {"met": cost.met} for cost in costs],
    }
    return report, [tables.measured_table(results, machine, shape), tables.overhead_table(costs)]


def _modelled(operators: list[str], shape: tuple[int, int], with_llama: bool) -> _Report:
    chosen = [(name, case, target) for target in NPUS for name in operators for case in modelled.cases(name)]
    results = [modelled.model(*choice, shape) for choice in tracked(chosen, "Counting")]
    ways = list(itertools.product(llama.MATMULS, (128, 32), NPUS)) if with_llama else []
    tokens = [llama.token(*way) for way in tracked(ways, "Llama 3.2 1B")]
    report = {
        "modelled": True,
        "npus": {target: asdict(npu) for target, npu in NPUS.items()},
        "shape": shape,
        "operators": [asdict(result) for result in results],
        "llama": [asdict(token) for token in tokens],
    }
    return report, [
        tables.npu_table(NPUS),
        *(tables.modelled_table(results, target, shape) for target in reversed(NPUS)),
        tables.missed_table(results),
        tables.llama_table(tokens),
    ]
