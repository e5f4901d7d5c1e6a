"""`iron embed`: vectors for texts."""

import json
from pathlib import Path
from typing import Any

import click
import numpy as np

from iron.backends import get_backend
from iron.checkpoints import load_weights
from iron.cli import llm
from iron.cli.options import ENCODER_OPTIONS, backend_option, json_option, target_option
from iron.cli.output import print_json, progress
from iron.llm.encoders.loading import load_encoder, read_encoder

_TEXTS_AT_ONCE = 256  # The progress bar moves after so many.


@click.command(params=list(ENCODER_OPTIONS))
@click.argument("model")
@click.argument("texts", nargs=-1, metavar="[TEXT]...")
@click.option("--prompt-name", help='One of the model\'s prompts, such as "query", to put before each text.')
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Save the vectors in this new .npy file, and print none.",
)
@json_option
@backend_option
@target_option
def embed(
    model: str,
    texts: tuple[str, ...],
    prompt_name: str | None,
    output: Path | None,
    as_json: bool,
    revision: str | None,
    **options: Any,
) -> None:
    """Turn each TEXT into a vector, and print it as a line of JSON.

    MODEL is a sentence-transformers folder, or its Hugging Face id. Without TEXT, or with -, each line of
    standard input is a text.

    \b
    Example:
      iron embed sentence-transformers/all-MiniLM-L6-v2 "What is an NPU?"
    """
    if output and as_json:
        raise click.UsageError("give --output or --json, not both.")
    if output and (output.exists() or not output.parent.is_dir()):
        raise click.UsageError(
            f"--output must name a new file in a folder that exists, which {output} is not."
        )
    if not texts and llm.stdin_is_terminal():
        raise click.UsageError("give a TEXT, or pipe some lines to standard input.")
    lines = [line.removesuffix("\n") for line in llm.piped_lines()] if texts in ((), ("-",)) else list(texts)
    get_backend(options["backend"], options["target"])  # A missing NPU is reported before any download.
    checkpoint = load_weights(model, revision=revision, check=read_encoder)
    with llm.loading_progress(checkpoint, quantizes=not checkpoint) as show:
        encoder = load_encoder(checkpoint, progress=show, **options)
    click.echo(f"Weights: {encoder.weights}", err=True)

    ids, prompt_tokens = encoder.tokenize(lines, prompt_name), encoder.prompt_tokens(prompt_name)
    vectors = np.empty((len(ids), encoder.dimensions), np.float32)
    with progress("Embedding; the first run must build kernels") as show:
        for first in range(0, len(ids), _TEXTS_AT_ONCE):
            show(first, len(ids))
            some = slice(first, first + _TEXTS_AT_ONCE)
            vectors[some] = encoder.embed_ids(ids[some], prompt_tokens)
    if output:
        with output.open("xb") as file:
            np.save(file, vectors)
    elif as_json:
        print_json({"model": model, "weights": encoder.weights, "embeddings": vectors.tolist()})
    else:
        for vector in vectors:
            click.echo(json.dumps(vector.tolist()))
