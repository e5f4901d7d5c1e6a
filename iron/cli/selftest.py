"""`iron selftest`: check every operator against its reference."""

from dataclasses import asdict

import click
from rich.text import Text

from iron.backends import default_target, get_backend
from iron.checkpoints import load_weights
from iron.cli.options import backend_option, json_option, target_option
from iron.cli.output import counted, print_json, print_table, progress_bar
from iron.cli.sweep import outcome_cell, worst_cell
from iron.testing import Result
from iron.testing.selftest import QUICK_CASES
from iron.testing.selftest import selftest as run_selftest


@click.command()
@click.argument("checkpoint", required=False)
@backend_option
@target_option
@click.option("--all-cases", is_flag=True, help=f"Every case of each operator, not its first {QUICK_CASES}.")
@json_option
def selftest(
    checkpoint: str | None, backend: str | None, target: str | None, all_cases: bool, as_json: bool
) -> None:
    """Check every operator against its reference. Exits with 1 on a mismatch.

    With CHECKPOINT, a folder, a GGUF file or a Hugging Face id, the inputs are that model's own layers: one
    of each shape and format.
    """
    backend = get_backend(backend, target).name
    target = target or default_target()
    weights = None if checkpoint is None else load_weights(checkpoint)
    with progress_bar() as bar:
        task = bar.add_task("", total=None)

        def show(stage: str, done: int, total: int) -> None:
            bar.update(task, description=stage, completed=done, total=total)

        results = run_selftest(weights, all_cases, backend, target, show)
    failed = [result for result in results if not result.ok]
    if as_json:
        rows = [asdict(each) | {"shape": list(map(int, each.shape.split("x")))} for each in results]
        print_json({"backend": backend, "target": target, "ok": not failed, "results": rows})
    else:
        headers = ("Operator", "Case", "Shape", "Back end", "Worst error", "GB/s", "Result")
        print_table(headers, map(_cells, results), right=("Shape", "GB/s"))
        for result in failed:
            click.echo(f"\n{result.operator}, {result.case}: {result.error}")
        checks = counted(len(results), "check")
        outcome = f"{len(failed)} of {checks} FAILED" if failed else f"All {checks} passed"
        click.echo(f"\n{outcome} on {backend}, for {target}.")
    if failed:
        raise SystemExit(1)


def _cells(result: Result) -> list[str | Text]:
    speed = "-" if result.gb_per_s is None else f"{result.gb_per_s:.3g}"
    where = result.operator, result.case, result.shape, result.backend
    return [*where, worst_cell(result), speed, outcome_cell(result)]
