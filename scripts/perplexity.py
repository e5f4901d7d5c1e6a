"""Perplexity of a dense model, and of that model in each quantization scheme.

Of a GGUF file: on `iron.llm`, beside llama.cpp where llama-cpp-python is installed. That needs no torch.

The default text is the Python language reference (PSF licence), as the standard library ships it for
`help()`. It changes a little with Python's version, so the output names both the version and a digest.
"""

import hashlib
import math
import platform
from collections.abc import Callable, Iterable
from pathlib import Path
from pydoc_data.topics import topics

import click
import numpy as np

import iron.llm
from iron.backends.host import get_num_threads
from iron.bench.llm.reports import has_peer
from iron.checkpoints import Checkpoint, load_weights
from iron.formats import SCHEMES
from iron.llm.prompts import Prompter

TOPICS = ("execmodel", "objects", "import", "function", "class", "exceptions", "assignment", "calls", "types")
VARIANTS = (*SCHEMES, "int8+int8", "int4+int8")


def reference_text() -> str:
    """Unwrap the paragraphs, since hard line breaks would be most of what the model has to guess."""
    paragraphs = (paragraph for topic in TOPICS for paragraph in topics[topic].split("\n\n"))
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def encode(checkpoint: Checkpoint, text: str) -> list[int]:
    return Prompter(checkpoint).prompt(text)


def score(forward: Callable[[list[int]], np.ndarray], windows: np.ndarray) -> tuple[float, np.ndarray]:
    """Find the perplexity, and the likeliest token at each position. `forward` gives all the f32 logits."""
    losses, choices = [], []
    for window in windows:
        logits = forward(window.tolist())[:-1]
        logits = logits - logits.max(-1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), window[1:]])
        choices.append(logits.argmax(-1))
    return math.exp(np.mean(losses, dtype=np.float64)), np.concatenate(choices)


def against(result: tuple[float, np.ndarray], baseline: tuple[float, np.ndarray], digits: int) -> str:
    same = np.mean(result[1] == baseline[1])
    return f"{result[0]:.2f} | {result[0] / baseline[0] - 1:+.{digits}%} | {same:.1%}"


def compare_engines(checkpoint: Checkpoint, batch: np.ndarray, backend: str | None) -> None:
    ours = score(iron.llm.load(checkpoint, backend=backend).logits, batch)
    click.echo("| Engine | Perplexity | Against llama.cpp | Same likeliest token |")
    click.echo("|---|---|---|---|")
    if not has_peer():
        click.echo(f"| iron | {ours[0]:.2f} | | |")
        click.echo("For llama.cpp's, install llama-cpp-python.", err=True)
        return
    from iron.bench.llm.llama_cpp_engine import LlamaCpp

    peer = LlamaCpp(str(checkpoint.path), batch.shape[1], get_num_threads())

    def forward(ids: list[int]) -> np.ndarray:
        peer.truncate(0)
        return peer.feed_all(ids)

    theirs = score(forward, batch)
    click.echo(f"| llama.cpp | {theirs[0]:.2f} | | |")
    click.echo(f"| iron | {against(ours, theirs, 2)} |")


def compare_schemes(
    checkpoint: Checkpoint, batch: np.ndarray, backend: str | None, variants: Iterable[str]
) -> None:
    import torch

    from iron.nn import load_model

    def scored(model: torch.nn.Module) -> tuple[float, np.ndarray]:
        with torch.inference_mode():
            return score(
                lambda ids: model(torch.tensor([ids]), use_cache=False).logits[0].float().numpy(), batch
            )

    dense = scored(load_model(checkpoint, dtype="bf16"))
    click.echo("| Weights | Activations | Perplexity | Against bf16 | Same likeliest token |")
    click.echo("|---|---|---|---|---|")
    click.echo(f"| bf16 | bf16 | {dense[0]:.2f} | | |")
    for variant in variants:
        scheme, _, activations = variant.partition("+")
        network = load_model(
            checkpoint, backend, dtype="bf16", quantize=scheme, activations=activations or None
        )
        click.echo(f"| {scheme} | {activations or 'bf16'} | {against(scored(network), dense, 1)} |")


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
    help="Repeatable; +int8 quantizes the activations too.  [default: all]",
)
@click.option("--backend")
def main(
    model: str, text: Path | None, window: int, windows: int, variants: tuple[str, ...], backend: str | None
) -> None:
    checkpoint = load_weights(model)
    content = text.read_text(encoding="utf-8") if text else reference_text()
    if checkpoint.gguf and variants:
        raise click.UsageError("a GGUF file is scored as it is, so leave out --scheme")
    tokens = encode(checkpoint, content)
    windows = min(windows, len(tokens) // window)
    if not windows:
        raise click.UsageError(f"the text has {len(tokens)} tokens, but one window needs {window}")
    batch = np.array(tokens[: windows * window]).reshape(windows, window)
    source = text or f"the Python {platform.python_version()} language reference"
    digest = hashlib.sha256(content.encode()).hexdigest()[:12]
    click.echo(f"{model} on {source} (SHA-256 {digest}), {windows} windows of {window} tokens\n")
    if checkpoint.gguf:
        compare_engines(checkpoint, batch, backend)
    else:
        compare_schemes(checkpoint, batch, backend, variants or VARIANTS)


if __name__ == "__main__":
    main()
