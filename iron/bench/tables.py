"""The benchmarks' results as tables, for the terminal and for docs/performance.md."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from iron.bench.measured import Measurement
from iron.bench.overheads import Overhead


@dataclass(frozen=True)
class Table:
    caption: str
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[str] = ()

    def markdown(self) -> str:
        rule = ["--:" if header in self.numeric else "---" for header in self.headers]
        lines = (f"| {' | '.join(cells)} |" for cells in (self.headers, rule, *self.rows))
        return "\n".join((self.caption, "", *lines))


def figure(value: float) -> str:
    """Three significant digits, with no exponent."""
    decimals = 2 - int(f"{value:.2e}".partition("e")[2])
    return f"{value:,.{max(decimals, 0)}f}"


def duration(seconds: float) -> str:
    unit, size = ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{figure(seconds / size)} {unit}"


def verdict(target: str, met: bool | None) -> str:
    return "" if met is None else f"{target}, {'met' if met else 'MISSED'}"


def measured_table(
    results: Iterable[Measurement], machine: Mapping[str, Any], shape: tuple[int, int]
) -> Table:
    rows = []
    for result in results:
        ours = [result.operator, result.case, figure(result.seconds * 1e3)]
        ours.append(figure(result.bytes / result.seconds / 1e9))
        for peer in result.peers:
            target = verdict(f"{peer.target}x", peer.met)
            theirs = f"{peer.library} {peer.fastest}", figure(peer.seconds * 1e3), f"{peer.speedup:.2f}x"
            rows.append([*ours, *theirs, target])
        if not result.peers:
            rows.append([*ours, "", "", "", ""])
    peers = ", ".join(f"{name} {version}" for name, version in machine["peers"].items()) or "none installed"
    caption = (
        f"Measured on `cpu` at {shape[0]}x{shape[1]}: {machine['cpu']} ({', '.join(machine['features'])}), "
        f"threads: {machine['threads']}, Python {machine['python']}. Peers: {peers}."
    )
    headers = "Operator", "Case", "Ours, ms", "GB/s", "Peer", "Peer, ms", "Speed-up", "Target"
    return Table(caption, headers, rows, ("Ours, ms", "GB/s", "Peer, ms", "Speed-up"))


def overhead_table(results: Iterable[Overhead]) -> Table:
    rows = [
        (o.name, duration(o.seconds), verdict(f"under {duration(o.target or 0)}", o.met)) for o in results
    ]
    return Table("Overheads, on the same machine.", ("Step", "Time", "Target"), rows, ("Time",))
