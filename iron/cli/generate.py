"""`iron generate`: text from a language model."""

import math
import sys
import warnings
from typing import Any, NamedTuple

import click

from iron.backends import get_backend
from iron.checkpoints import Checkpoint, load_weights
from iron.cli import engines, llm
from iron.cli.options import DECODER_OPTIONS, ENGINE_OPTION, MODEL_OPTIONS, backend_option, target_option
from iron.cli.output import progress_bar
from iron.errors import IronWarning
from iron.nn.extra import require


class _Request(NamedTuple):
    prompt: str
    system: str | None
    raw: bool
    max_new_tokens: int
    temperature: float | None
    seed: int | None


class _Report(NamedTuple):
    backend: str
    prompt_tokens: int
    prefill_rate: float
    new_tokens: int
    decode_rate: float | None


@click.command(params=[ENGINE_OPTION, *MODEL_OPTIONS, *DECODER_OPTIONS])
@click.argument("model")
@click.argument("prompt", required=False)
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
def generate(model: str, prompt: str | None, engine: str, revision: str | None, **options: Any) -> None:
    """Answer PROMPT with a language model.

    MODEL is a folder, a GGUF file or a Hugging Face id. Without PROMPT, or with -, it is read from standard
    input. The text goes to standard output; progress and speed go to standard error.

    \b
    Example:
      iron generate HuggingFaceTB/SmolLM2-135M-Instruct "What is an NPU?" --quantize int4
    """
    if options["temperature"] is not None and not math.isfinite(options["temperature"]):
        raise click.BadParameter(
            f"{options['temperature']} is not a finite number.", param_hint="'--temperature'"
        )
    if prompt is None and sys.stdin.isatty():
        raise click.UsageError("give a PROMPT, or pipe one to standard input.")
    request = _Request(
        _read() if prompt in (None, "-") else str(prompt), *map(options.pop, _Request._fields[1:])
    )
    get_backend(options["backend"], options["target"])  # a missing NPU is reported before any download
    checkpoint = load_weights(model, revision=revision)
    engine = engines.choose(engine, checkpoint, options)
    report = (_with_iron if engine == "iron" else _with_torch)(checkpoint, request, options)
    decode = "too short to time" if report.decode_rate is None else f"{report.decode_rate:.1f} tokens/s"
    click.echo(
        f"backend: {report.backend}"
        f" | prefill: {report.prompt_tokens} tokens, {report.prefill_rate:.1f} tokens/s"
        f" | decode: {report.new_tokens - 1} tokens, {decode} | engine: {engine}",
        err=True,
    )


def _read() -> str:
    """As a shell's `"$(cat file)"` would give it, but for a BOM and Windows' line ends."""
    try:
        with click.open_file("-", encoding="utf-8-sig") as stream:
            return str(stream.read()).replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError as error:
        raise click.UsageError(f"standard input is not UTF-8 ({error}); save the prompt as UTF-8.") from None


def _with_iron(checkpoint: Checkpoint, request: _Request, options: dict[str, Any]) -> _Report:
    from iron.llm.generation import Generator
    from iron.llm.weights import read_config

    text = Generator(checkpoint, read_config(checkpoint).vocabulary)  # its faults show before the long wait
    is_chat = text.has_template and not request.raw
    if request.system is not None and not is_chat:
        raise click.UsageError("--system needs a chat template, but the model has none or --raw is given.")
    turns = (("system", request.system), ("user", request.prompt))
    messages = [{"role": role, "content": content} for role, content in turns if content is not None]
    text.prompt(prompt := messages if is_chat else request.prompt)
    if is_chat and request.prompt.strip() not in text.render(messages):
        warnings.warn(
            "the chat template leaves the prompt out; --raw does without it", IronWarning, stacklevel=1
        )
    model = llm.load(checkpoint, **engines.for_iron(options))
    settings = {
        "max_tokens": request.max_new_tokens,
        "temperature": request.temperature,
        "seed": request.seed,
    }
    answer = text.generate(state := model.new_state(), prompt, fit=True, **settings)  # type: ignore[arg-type]
    with llm.prompt_progress(state):
        for piece in answer:
            click.echo(piece, nl=False)
    click.echo()
    if answer.finish_reason == "length" and len(answer.ids) < request.max_new_tokens:
        click.echo(f"The context of {model.context} tokens is full: see --context.", err=True)
    decoded, prompted = len(answer.ids) - 1, len(answer.prompt)
    decode_rate = decoded / answer.decode_seconds if decoded else None
    return _Report(model.backend, prompted, prompted / answer.prefill_seconds, decoded + 1, decode_rate)


def _with_torch(checkpoint: Checkpoint, request: _Request, options: dict[str, Any]) -> _Report:
    loading = engines.for_torch(options)
    require("the torch engine", "torch", "transformers")
    import torch

    from iron.llm.tokens import context_error
    from iron.nn import text

    text.check_generates(checkpoint)
    tokenizer = text.load_tokenizer(checkpoint)
    settings = text.stopping(checkpoint, tokenizer)
    tokens = text.encode(tokenizer, request.prompt, request.system, chat=not request.raw)
    if (context := options["context"] or math.inf) <= len(tokens):
        raise context_error(f"the prompt has {len(tokens)} tokens", options["context"])
    network, backend = _load(checkpoint, len(tokens), loading)

    room = text.room_after(network, tokens, checkpoint)
    settings["max_new_tokens"] = min(request.max_new_tokens, room or math.inf, context - len(tokens))
    if request.temperature is not None:
        settings |= {"do_sample": True, "temperature": request.temperature}
    if request.seed is not None:
        torch.manual_seed(request.seed)
    speed = text.stream(network, tokenizer, tokens, lambda piece: click.echo(piece, nl=False), **settings)
    click.echo()
    return _Report(backend, speed.prompt_tokens, speed.prefill_rate, speed.new_tokens, speed.decode_rate)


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
