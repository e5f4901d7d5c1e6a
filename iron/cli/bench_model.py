"""`iron bench --model`: a whole language model, measured, profiled or modelled."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from iron.backends import get_backend
from iron.bench import targets
from iron.bench.llm import measured, steps, tables
from iron.bench.llm.trials import DECODE, PREFILL, Trial
from iron.bench.measured import machine
from iron.bench.tables import Table
from iron.checkpoints import load_weights
from iron.cli import llm
from iron.cli.options import DECODER_OPTIONS, QUANTIZE_OPTION
from iron.cli.output import progress_bar, tracked
from iron.dataflow import TARGETS
from iron.llm.packing import GROUP
from iron.llm.weights import read_config
from iron.program.timing import NPUS

_PREFILLS, _DEPTHS = (256, 2048), (0, 4096)


class _Counts(click.ParamType):
    name = "N,N"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        counts = (click.IntRange(0).convert(part.strip(), param, ctx) for part in value.split(","))
        return tuple(dict.fromkeys(counts))


OPTIONS = (
    click.Option(["--model"], help="Time this whole model instead: a GGUF file, a folder or a Hub id."),
    click.Option(
        ["--prefill"],
        type=_Counts(),
        help=f"Tokens of each prompt, or 0 for none. [default: 256,2048; modelled, {targets.POSITIONS}]",
    ),
    click.Option(
        ["--depth"],
        type=_Counts(),
        help=f"Decode after so many tokens. [default: 0,4096; modelled, {targets.POSITIONS}]",
    ),
    click.Option(
        ["--decode"], type=click.IntRange(0), default=64, show_default=True, help="Tokens to decode, or 0."
    ),
    click.Option(["--profile"], is_flag=True, help="Give the time of each kind of the model's steps."),
    click.Option(["--target"], type=click.Choice(TARGETS), help="The model's NPU generation."),
    QUANTIZE_OPTION,
    click.Option(["--group-size"], default=GROUP, show_default=True, help="For int4."),
    *(option for option in DECODER_OPTIONS if option.name != "context"),
)


def run(
    *,
    model: str,
    prefill: Sequence[int] | None,
    depth: Sequence[int] | None,
    decode: int,
    profile: bool,
    revision: str | None,
    is_modelled: bool,
    rounds: int,
    **options: Any,
) -> tuple[dict[str, Any], list[Table]]:
    """`options` are keywords of `iron.llm.load`."""
    if profile and options["backend"] != "cpu":
        raise click.UsageError("--profile times the steps of cpu, so leave out --backend")
    get_backend(options["backend"], options["target"])  # a missing NPU is reported before any download
    checkpoint = load_weights(model, revision=revision)
    config = read_config(checkpoint)
    trials = _trials(prefill, depth, decode, is_modelled, config.context)
    report: dict[str, Any] = {"model": model, "options": options, "modelled": is_modelled}
    if is_modelled:
        loaded = llm.load(checkpoint, **options)
        subject = targets.subject(checkpoint, config, options)
        rates = targets.RATES.get(subject, {}) if loaded.target == "npu2" else {}
        results = [steps.modelled(loaded, trial, rates) for trial in tracked(trials, "Counting")]
        report |= {"target": loaded.target, "npu": asdict(NPUS[loaded.target]), "results": results}
        return report, tables.modelled_tables(report, with_steps=profile)
    report["rounds"] = rounds
    if profile:
        report["machine"] = machine()
        loaded = llm.load(checkpoint, context=max(trial.context for trial in trials), **options)
        report["results"] = [steps.profiled(loaded, trial, rounds) for trial in tracked(trials, "Timing")]
        return report, tables.profile_tables(report)
    bar = progress_bar()
    bar.live.auto_refresh = False  # its thread would compete with what is timed
    with bar:
        task = bar.add_task("", total=None)

        def show(text: str) -> None:
            bar.update(task, description=text, advance=1, refresh=True)

        report |= measured.measure(checkpoint, config, trials, rounds, options, show)
    return report, tables.measured_tables(report)


def _trials(
    prefill: Sequence[int] | None, depth: Sequence[int] | None, decode: int, is_modelled: bool, context: int
) -> list[Trial]:
    """A default that the model's context cannot hold is left out."""
    prefills, depths = ((targets.POSITIONS,),) * 2 if is_modelled else (_PREFILLS, _DEPTHS)
    decode = min(decode, 1) if is_modelled else decode
    wanted = [(Trial(PREFILL, count), prefill) for count in prefill or prefills if count]
    wanted += [(Trial(DECODE, decode, count), depth) for count in depth or depths if decode]
    trials = []
    for trial, is_given in wanted:
        cause = f'"{trial.label}" needs a context of {trial.context}, but the model has {context}'
        if trial.context <= context:
            trials.append(trial)
        elif is_given:
            raise click.UsageError(cause)
        else:
            click.echo(f"Warning: {cause}, so it is left out.", err=True)
    if not trials:
        raise click.UsageError("there is nothing to time: see --prefill, --decode and --depth")
    return trials
