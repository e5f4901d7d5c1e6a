"""Perplexity of a dense model, and of that model in each quantization scheme.

The default text is the Python language reference (PSF licence), as the standard library ships it for
`help()`. It changes a little with Python's version, so the output names both the version and a digest.
"""

import hashlib
import math
import platform
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import click
import torch

from iron.checkpoints import load_weights
from iron.formats import SCHEMES
from iron.nn import load_model
from iron.nn.text import load_tokenizer

TOPICS = ("execmodel", "objects", "import", "function", "class", "exceptions", "assignment", "calls", "types")
VARIANTS = (*SCHEMES, "int8+int8", "int4+int8")


def reference_text() -> str:
    """Paragraphs, unwrapped: hard line breaks would be most of what the model has to guess."""
    paragraphs = (paragraph for topic in TOPICS for paragraph in topics[topic].split("\n\n"))
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


@torch.inference_mode()
def score(model: Any, windows: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The perplexity, and the likeliest next token at each position."""
    losses, choices = [], []
    for window in windows:
        logits = model(window[None], use_cache=False).logits[0, :-1].float()
        losses.append(torch.nn.functional.cross_entropy(logits, window[1:]))
        choices.append(logits.argmax(-1))
    return math.exp(torch.stack(losses).mean()), torch.cat(choices)


@click.command(help=__doc__)
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--text", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="A UTF-8 file.")
@click.option("--window", type=click.IntRange(min=2), default=512, show_default=True, help="Tokens in each.")
@click.option("--windows", type=click.IntRange(min=1), default=16, show_default=True, help="At most so many.")
@click.option(
    "--scheme",
    "variants",
    type=click.Choice(VARIANTS),
    multiple=True,
    default=VARIANTS,
    help="Repeatable; +int8 quantizes the activations too.  [default: all]",
)
@click.option("--backend")
def main(
    model: str, text: Path | None, window: int, windows: int, variants: tuple[str, ...], backend: str | None
) -> None:
    checkpoint = load_weights(model)
    content = text.read_text(encoding="utf-8") if text else reference_text()
    tokens = load_tokenizer(checkpoint)(content, verbose=False)["input_ids"]
    windows = min(windows, len(tokens) // window)
    if not windows:
        raise click.UsageError(f"the text has {len(tokens)} tokens, but one window needs {window}")
    batch = torch.tensor(tokens[: windows * window]).view(windows, window)
    source = text or f"the Python {platform.python_version()} language reference"
    digest = hashlib.sha256(content.encode()).hexdigest()[:12]
    click.echo(f"{model} on {source} (SHA-256 {digest}), {windows} windows of {window} tokens\n")

    dense, dense_choices = score(load_model(checkpoint, dtype="bf16"), batch)
    click.echo("| Weights | Activations | Perplexity | Against bf16 | Same likeliest token |")
    click.echo("|---|---|---|---|---|")
    click.echo(f"| bf16 | bf16 | {dense:.2f} | | |")
    for variant in variants:
        scheme, _, activations = variant.partition("+")
        network = load_model(
            checkpoint, backend, dtype="bf16", quantize=scheme, activations=activations or None
        )
        perplexity, choices = score(network, batch)
        same = (choices == dense_choices).float().mean()
        click.echo(
            f"| {scheme} | {activations or 'bf16'} | {perplexity:.2f} "
            f"| {perplexity / dense - 1:+.1%} | {same:.1%} |"
        )


if __name__ == "__main__":
    main()
