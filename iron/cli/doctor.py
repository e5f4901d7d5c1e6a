"""`iron doctor`."""

import json
import platform
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from rich.text import Text

from iron.backends import default_target, npu_backend
from iron.backends.doctor import Finding, diagnose
from iron.backends.npu import remembered
from iron.cli import engines, llm
from iron.cli.options import DECODER_OPTIONS, ENGINE_OPTION, MODEL_OPTIONS, json_option, target_option
from iron.cli.output import build_progress, counted, print_json, print_table
from iron.cli.report import machine_report, model_report, without_paths
from iron.version import __version__

_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red", "skipped": "dim"}


@click.command(params=[ENGINE_OPTION, *MODEL_OPTIONS, *DECODER_OPTIONS])
@click.argument("model", required=False)
@target_option
@click.option(
    "--report",
    metavar="FILE",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write a report to send us, with no private paths. It runs the MODEL, and times each step.",
)
@click.option(
    "--forget", is_flag=True, help="Forget what faults made it give up, so that all is tried again."
)
@json_option
def doctor(
    model: str | None, target: str | None, report: Path | None, forget: bool, as_json: bool, **options: Any
) -> None:
    """Check this machine's set-up, and give the fix for each problem. Exits with 1 on an error.

    With a MODEL, also say whether the cache has its NPU images. The other options are for that.
    """
    target = target or default_target()
    if report and not report.absolute().parent.is_dir():
        raise click.UsageError(f"there is no folder {report.parent} for the report.")
    if forget:
        click.echo(f"Forgot {counted(remembered.forget(), 'fault')}.", err=True)
    about_model = _run(model, target, options) if report and model is not None else None
    findings = diagnose(target)
    if report:
        whole = machine_report(findings, target) | {"model": about_model}
        report.write_text(json.dumps(without_paths(whole, model), indent=1) + "\n", "utf-8")
        click.echo(f"Wrote {report}", err=True)
    elif model is not None:
        findings += _images(model, target, options)
    python, system = platform.python_version(), platform.platform()
    if as_json:
        versions = {"version": __version__, "python": python, "platform": system}
        print_json({**versions, "findings": [asdict(finding) for finding in findings]})
    else:
        click.echo(f"iron-quant {__version__}, Python {python}, {system}\n")
        print_table(("Check", "Status", "Detail"), map(_row, findings))
        # Outside the table, where a long command is not folded, and so can be copied.
        for fix in dict.fromkeys(finding.fix for finding in findings if finding.fix):
            click.echo(
                f"\n{', '.join(dict.fromkeys(f.name for f in findings if f.fix == fix))}\n  Fix: {fix}"
            )
    if any(finding.status == "error" for finding in findings):
        raise SystemExit(1)


def _run(model: str, target: str, options: dict[str, Any]) -> dict[str, Any]:
    own = dict(options)
    if own.pop("engine") == "torch":
        raise click.UsageError("--report is for the iron engine.")
    revision = own.pop("revision")
    loaded = llm.load(model, revision=revision, backend="auto", target=target, **engines.for_iron(own))
    with build_progress():
        return model_report(loaded)


def _images(model: str, target: str, options: dict[str, Any]) -> list[Finding]:
    context = click.get_current_context()
    words = ["iron", "compile", "--model", model, "--target", target]
    for name, value in options.items():
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value or "auto")])]
    fix = f"run `{shlex.join(words)}`; or elsewhere with `--output DIR`, and then `iron cache import DIR`"
    images = dict.fromkeys(design.image for design in engines.model_designs(model, target, **options))
    return [
        Finding("Image", "ok", f"{image.name} is built for {target}")
        if npu_backend().find_build(image)
        else Finding("Image", "warning", f"{image.name} is not built for {target}", fix)
        for image in images
    ]


def _row(finding: Finding) -> tuple[str, Text, str]:
    return finding.name, Text(finding.status, _STYLES[finding.status]), finding.detail
