"""Options that several commands share."""

import click

from iron.backends import BACKENDS
from iron.dataflow import TARGETS
from iron.formats import SCHEMES

backend_option = click.option(
    "--backend",
    type=click.Choice(BACKENDS),
    help="Where to run. [default: IRON_BACKEND, else auto]",
)
target_option = click.option(
    "--target", type=click.Choice(TARGETS), help="The NPU generation. [default: the one present, else npu2]"
)
jobs_option = click.option(
    "-j", "--jobs", type=click.IntRange(min=1), help="Builds at once. [default: one a CPU]"
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")

# The keywords of `load_model` that decide which kernels a model runs.
MODEL_OPTIONS = (
    click.Option(["--quantize"], type=click.Choice(SCHEMES), help="Quantize a dense model to this scheme."),
    click.Option(["--group-size"], default=32, show_default=True, help="For --quantize int4."),
    click.Option(["--lm-head"], is_flag=True, help="With --quantize, quantize the output head too."),
    click.Option(
        ["--activations"], type=click.Choice(["int8"]), help="Quantize the input of a model's layers too."
    ),
    click.Option(
        ["--dtype"],
        type=click.Choice(["bf16", "f16", "f32"]),
        help="Of a model's activations. [default: its own]",
    ),
)
