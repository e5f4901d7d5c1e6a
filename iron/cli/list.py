"""`iron list`: name the operators and their options."""

import inspect
from dataclasses import asdict
from typing import Any

import click

from iron.cli.operators import constructor_options, flag, variant_options
from iron.cli.options import json_option
from iron.cli.output import print_json, print_table
from iron.operators import OPERATORS, Operator


@click.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the operators, with the options that `iron mlir` and `iron compile` take for each."""
    reports = [_describe(operator) for operator in OPERATORS.values()]
    if as_json:
        return print_json(reports)
    rows = ((r["name"], r["class"], " ".join(map(flag, r["options"] | r["variant"]))) for r in reports)
    print_table(("Operator", "Class", "Options"), rows)


def _describe(operator: type[Operator]) -> dict[str, Any]:
    return {
        "name": operator.name,
        "class": operator.__name__,
        "description": inspect.getdoc(operator),
        "options": {operator.flag_names.get(k, k): v for k, v in constructor_options(operator).items()},
        "variant": variant_options(operator),
        "cases": [asdict(case) for case in operator.cases],
    }
