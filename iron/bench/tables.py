"""The benchmarks' results as tables, for the terminal and as Markdown."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from iron.bench.llama import Token
from iron.bench.measured import Measurement
from iron.bench.model import Npu
from iron.bench.modelled import Modelled
from iron.bench.overheads import Overhead
from iron.bench.targets import POSITIONS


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
    where = f"`cpu` at {shape[0]}x{shape[1]}:"
    if npu := machine.get("npu"):
        tools = f"{npu['device']}, {npu['driver']}, {npu['toolchain']}"
        where = f"`npu` at {shape[0]}x{shape[1]}: {tools}. The peers ran on"
    caption = (
        f"Measured on {where} {machine['cpu']} ({', '.join(machine['features'])}), "
        f"threads: {machine['threads']}, load average: {machine['load']:.1f}, "
        f"Python {machine['python']}. Peers: {peers}."
    )
    headers = "Operator", "Case", "Ours, ms", "GB/s", "Peer", "Peer, ms", "Speed-up", "Target"
    return Table(caption, headers, rows, ("Ours, ms", "GB/s", "Peer, ms", "Speed-up"))


def overhead_table(results: Iterable[Overhead]) -> Table:
    rows = [
        (o.name, duration(o.seconds), verdict(f"under {duration(o.target or 0)}", o.met)) for o in results
    ]
    return Table("Overheads, on the same machine.", ("Step", "Time", "Target"), rows, ("Time",))


def npu_table(npus: Mapping[str, Npu]) -> Table:
    constants: dict[str, tuple[str, Callable[[float], str]]] = {
        "clock_hz": ("Clock", lambda hz: f"{hz / 1e9:g} GHz"),
        "stream_bytes_per_cycle": ("One DMA channel", lambda size: f"{size} bytes a cycle"),
        "dram_bytes_per_second": ("DRAM", lambda rate: f"{rate / 1e9:g} GB/s"),
        "dispatch_seconds": ("A dispatch", duration),
        "switch_seconds": ("An image switch", duration),
    }
    rows = [
        [
            label,
            *(
                f"unknown; {show(getattr(npu, name))} assumed"
                if name in npu.assumed
                else show(getattr(npu, name))
                for npu in npus.values()
            ),
        ]
        for name, (label, show) in constants.items()
    ]
    return Table("The model's constants.", ("Constant", *npus), rows)


def modelled_table(results: Iterable[Modelled], target: str, shape: tuple[int, int]) -> Table:
    rows = [
        (
            result.operator,
            result.case,
            figure(result.cycles),
            verdict(f"{result.cycles_goal}", result.cycles_met),
            ", ".join(result.busiest),
            figure(result.dram_bytes / 1e6),
            str(result.dispatches),
            figure(result.time.seconds * 1e3),
            result.time.limit,
            verdict(result.doubled.limit, result.dram_limited_met) or result.doubled.limit,
        )
        for result in results
        if result.target == target
    ]
    numeric = "Modelled cycles", "DRAM, MB", "Dispatches", "Modelled ms"
    headers = (
        "Operator",
        "Case",
        numeric[0],
        "Target",
        "Busiest slot",
        *numeric[1:],
        "Limit",
        "Cycles doubled",
    )
    caption = f"Modelled for {target} at {shape[0]}x{shape[1]}. Cycles are per element and core."
    return Table(caption, headers, rows, numeric)


def missed_table(results: Iterable[Modelled]) -> Table:
    missed = [result for result in results if False in (result.cycles_met, result.dram_limited_met)]
    slots = tuple(missed[0].slots) if missed else ()
    rows = [(r.operator, r.case, r.target, *(f"{r.slots[slot]:.3f}" for slot in slots)) for r in missed]
    caption = "The cases that miss a target: each slot's modelled cycles per element and core."
    return Table(caption, ("Operator", "Case", "NPU", *slots), rows, slots)


def llama_table(tokens: Iterable[Token]) -> Table:
    rows = [
        (
            token.operator,
            token.target,
            token.limit,
            str(token.group_size),
            figure(token.dram_bytes / 1e6),
            str(token.dispatches),
            str(token.image_switches),
            figure(token.seconds * 1e3),
            figure(token.blocks_seconds * 1e3),
            figure(1 / token.seconds),
            f"{token.goal}, {token.verdict}" if token.verdict else "",
        )
        for token in tokens
    ]
    numeric = "Group size", "DRAM, MB", "Dispatches", "Image switches", "Modelled ms", "Without lm_head"
    rate = "Modelled tokens/s"
    caption = f"Modelled: one token of Llama 3.2 1B after {POSITIONS} others, in int4, head too."
    return Table(caption, ("Operator", "NPU", "Limit", *numeric, rate, "Target"), rows, (*numeric, rate))
