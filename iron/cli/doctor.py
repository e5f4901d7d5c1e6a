"""`iron doctor`."""

import platform
from dataclasses import asdict

import click
from rich.text import Text

from iron import __version__
from iron.backends.doctor import diagnose
from iron.backends.npu.findings import Finding
from iron.cli.options import json_option
from iron.cli.output import print_json, print_table

_STYLES = {"ok": "green", "warning": "yellow", "error": "bold red", "skipped": "dim"}


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Check this machine's set-up, and give the fix for each problem. Exits with 1 on an error."""
    findings = diagnose()
    python, system = platform.python_version(), platform.platform()
    if as_json:
        versions = {"version": __version__, "python": python, "platform": system}
        print_json({**versions, "findings": [asdict(finding) for finding in findings]})
    else:
        click.echo(f"iron-quant {__version__}, Python {python}, {system}\n")
        print_table(("Check", "Status", "Detail"), map(_row, findings))
        # Outside the table, where a long command is not folded, and so can be copied.
        for fix in dict.fromkeys(finding.fix for finding in findings if finding.fix):
            click.echo(f"\n{', '.join(f.name for f in findings if f.fix == fix)}\n  Fix: {fix}")
    if any(finding.status == "error" for finding in findings):
        raise SystemExit(1)


def _row(finding: Finding) -> tuple[str, Text, str]:
    return finding.name, Text(finding.status, _STYLES[finding.status]), finding.detail
