"""Options that several commands share."""

from typing import Any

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

_DTYPES = {
    "bf16": ("bf16", "bfloat16"),
    "f16": ("f16", "fp16", "float16", "half"),
    "f32": ("f32", "fp32", "float32", "float"),
    "fp8": ("fp8", "f8", "e4m3", "fp8_e4m3", "float8_e4m3fn"),
    "auto": ("auto",),
}


class _Dtype(click.Choice):
    """Takes one of some dtypes, by any of its usual names. "auto" becomes None."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        spelled = str(value).lower().removeprefix("torch.")
        name = next((name for name, spellings in _DTYPES.items() if spelled in spellings), value)
        name = super().convert(name, param, ctx)
        return None if name == "auto" else name


ENGINE_OPTION = click.Option(
    ["--engine"],
    type=click.Choice(["auto", "iron", "torch"]),
    default="auto",
    help="iron needs no torch. [default: iron for the families that it knows]",
)
_HOLDINGS = click.Choice([*SCHEMES, "bf16"])
QUANTIZE_OPTION = click.Option(
    ["--quantize"], type=_HOLDINGS, help="Quantize a dense model to this scheme; bf16 keeps it dense."
)
_GROUP_SIZE_OPTION = click.Option(
    ["--group-size"], default=32, show_default=True, help="For --quantize int4."
)
_REVISION_OPTION = click.Option(["--revision"], help="A branch, tag or commit on the Hub.")
ENCODER_OPTIONS = (QUANTIZE_OPTION, _GROUP_SIZE_OPTION, _REVISION_OPTION)
# The further keywords of `iron.llm.load`.
DECODER_OPTIONS = (
    click.Option(["--head"], type=_HOLDINGS, help="Quantize the output head to this scheme."),
    click.Option(
        ["--kv"],
        type=_Dtype(["bf16", "fp8"]),
        default="bf16",
        show_default=True,
        help="Of the KV cache.",
    ),
    click.Option(
        ["--context"],
        type=click.IntRange(min=1),
        help="The most tokens, prompt and answer together. [default: the model's]",
    ),
    _REVISION_OPTION,
)
# The keywords of `load_model` that decide which kernels a model runs.
MODEL_OPTIONS = (
    QUANTIZE_OPTION,
    _GROUP_SIZE_OPTION,
    click.Option(["--lm-head"], is_flag=True, help="With --quantize, quantize the output head too."),
    click.Option(
        ["--activations"], type=click.Choice(["int8"]), help="Quantize the input of a model's layers too."
    ),
    click.Option(
        ["--dtype"],
        type=_Dtype(["bf16", "f16", "f32", "auto"]),
        help="Of a model's activations. [default: its own]",
    ),
)
