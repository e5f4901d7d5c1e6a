"""`iron mlir`: print an operator's design."""

from typing import Any

import click

from iron.cli.operators import OperatorCommand, OperatorType, make_example
from iron.cli.options import target_option
from iron.operators import Operator


@click.command(cls=OperatorCommand)
@click.argument("operator", type=OperatorType())
@target_option
def mlir(operator: type[Operator], target: str | None, **values: Any) -> None:
    """Print the design of OPERATOR's first dispatch, as mlir-aie text.

    `iron list` names the operators, and `iron mlir OPERATOR --help` shows the options of one.

    \b
    Example:
      iron mlir quantize_mx --element e2m1 --num-aie-columns 1 --target npu1
    """
    op, inputs = make_example(operator, values, backend="npu", target=target)
    click.echo(op.mlir(*inputs), nl=False)
