"""The benchmarks' reports as tables, for the terminal and as Markdown."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

BenchReport = Mapping[str, Any]  # It is what `iron bench --json` prints.


@dataclass(frozen=True)
class Table:
    caption: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[str] = ()  # These headers' columns are aligned to the right.

    def markdown(self) -> str:
        rule = ["--:" if header in self.numeric else "---" for header in self.headers]
        lines = (f"| {' | '.join(cells)} |" for cells in (self.headers, rule, *self.rows))
        return "\n".join((self.caption, "", *lines))


def figure(value: float) -> str:
    """Write a number with three significant digits, and no exponent."""
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:,.{max(2 - exponent, 0)}f}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{figure(seconds)} s"
    if seconds >= 1e-3:
        return f"{figure(seconds * 1e3)} ms"
    return f"{figure(seconds * 1e6)} µs"


def machine_text(machine: Mapping[str, Any]) -> str:
    features = ", ".join(machine["features"])
    return (
        f"{machine['cpu']} ({features}), threads: {machine['threads']}, load average: {machine['load']:.1f}"
    )


def measured_tables(report: BenchReport) -> list[Table]:
    rows = []
    for result in report["operators"]:
        milliseconds = figure(result["seconds"] * 1e3)
        rate = figure(result["bytes"] / result["seconds"] / 1e9)
        ours = [result["operator"], result["case"], milliseconds, rate]
        for peer in result["peers"]:
            name = f"{peer['library']} {peer['fastest']}"
            rows.append([*ours, name, figure(peer["seconds"] * 1e3), f"{peer['speedup']:.2f}x"])
        if not result["peers"]:
            rows.append([*ours, "", "", ""])
    headers = "Operator", "Case", "Ours, ms", "GB/s", "Peer", "Peer, ms", "Speed-up"
    overheads = [(each["name"], duration(each["seconds"])) for each in report["overheads"]]
    return [
        Table(_measured_caption(report), headers, rows, ("Ours, ms", "GB/s", "Peer, ms", "Speed-up")),
        Table("Overheads, on the same machine.", ("Step", "Time"), overheads, ("Time",)),
    ]


def _measured_caption(report: BenchReport) -> str:
    machine, (rows, columns) = report["machine"], report["shape"]
    peers = ", ".join(f"{name} {version}" for name, version in machine["peers"].items()) or "none installed"
    where = f"Measured on `{report['backend']}` at {rows}x{columns}:"
    if npu := machine.get("npu"):
        where += f" {npu['device']}, {npu['driver']}, {npu['toolchain']}. The peers ran on"
    return f"{where} {machine_text(machine)}, Python {machine['python']}. Peers: {peers}."


def modelled_tables(report: BenchReport) -> list[Table]:
    tables = [_constants_table(report["npus"])]
    numeric = "DRAM, MB", "Dispatches", "Modelled ms"
    for target in reversed(report["npus"]):
        rows = [
            (
                result["operator"],
                result["case"],
                figure(result["dram_bytes"] / 1e6),
                str(result["dispatches"]),
                figure(result["seconds"] * 1e3),
                result["limit"],
            )
            for result in report["operators"]
            if result["target"] == target
        ]
        caption = "Modelled for {} at {}x{}.".format(target, *report["shape"])
        tables.append(Table(caption, ("Operator", "Case", *numeric, "Limit"), rows, numeric))
    return tables


def _constants_table(npus: Mapping[str, Mapping[str, Any]]) -> Table:
    def row(label: str, field: str, show: Callable[[float], str]) -> list[str]:
        cells = [label]
        for npu in npus.values():
            value = show(npu[field])
            cells.append(f"unknown; {value} assumed" if field in npu["assumed"] else value)
        return cells

    rows = [
        row("Clock", "clock_hz", lambda hz: f"{hz / 1e9:g} GHz"),
        row("One DMA channel", "stream_bytes_per_cycle", lambda size: f"{size} bytes a cycle"),
        row("DRAM", "dram_bytes_per_second", lambda rate: f"{rate / 1e9:g} GB/s"),
        row("A dispatch", "dispatch_seconds", duration),
        row("An image switch", "switch_seconds", duration),
    ]
    return Table("The model's constants.", ("Constant", *npus), rows)
