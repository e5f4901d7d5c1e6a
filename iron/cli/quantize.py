"""`iron quantize`: a quantized copy of a dense model."""

import math
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import numpy as np
from rich.filesize import decimal

from iron.checkpoints import Checkpoint, load_weights
from iron.checkpoints.quantize import quantize_checkpoint, relative_error
from iron.checkpoints.staging import staged_folder
from iron.cli.options import json_option
from iron.cli.output import counted, print_json, progress_bar
from iron.errors import IronValueError
from iron.formats import SCHEMES, QuantizedWeight


@click.command()
@click.argument("model")
@click.option("-o", "--output", metavar="DIR", required=True, help="The folder to make.")
@click.option("--scheme", type=click.Choice(SCHEMES, case_sensitive=False), default="int4", show_default=True)
@click.option("--group-size", default=32, show_default=True, help="For int4; -1 gives a row one scale.")
@click.option("--lm-head", is_flag=True, help="Quantize the output head too.")
@click.option("--skip", metavar="PATTERN", multiple=True, help="Leave dense the modules whose names end so.")
@click.option("--revision", help="Of a Hub id.")
@click.option("-f", "--force", "--overwrite", is_flag=True, help="Replace DIR if it holds a model.")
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
    as_json: bool,
) -> None:
    """Save a quantized copy of MODEL, as a compressed-tensors folder. It needs no torch.

    MODEL is a folder or a Hugging Face id.

    \b
    Example:
      iron quantize HuggingFaceTB/SmolLM2-135M-Instruct --scheme int4 -o smollm2-int4
    """
    QuantizedWeight.quantize(np.zeros((1, 1), np.float32), scheme, group_size)  # refuses a bad size early
    with _interruptible(), staged_folder(output, force, "--force") as folder, progress_bar() as bar:
        checkpoint = load_weights(model, revision=revision)
        if checkpoint.folder.resolve().is_relative_to(Path(output).expanduser().resolve()):
            raise IronValueError(f"{output} holds the dense model, which would be lost; name a new folder")
        if bar.disable:
            click.echo(f"Quantizing {checkpoint.path}", err=True)
        task = bar.add_task("Quantizing layers", total=None)
        layers = quantize_checkpoint(
            checkpoint,
            folder,
            scheme,
            group_size,
            lm_head,
            skip,
            lambda done, total: bar.update(task, completed=done, total=total),
        )
        before, after = _nbytes(checkpoint), _nbytes(load_weights(folder))
    errors, overall = {layer.name: relative_error([layer]) for layer in layers}, relative_error(layers)
    if as_json:
        sizes = {"bytes_before": before, "bytes_after": after}
        return print_json({"output": output, "scheme": scheme, **sizes, "error": overall, "layers": errors})
    worst = max(errors, key=errors.__getitem__)
    click.echo(f"Wrote {output}, with {counted(len(layers), 'layer')} in {scheme}")
    click.echo(f"Size: {decimal(before)} before, {decimal(after)} after ({after / before:.0%})")
    click.echo(f"Relative error of the weights: {overall:.2%}; the worst is {errors[worst]:.2%}, in {worst}")


def _nbytes(checkpoint: Checkpoint) -> int:
    return sum(
        math.prod(checkpoint.tensor_shape(name)) * checkpoint.tensor_dtype(name).itemsize
        for name in checkpoint.tensor_names
    )


@contextmanager
def _interruptible() -> Iterator[None]:
    """SIGTERM acts as Ctrl-C does, so that no gigabytes stay behind in a hidden folder."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
