"""Options that several commands share."""

import click

from iron.backends import BACKENDS
from iron.dataflow import TARGETS

backend_option = click.option(
    "--backend",
    type=click.Choice(BACKENDS),
    help="Where to run. [default: IRON_BACKEND, else auto]",
)
target_option = click.option(
    "--target", type=click.Choice(TARGETS), help="The NPU generation. [default: the one present, else npu2]"
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
