"""`iron bench`: time the operators or a whole model, on `cpu` or the NPU, or model them."""

import json
import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from iron.backends import default_target, get_backend
from iron.backends.host import set_num_threads
from iron.bench import measured, modelled, tables
from iron.bench.llm import drafts, reports
from iron.bench.llm import tables as model_tables
from iron.checkpoints import load_weights
from iron.cli import llm
from iron.cli.operators import ShapeType, flag
from iron.cli.options import DECODER_OPTIONS, QUANTIZE_OPTION, json_option
from iron.cli.output import announcements, print_json, print_table, progress
from iron.dataflow import TARGETS
from iron.errors import IronValueError
from iron.llm.families import read_config
from iron.llm.outlines import outline
from iron.llm.packing import GROUP
from iron.llm.passes import MOST_SHORT
from iron.operators import OPERATORS
from iron.testing.report import describe

_OVERHEADS = "overheads"


class _Outcome(NamedTuple):
    report: dict[str, Any]
    tables: list[tables.Table]


class _CountsType(click.ParamType):
    name = "N,N"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        counts = (click.IntRange(0).convert(part.strip(), param, ctx) for part in value.split(","))
        return tuple(dict.fromkeys(counts))


class _CommandType(click.ParamType):
    name = "COMMAND"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            words = [value] if shutil.which(value) else shlex.split(value)  # A path may hold spaces.
        except ValueError as error:
            self.fail(str(error), param, ctx)
        if not (words and (program := shutil.which(os.path.expanduser(words[0])))):
            self.fail(f"{value!r} does not begin with a program that can be run.", param, ctx)
        return [program, *words[1:]]


_MODEL_OPTIONS = [
    click.Option(["--model"], help="Time this whole model instead: a GGUF file, a folder or a Hub id."),
    click.Option(
        ["--prefill"],
        type=_CountsType(),
        help="Tokens of each prompt, or 0 for none. [default: 256,2048; modelled, 1024]",
    ),
    click.Option(
        ["--depth"], type=_CountsType(), help="Decode after so many tokens. [default: 0,4096; modelled, 1024]"
    ),
    click.Option(
        ["--decode"], type=click.IntRange(0), default=64, show_default=True, help="Tokens to decode, or 0."
    ),
    click.Option(
        ["--answer"],
        type=click.IntRange(0),
        help=f"Tokens of each task that times drafts, or 0. [default: {drafts.ANSWER_TOKENS}; modelled, 0]",
    ),
    click.Option(["--answers-from"], metavar="MODEL", help="With --modelled, this model answers the tasks."),
    click.Option(
        ["--llama-bench"],
        type=_CommandType(),
        multiple=True,
        help='Race this llama-bench too, with any options of its own, as in "./llama-bench -rtr 1".',
    ),
    click.Option(["--profile"], is_flag=True, help="Give the time of each kind of the model's steps."),
    click.Option(["--target"], type=click.Choice(TARGETS), help="The model's NPU generation."),
    QUANTIZE_OPTION,
    click.Option(["--group-size"], default=GROUP, show_default=True, help="The weights of an int4 scale."),
    *(option for option in DECODER_OPTIONS if option.name != "context"),
]


@click.command(params=_MODEL_OPTIONS)
@click.argument("names", nargs=-1, type=click.Choice([*OPERATORS, _OVERHEADS]), metavar="[NAME]...")
@click.option(
    "--backend",
    type=click.Choice(["cpu", "npu", "sim"]),
    default="cpu",
    show_default=True,
    help="Where ours run; sim only with --model.",
)
@click.option(
    "--shape",
    type=ShapeType(),
    default="4096x4096",
    show_default=True,
    help="Rows and columns of the input; NxK of a weight.",
)
@click.option("--modelled", "is_modelled", is_flag=True, help="Give the NPUs' modelled times instead.")
@click.option(
    "--threads",
    type=click.IntRange(1),
    help="Threads for us and each peer. [default: IRON_NUM_THREADS, else all CPUs]",
)
@click.option("--rounds", type=click.IntRange(1), help="Turns for each side. [default: 5; with --model, 3]")
@json_option
@click.option("--markdown", is_flag=True, help="Print the tables as Markdown.")
@click.option(
    "--save",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write the JSON report to this file.",
)
def bench(
    names: tuple[str, ...],
    backend: str,
    shape: tuple[int, int],
    is_modelled: bool,
    threads: int | None,
    rounds: int | None,
    as_json: bool,
    markdown: bool,
    save: Path | None,
    **model_options: Any,
) -> None:
    """Time the operators, beside torch, torchao and llama.cpp where those are installed.

    A NAME is an operator from `iron list`, or "overheads". The default is all.

    With --model, time a language model's prefill, decode and start-up, and take its peak memory.
    """
    if as_json and markdown:
        raise click.UsageError("give --json or --markdown, not both")
    if backend != "cpu" and is_modelled:
        raise click.UsageError(f"--backend {backend} measures, so leave out --modelled")
    if threads:
        set_num_threads(threads)
    if model_options["model"] is None:
        for name in filter(_is_given, model_options):
            raise click.UsageError(f"{flag(name)} goes with --model")
        outcome = _bench_operators(names, backend, shape, is_modelled, rounds or 5)
    elif names or _is_given("shape"):
        raise click.UsageError("a NAME and --shape are for operators, so leave them out with --model")
    else:
        outcome = _bench_model(backend=backend, is_modelled=is_modelled, rounds=rounds or 3, **model_options)

    shown = [table for table in outcome.tables if table.rows]
    if as_json:
        print_json(outcome.report)
    elif markdown:
        click.echo("\n\n".join(table.markdown() for table in shown))
    else:
        for table in shown:
            click.echo(f"{table.caption}\n")
            print_table(table.headers, table.rows, table.numeric)
            click.echo()
    if save:  # This comes last, so that a path that cannot be written loses no result.
        save.write_text(json.dumps(outcome.report, indent=2) + "\n")


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT


