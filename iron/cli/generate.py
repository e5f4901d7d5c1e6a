"""`iron generate`: text from a language model."""

import math
from typing import TYPE_CHECKING, Any

import click

from iron.backends import get_backend
from iron.checkpoints import Checkpoint, load_weights
from iron.cli.options import MODEL_OPTIONS, backend_option, target_option
from iron.cli.output import progress_bar
from iron.nn.extra import require

if TYPE_CHECKING:
    from iron.nn.text import Speed


@click.command(params=list(MODEL_OPTIONS))
@click.argument("model")
@click.argument("prompt")
@backend_option
@target_option
@click.option("--system", help="A system message for the chat template.")
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, with no chat template.")
@click.option(
    "-n",
    "--max-new-tokens",
    type=click.IntRange(min=1),
    default=256,
    show_default=True,
    help="Stop after this many tokens.",
)
@click.option(
    "--temperature",
    type=click.FloatRange(min=0),
    help="0 always takes the likeliest token. [default: the model's]",
)
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), help="Make sampling repeatable.")
def generate(
    model: str,
    prompt: str,
    system: str | None,
    raw: bool,
    max_new_tokens: int,
    temperature: float | None,
    seed: int | None,
    **loading: Any,
) -> None:
    """Answer PROMPT with a language model.

    MODEL is a folder or a Hugging Face id. The text goes to standard output; progress and speed go to
    standard error.

    \b
    Example:
      iron generate HuggingFaceTB/SmolLM2-135M-Instruct "What is an NPU?" --quantize int4
    """
    if temperature is not None and not math.isfinite(temperature):
        raise click.BadParameter(f"{temperature} is not a finite number.", param_hint="'--temperature'")
    require("iron generate", "torch", "transformers")
    get_backend(loading["backend"], loading["target"])  # a missing NPU is reported before any download
    import torch

    from iron.nn import text

    checkpoint = load_weights(model)
    text.check_generates(checkpoint)
    tokenizer = text.load_tokenizer(checkpoint)
    settings = text.stopping(checkpoint, tokenizer)
    tokens = text.encode(tokenizer, prompt, system, chat=not raw)
    network, backend = _load(checkpoint, len(tokens), loading)

    room = text.room_after(network, tokens, checkpoint)
    settings["max_new_tokens"] = min(max_new_tokens, room or max_new_tokens)
    if temperature is not None:
        settings |= {"do_sample": True, "temperature": temperature}
    if seed is not None:
        torch.manual_seed(seed)
    speed = text.stream(network, tokenizer, tokens, lambda piece: click.echo(piece, nl=False), **settings)
    click.echo()
    click.echo(_summary(backend, speed), err=True)


def _load(checkpoint: Checkpoint, rows: int, options: dict[str, Any]) -> tuple[Any, str]:
    """The model, with its kernels compiled for a prompt of `rows` tokens, and the back end that runs them."""
    from iron.nn import Linear, load_model, text

    with progress_bar() as bar:
        if bar.disable:
            click.echo(f"Loading {checkpoint.folder}", err=True)
        task = bar.add_task("Quantizing layers" if options["quantize"] else "Loading layers", total=None)
        network = load_model(
            checkpoint, progress=lambda done, total: bar.update(task, completed=done, total=total), **options
        )
        bar.update(task, description="Compiling kernels")
        text.warm_up(network, rows)
    layer = next((module for module in network.modules() if isinstance(module, Linear)), None)
    return network, layer.backend if layer else "torch (the model is dense; try --quantize int4)"


def _summary(backend: str, speed: "Speed") -> str:
    decode = "too short to time" if speed.decode_rate is None else f"{speed.decode_rate:.1f} tokens/s"
    return (
        f"backend: {backend} | prefill: {speed.prompt_tokens} tokens, {speed.prefill_rate:.1f} tokens/s"
        f" | decode: {speed.new_tokens - 1} tokens, {decode}"
    )
