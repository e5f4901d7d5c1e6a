"""Draw the speed-ups in reports of `iron bench --json`, on operators or on models, as an SVG chart.

python scripts/chart.py REPORT.json... docs/performance.svg
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import click
from targets import Score, scores

WIDTH, TOP, ROW, BAR = 920, 104, 27, 16
CASE_X, PLOT_LEFT, PLOT_RIGHT = 230, 480, 890
INK, FAINT, GRID = "#1f2328", "#59636e", "#e1e4e8"
COLOURS = {"torch": "#2f6fb5", "torchao": "#8fb8e0", "llama.cpp": "#e0903a"}
TIMES = "\N{MULTIPLICATION SIGN}"


def add(parent: Element, tag: str, text: str | None = None, **attributes: float | str) -> None:
    values = {k.replace("_", "-"): v if isinstance(v, str) else f"{v:.1f}" for k, v in attributes.items()}
    SubElement(parent, tag, values).text = text


def comparisons(report: dict[str, Any]) -> Iterator[Score]:
    """Yield each ratio to a peer, turned so that more is better."""
    for score in scores(report):
        if score.peer is None:
            continue
        if score.less_is_better:
            score = score._replace(value=1 / score.value, target=1 / score.target if score.target else None)
        yield score


def add_heading(svg: Element, report: dict[str, Any], libraries: list[str]) -> None:
    machine = report["machine"]
    title = "The cpu back end against each peer: further right is better"
    add(svg, "text", title, x=20, y=32, font_size=17, font_weight="bold")
    shape = " at {}{}{}".format(report["shape"][0], TIMES, report["shape"][1]) if "shape" in report else ""
    where = f"Measured{shape} on {machine['cpu']}, threads: {machine['threads']}. Logarithmic scale."
    add(svg, "text", where, x=20, y=53, fill=FAINT)
    x = PLOT_LEFT
    for library in libraries:
        add(svg, "rect", x=x, y=73, width=12, height=12, fill=COLOURS[library])
        add(svg, "text", library, x=x + 18, y=84)
        x += 42 + 7 * len(library)
    add_target(svg, x + 6, 79)
    add(svg, "text", "target", x=x + 18, y=84)


def add_target(svg: Element, x: float, y: float) -> None:
    add(svg, "path", d=f"M{x - 5:.1f},{y}l5,-6l5,6l-5,6z", fill=INK, stroke="white")


def draw(reports: list[dict[str, Any]]) -> Element:
    rows = [row for report in reports for row in comparisons(report)]
    if not rows:
        raise click.ClickException(
            "the report has no peers: install torch or llama-cpp-python, and run `iron bench --json` again"
        )
    powers = [math.log2(value) for row in rows for value in (row.value, row.target or 1)]
    low, high = math.floor(min(*powers, 0) - 0.1), math.ceil(max(*powers, 0) + 0.1)
    bottom = TOP + ROW * len(rows)

    def place(speedup: float) -> float:
        return PLOT_LEFT + (math.log2(speedup) - low) / (high - low) * (PLOT_RIGHT - PLOT_LEFT - 50)

    size = {"width": str(WIDTH), "height": str(bottom + 40), "viewBox": f"0 0 {WIDTH} {bottom + 40}"}
    style = {"font-family": "Helvetica, Arial, sans-serif", "font-size": "13", "fill": INK}
    svg = Element("svg", size | style, xmlns="http://www.w3.org/2000/svg")
    add(svg, "rect", width="100%", height="100%", fill="white")
    add_heading(svg, reports[0], list(dict.fromkeys(row.peer for row in rows)))
    for power in range(low, high + 1):
        x = place(2**power)
        add(svg, "line", x1=x, x2=x, y1=TOP - 4, y2=bottom + 4, stroke=GRID if power else INK)
        add(svg, "text", f"{2**power:g}{TIMES}", x=x, y=bottom + 22, text_anchor="middle", fill=FAINT)
    for i, row in enumerate(rows):
        y = TOP + ROW * i + ROW // 2
        if i == 0 or row.subject != rows[i - 1].subject:
            add(svg, "text", row.subject, x=20, y=y + 4, font_weight="bold")
        add(svg, "text", row.case, x=CASE_X, y=y + 4, fill=FAINT)
        left, right = sorted((place(1), place(row.value)))
        add(svg, "rect", x=left, y=y - BAR / 2, width=right - left, height=BAR, fill=COLOURS[row.peer])
        if row.target:
            add_target(svg, place(row.target), y)
        add(svg, "text", f"{row.value:.2f}{TIMES}", x=WIDTH - 20, y=y + 4, text_anchor="end")
    return svg


@click.command(help=__doc__)
@click.argument("reports", type=click.File(), nargs=-1, required=True)
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
def main(reports: tuple[TextIO, ...], output: Path) -> None:
    try:
        svg = draw([json.load(report) for report in reports])
    except (ValueError, KeyError, TypeError) as error:
        raise click.ClickException(f"expected the output of `iron bench --json`, but met {error!r}") from None
    indent(svg)
    output.write_text(tostring(svg, encoding="unicode") + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
