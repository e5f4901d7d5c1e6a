"""`iron generate`: text from a language model."""

import gc
import warnings
from functools import partial
from typing import Any

import click

from iron.cli import llm
from iron.cli.engines import ModelLoader
from iron.errors import IronWarning
from iron.llm.decoding import Generation
from iron.llm.passes import BLOCKS
from iron.llm.sampling import Sampling


@click.command()
@click.argument("model")
@click.argument("prompt", required=False)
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
@llm.effort_option
@llm.model_options
def generate(
    model: str,
    prompt: str | None,
    system: str | None,
    raw: bool,
    max_new_tokens: int,
    temperature: float | None,
    seed: int | None,
    reasoning_effort: str | None,
    **loading: Any,
) -> None:
    """Answer PROMPT with a language model.

    MODEL is a folder, a GGUF file or a Hugging Face id. Without PROMPT, or with -, it is read from standard
    input. The text goes to standard output; progress and speed go to standard error.

    \b
    Example:
      iron generate HuggingFaceTB/SmolLM2-135M-Instruct "What is an NPU?" --quantize int4
    """
    # Loading and tracing make many objects and little garbage, and one answer is soon over.
    click.get_current_context().call_on_close(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(100_000)
    settings: dict[str, Any] = {"temperature": temperature, "seed": seed}
    Sampling().overridden(**settings)  # A mistake is reported before any download.
    if prompt is None and llm.stdin_is_terminal():
        raise click.UsageError("give a PROMPT, or pipe one to standard input.")
    if prompt is None or prompt == "-":
        prompt = llm.piped_text()
    loader = ModelLoader(model, **loading)
    asked = _as_messages(prompt, system) if loader.text.has_template and not raw else prompt
    if system is not None and isinstance(asked, str):
        raise click.UsageError("--system needs a chat template, but the model has none or --raw is given.")
    # A prompt that cannot fit is refused before the long wait.
    is_brief = len(loader.text.prompt(asked, loader.context)) <= BLOCKS["cpu"]
    if not isinstance(asked, str) and prompt.strip() not in loader.text.render(asked):
        warnings.warn(
            "the chat template leaves the prompt out; --raw does without it", IronWarning, stacklevel=1
        )
    loaded = loader.load(is_brief=is_brief)
    settings |= {
        "max_tokens": max_new_tokens,
        "reasoning_effort": reasoning_effort,
        "draft": loader.load_draft(),
    }
    answer = loader.text.generate(loaded.new_state(), asked, fit=True, **settings)
    with llm.prompt_progress(answer.state):
        llm.print_answer(llm.begun(answer.pieces()) if is_brief else answer.pieces(), verbatim=True)
    if answer.finish_reason == "length" and len(answer.ids) < max_new_tokens:
        click.echo(f"The context of {loaded.context} tokens is full: see --context.", err=True)
    click.echo(f"backend: {loaded.backend} | {_rates(answer)} | engine: {loader.engine}", err=True)


def _as_messages(prompt: str, system: str | None) -> list[dict[str, str]]:
    messages = [{"role": "user", "content": prompt}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _rates(answer: Generation) -> str:
    prefill = f"{len(answer.prompt)} tokens, {len(answer.prompt) / answer.prefill_seconds:.1f} tokens/s"
    decoded = len(answer.ids) - 1  # The first new token comes out of the prefill.
    rate = f"{decoded / answer.decode_seconds:.1f} tokens/s" if decoded else "too short to time"
    if decoded:
        rate += f", {decoded / answer.passes:.2f} tokens a pass"
    return f"prefill: {prefill} | decode: {decoded} tokens, {rate}"