def _bench_operators(
    names: Sequence[str], backend: str, shape: tuple[int, int], is_modelled: bool, rounds: int
) -> _Outcome:
    if backend == "sim":
        raise click.UsageError("--backend sim goes with --model; for the operators, try --modelled")
    if _OVERHEADS in names and is_modelled:
        raise click.UsageError(f"{_OVERHEADS} are measured, so leave out --modelled")
    if _OVERHEADS in names and backend == "npu":
        raise click.UsageError(f"{_OVERHEADS} are those of cpu, so leave out --backend npu")
    operators = [name for name in dict.fromkeys(names or OPERATORS) if name != _OVERHEADS]
    if is_modelled:
        with progress("Modelling") as show:
            report = modelled.report(operators, shape, show)
        return _Outcome(report, tables.modelled_tables(report))
    npu = describe(backend, default_target()) if backend == "npu" else None
    with_overheads = backend == "cpu" and (_OVERHEADS in names or not names)
    with progress("Timing", is_timed=True) as show:
        report = measured.report(operators, backend, shape, rounds, with_overheads, show)
    if npu:
        report["machine"]["npu"] = asdict(npu)
    return _Outcome(report, tables.measured_tables(report))


def _bench_model(
    *,
    model: str,
    prefill: Sequence[int] | None,
    depth: Sequence[int] | None,
    decode: int,
    answer: int | None,
    answers_from: str | None,
    llama_bench: Sequence[Sequence[str]],
    profile: bool,
    revision: str | None,
    is_modelled: bool,
    rounds: int,
    **options: Any,
) -> _Outcome:
    """`options` are keywords of `iron.llm.load`."""
    if profile and options["backend"] != "cpu":
        raise click.UsageError("--profile times the steps of cpu, so leave out --backend")
    if llama_bench and (profile or is_modelled):
        raise click.UsageError("--llama-bench races, so leave out --profile and --modelled")
    if answers_from and not is_modelled:
        raise click.UsageError("--answers-from goes with --modelled")
    if answer and profile and not is_modelled:
        raise click.UsageError("--profile times single passes, so leave out --answer")
    get_backend(options["backend"], options["target"])  # A missing NPU is reported before any download.
    if is_modelled:
        placed_anywhere = {name: value for name, value in options.items() if name != "backend"}
        sketch = outline(model, revision=revision, **placed_anywhere)
        checkpoint, config = sketch.checkpoint, sketch.config
    else:
        checkpoint = load_weights(model, revision=revision, check=read_config)
        config = read_config(checkpoint)
    if llama_bench and not checkpoint.gguf:
        raise click.UsageError("--llama-bench needs a GGUF file")
    try:
        scenarios = reports.choose_scenarios(prefill, depth, decode, is_modelled, config.context)
    except IronValueError as error:
        raise click.UsageError(str(error)) from None
    if not scenarios and not (answer or answers_from):
        raise click.UsageError("there is nothing to time: see --prefill, --decode and --depth")

    weights = reports.describe_weights(checkpoint, config)
    report = {"model": model, "weights": weights, "options": options, "modelled": is_modelled}
    if is_modelled:
        click.echo(f"Weights: {sketch.weights}", err=True)
        with progress("Modelling") as show:
            report |= reports.modelled(sketch, scenarios, show)
        shown = model_tables.modelled_tables(report, with_steps=profile)
        if answer or (answers_from and answer is None):
            writer = llm.load(answers_from) if answers_from else llm.load(model, revision=revision, **options)
            position = min((depth or [reports.MODELLED_POSITIONS])[0], config.context - MOST_SHORT)
            with progress("Answering the tasks"):
                report["drafts"] = drafts.modelled(sketch, position, writer, answer or drafts.ANSWER_TOKENS)
            report["answers_from"] = answers_from or model
            shown.append(drafts.table(report))
        return _Outcome(report, shown)
    if profile:
        loaded = llm.load(checkpoint, context=max(scenario.context for scenario in scenarios), **options)
        with progress("Timing", is_timed=True) as show:
            report |= reports.profile(loaded, scenarios, rounds, show)
        return _Outcome(report, model_tables.profile_tables(report))
    shown = []
    if scenarios:
        with announcements() as announce:
            report |= reports.measure(checkpoint, config, scenarios, rounds, options, announce, llama_bench)
        shown += model_tables.measured_tables(report)
    if answer or (answer is None and decode and drafts.can_answer(checkpoint, config)):
        loaded = llm.load(checkpoint, **options)
        with announcements() as announce:
            report["drafts"] = drafts.measure(loaded, answer or drafts.ANSWER_TOKENS, rounds, announce)
        shown.append(drafts.table(report))
    return _Outcome(report, shown)
