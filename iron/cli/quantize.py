"""`iron quantize`: a quantized copy of a dense model."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import click
import numpy as np
from rich.filesize import decimal

from iron.checkpoints import load_weights
from iron.checkpoints.quantize import quantize_checkpoint, relative_error
from iron.checkpoints.staging import Destination
from iron.cli.options import json_option
from iron.cli.output import counted, print_json, progress
from iron.formats import SCHEMES, QuantizedWeight


@click.command()
@click.argument("model")
@click.option("-o", "--output", metavar="DIR", required=True, help="The folder to save in.")
@click.option("--scheme", type=click.Choice(SCHEMES, case_sensitive=False), default="int4", show_default=True)
@click.option("--group-size", default=32, show_default=True, help="For int4; -1 gives a row one scale.")
@click.option("--lm-head", is_flag=True, help="Quantize the output head too.")
@click.option("--skip", metavar="PATTERN", multiple=True, help="Leave dense the modules whose names end so.")
@click.option("--revision", help="A branch, tag or commit on the Hub.")
@click.option(
    "-f", "--force", "--overwrite", is_flag=True, help="Replace the model in DIR. Other files stay."
)
@click.option("--iron-only", is_flag=True, help="Save it even if transformers could not read it back.")
@json_option
def quantize(
    model: str,
    output: str,
    scheme: str,
    group_size: int,
    lm_head: bool,
    skip: tuple[str, ...],
    revision: str | None,
    force: bool,
    iron_only: bool,
    as_json: bool,
) -> None:
    """Save a quantized copy of MODEL, as a compressed-tensors folder. It needs no torch.

    MODEL is a folder or a Hugging Face id.

    \b
    Example:
      iron quantize HuggingFaceTB/SmolLM2-135M-Instruct --scheme int4 -o smollm2-int4
    """
    QuantizedWeight.quantize(np.zeros((1, 1), np.float32), scheme, group_size)  # It refuses a bad size.
    destination = Destination(output, force, "--force")
    if not os.path.exists(os.path.expanduser(model)):
        destination.check()  # A mistake is reported before any download.
    checkpoint = load_weights(model, revision=revision)
    if not sys.stderr.isatty():
        click.echo(f"Quantizing {checkpoint.path}", err=True)
    with _interruptible(), progress("Quantizing layers") as show:
        report = quantize_checkpoint(
            checkpoint, destination, scheme, group_size, lm_head, skip, iron_only, show
        )

    before, after = report.bytes_before, report.bytes_after
    errors = {layer.name: relative_error([layer]) for layer in report.layers}
    overall = relative_error(report.layers)
    if as_json:
        sizes = {"bytes_before": before, "bytes_after": after}
        return print_json({"output": output, "scheme": scheme, **sizes, "error": overall, "layers": errors})
    worst = max(errors, key=errors.__getitem__)
    click.echo(f"Wrote {output}, with {counted(len(errors), 'layer')} in {scheme}")
    click.echo(f"Size: {decimal(before)} before, {decimal(after)} after ({after / before:.0%})")
    click.echo(f"Relative error of the weights: {overall:.2%}; the worst is {errors[worst]:.2%}, in {worst}")


@contextmanager
def _interruptible() -> Iterator[None]:
    """SIGTERM and a lost terminal act as Ctrl-C does, so that no gigabytes stay behind in a hidden folder."""
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice to ignore one stands.
                signal.signal(number, signal.default_int_handler)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
