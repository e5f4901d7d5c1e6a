"""Prefill and decode speed of a quantized model, beside transformers in bf16.

The models take turns in one process, so that both see the same load on the machine. Each generates greedily
through `model.generate`, with the same prompt and the same number of tokens.
"""

import statistics

import click
import torch
import transformers

from iron.checkpoints import load_weights
from iron.formats import SCHEMES
from iron.nn import load_model, text

PROMPT = "Explain, in a few paragraphs, why the sky is blue."


@click.command(help=__doc__)
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--scheme", type=click.Choice(SCHEMES), default="int4", show_default=True)
@click.option("--tokens", type=click.IntRange(min=2), default=64, show_default=True, help="In each round.")
@click.option("--rounds", type=click.IntRange(min=1), default=7, show_default=True)
@click.option("--variants", is_flag=True, help="Also time int8 activations, a quantized head and no fusion.")
@click.option("--backend")
def main(model: str, scheme: str, tokens: int, rounds: int, variants: bool, backend: str | None) -> None:
    checkpoint = load_weights(model)
    tokenizer = text.load_tokenizer(checkpoint)
    prompt = text.encode(tokenizer, PROMPT)
    options: dict[str, dict] = {scheme: {}}
    if variants:
        options[f'{scheme}, `activations="int8"`'] = {"activations": "int8"}
        options[f"{scheme}, `lm_head=True`"] = {"lm_head": True}
        options[f"{scheme}, `fuse=False`"] = {"fuse": False}
    baseline = "transformers, bf16"
    models = {
        baseline: transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype="bfloat16")
    }
    for label, extra in options.items():
        models[label] = load_model(checkpoint, backend, dtype="bf16", quantize=scheme, **extra)

    speeds: dict[str, list[text.Speed]] = {label: [] for label in models}
    settings = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens}
    for _ in range(rounds + 1):
        for label, network in models.items():
            speeds[label].append(text.stream(network, tokenizer, prompt, lambda piece: None, **settings))
    # The first round compiles kernels and touches pages.
    decode = {label: [run.decode_rate or 0 for run in runs[1:]] for label, runs in speeds.items()}

    click.echo(
        f"{model}: {len(prompt)} prompt tokens, {tokens} new, {torch.get_num_threads()} torch threads, "
        f"median of {rounds} rounds\n"
    )
    click.echo("| Model | Prefill, tokens/s | Decode, tokens/s | Slowest and fastest | Decode against bf16 |")
    click.echo("|---|---|---|---|---|")
    for label, rates in decode.items():
        prefill = statistics.median(run.prefill_rate for run in speeds[label][1:])
        rate = statistics.median(rates)
        click.echo(
            f"| {label} | {prefill:.0f} | {rate:.1f} | {min(rates):.1f}, {max(rates):.1f} "
            f"| {rate / statistics.median(decode[baseline]):.2f} |"
        )


if __name__ == "__main__":
    main()
