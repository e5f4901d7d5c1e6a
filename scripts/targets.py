"""Hold reports of `iron bench --json` against the project's own targets. Exits with 1 if one is missed.

python scripts/targets.py REPORT.json...
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import click

from iron.bench.tables import Table

# These are speed-ups over torch, on `cpu` at 4096x4096, for all of an operator's cases or for one.
SPEED_UPS = {
    "DequantI32": 1.5,
    ("DequantWeight", "int4, groups of 128"): 4,
    "QuantizeMX": 3,
}
LEAST_SPEED_UP = 1  # No other operator may lose to torch.
# An overhead takes at most so many seconds. The key is its name up to the first comma.
OVERHEADS = {
    "Cached call": 50e-6,
    "A step of a program": 3e-6,
    "import iron": 0.3,
    "First call on an empty cache": 10,
}


class Subject(NamedTuple):
    """A whole model's targets hold for these shapes, in these formats, and for no others."""

    shapes: str | None
    weights: str | None
    head: str | None = None  # It is set if the head is quantized anew.
    kv: str = "bf16"


LLAMA, SMOL = "Llama 3.2 1B", "SmolLM2-135M"
SHAPES = {(2048, 8192, 16, 128256): LLAMA, (576, 1536, 30, 49152): SMOL}
GGUF_FILE_TYPES = {2: "Q4_0", 7: "Q8_0", 15: "Q4_K_M"}

# On `cpu` we have at least so many times llama.cpp's tokens/s, and at most so many times its time and memory.
_PREFILLS = "Prefill of 256 tokens", "Prefill of 2048 tokens"
_EACH = {"Decode": 1.15} | dict.fromkeys(_PREFILLS, 1.5)
_EACH_1B = _EACH | {"Peak memory": 1.25}
_Q4_0 = {"Decode after 4096 tokens": 1.0, "Start-up": 1.25, "Memory at the end, less mapped files": 0.5}
RATIOS = {
    Subject(LLAMA, "Q4_0"): _EACH_1B | _Q4_0,
    Subject(LLAMA, "Q4_K_M"): _EACH_1B | dict.fromkeys(_PREFILLS, 1.35),
    Subject(LLAMA, "Q8_0"): _EACH_1B,
    Subject(SMOL, "Q4_0"): _EACH,
}
# These are tokens/s at 1024 positions, modelled for npu2.
MODELLED_PREFILL = {Subject(LLAMA, "Q4_0"): 6500, Subject(LLAMA, "Q4_K_M"): 5500}
MODELLED_DECODE = {
    Subject(LLAMA, "int4/128", "int4/128"): 75,
    Subject(LLAMA, "Q4_0"): 64,
    Subject(LLAMA, "Q4_0", "int4/32"): 70,
    Subject(LLAMA, "Q4_0", "int4/128"): 70,
    Subject(LLAMA, "Q4_K_M"): 61,
}


class Score(NamedTuple):
    """One figure of a report, with its target if it has one."""

    subject: str
    case: str
    value: float
    target: float | None
    peer: str | None = None  # With a peer, the figures are ratios.
    less_is_better: bool = False
    # No modelled figure is called met: it leaves out the host's time, and no chip has confirmed it.
    success: str = "met"

    @property
    def verdict(self) -> str | None:
        if self.target is None:
            return None
        is_reached = self.value <= self.target if self.less_is_better else self.value >= self.target
        return self.success if is_reached else "MISSED"


def scores(report: dict[str, Any]) -> Iterator[Score]:
    if "engines" in report:
        yield from _race_scores(report)
    elif "model" in report and report["modelled"]:
        yield from _modelled_scores(report)
    elif "overheads" in report:
        yield from _operator_scores(report)


def _operator_scores(report: dict[str, Any]) -> Iterator[Score]:
    is_judged = report["backend"] == "cpu" and report["shape"] == [4096, 4096]
    for result in report["operators"]:
        operator, case = result["operator"], result["case"]
        for peer in result["peers"]:
            target = None
            if is_judged and peer["library"] == "torch":
                target = SPEED_UPS.get((operator, case), SPEED_UPS.get(operator, LEAST_SPEED_UP))
            yield Score(operator, case, peer["speedup"], target, peer["library"])
    for each in report["overheads"]:
        target = OVERHEADS.get(each["name"].partition(",")[0])
        yield Score("Overheads, s", each["name"], each["seconds"], target, less_is_better=True)


def _subject(report: dict[str, Any]) -> Subject:
    weights, options = report["weights"], report["options"]

    def quantized_anew(option: str) -> str | None:
        return f"{options[option]}/{options['group_size']}" if options[option] else None

    shapes = SHAPES.get(tuple(weights[size] for size in ("hidden", "intermediate", "layers", "vocabulary")))
    stored = GGUF_FILE_TYPES.get(weights["gguf_file_type"])
    return Subject(shapes, quantized_anew("quantize") or stored, quantized_anew("head"), options["kv"])


def _race_scores(report: dict[str, Any]) -> Iterator[Score]:
    if not (peer := report["engines"].get("llama.cpp")):
        return
    is_fair = report["engines"]["iron"]["backend"] == "cpu" and not peer["unused_avx"]
    targets = RATIOS.get(_subject(report), {}) if is_fair else {}
    model = Path(report["model"]).stem
    for result in report["results"]:
        name, is_cost = result["name"], result["unit"] != "tokens/s"
        yield Score(model, name, result["ratio"], targets.get(name), "llama.cpp", is_cost)


def _modelled_scores(report: dict[str, Any]) -> Iterator[Score]:
    targets = {}
    if report["target"] == "npu2":
        targets = {
            "Decode after 1024 tokens": MODELLED_DECODE.get(_subject(report)),
            "Prefill of 1024 tokens": MODELLED_PREFILL.get(_subject(report)),
        }
    for result in report["results"]:
        # The host's steps count as no time, so with any of them the rate is only an upper bound.
        success = "undecided" if result["host_steps"] else "reached in the model"
        name, rate = result["name"], result["tokens_per_second"]
        yield Score(Path(report["model"]).stem, name, rate, targets.get(name), success=success)


@click.command(help=__doc__)
@click.argument("reports", type=click.File(), nargs=-1, required=True)
def main(reports: tuple[TextIO, ...]) -> None:
    try:
        judged = [score for report in reports for score in scores(json.load(report)) if score.verdict]
    except (ValueError, KeyError, TypeError) as error:
        raise click.ClickException(f"expected the output of `iron bench --json`, but met {error!r}") from None
    rows = [(s.subject, s.case, s.peer or "", f"{s.value:.4g}", f"{s.target:g}", s.verdict) for s in judged]
    headers = "Subject", "Case", "Over", "Figure", "Target", "Verdict"
    click.echo(Table("The figures that have a target.", headers, rows, ("Figure", "Target")).markdown())
    if any(score.verdict == "MISSED" for score in judged):
        sys.exit(1)


if __name__ == "__main__":
    main()
