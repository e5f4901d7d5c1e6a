"""The reports on whole models, as tables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from iron.bench.llm import OURS, PEER
from iron.bench.llm.measured import RATE
from iron.bench.llm.trials import DECODE
from iron.bench.tables import Table, figure, verdict
from iron.llm.packing import GROUP
from iron.program.timing import COMPUTE_FACTOR

Report = Mapping[str, Any]
_USUAL = {"quantize": None, "head": None, "group_size": GROUP, "kv": "bf16"}


def measured_tables(report: Report) -> list[Table]:
    engines, rows = report["engines"], []
    for result in report["results"]:
        row = [f"{result['name']}, {result['unit']}", *(figure(result["best"][name]) for name in engines)]
        if PEER in engines:
            target = f"at {'least' if result['unit'] == RATE else 'most'} {result['target']}x"
            row += [f"{result['ratio']:.2f}x", verdict(target, result["met"])]
        rows.append(row)
    caption = (
        f"{_model(report)}, measured on `{engines[OURS]['backend']}`. {_machine(report)} {_peer(report)}"
    )
    headers = ["Measure", *engines, *(("Ratio", "Target") if PEER in engines else ())]
    return [Table(caption, headers, rows, (*engines, "Ratio"))]


def profile_tables(report: Report) -> list[Table]:
    numeric = "Constants, MB", "Steps", "ms", "Share", "Constants, GB/s"
    tables: list[Table] = []
    for result in report["results"]:
        calls, total, rows = result["tokens"] if result["kind"] == DECODE else 1, result["seconds"], []

        def times(seconds: float, calls: int = calls, total: float = total) -> tuple[str, str]:
            return figure(1e3 * seconds / calls), f"{seconds / total:.1%}"

        for step in result["steps"]:
            size, count, seconds = step["constant_bytes"], step["count"], step["seconds"]
            megabytes, speed = (
                (figure(size / 1e6), figure(size * count / seconds / 1e9)) if size else ("", "")
            )
            rows.append(
                (step["operator"], step["task"], megabytes, f"{count / calls:g}", *times(seconds), speed)
            )
        rest = total - sum(step["seconds"] for step in result["steps"])
        rows += [("Python", "", "", "", *times(rest), ""), ("Total", "", "", "", *times(total), "")]
        each = ", for each token" if result["kind"] == DECODE else ""
        caption = f"{result['name']}{each}: {figure(result['tokens'] / total)} tokens/s."
        if not tables:
            caption = f"{_model(report)}, profiled on `cpu`. {_machine(report)}\n\n{caption}"
        tables.append(Table(caption, ("Operator", "Task", *numeric), rows, numeric))
    return tables


def modelled_tables(report: Report, with_steps: bool) -> list[Table]:
    numeric = "Modelled tokens/s", "Modelled ms", "DRAM, MB", "Dispatches", "Image switches", "Host steps"
    rows = [
        (
            result["name"],
            ("at most " if result["host_steps"] else "") + figure(result["tokens_per_second"]),
            figure(1e3 * result["seconds"]),
            figure(result["dram_bytes"] / 1e6),
            *(str(result[name]) for name in ("dispatches", "image_switches", "host_steps")),
            f"{result['target']}, {result['verdict']}" if result["verdict"] else "",
        )
        for result in report["results"]
    ]
    caption = (
        f"{_model(report)}, modelled for {report['target']}, not measured: DRAM at "
        f"{report['npu']['dram_bytes_per_second'] / 1e9:g} GB/s, compute at {COMPUTE_FACTOR} times its slot "
        "bound, and no time for the host."
    )
    tables = [Table(caption, ("Measure", *numeric, "Target"), rows, numeric)]
    return tables + [_modelled_steps(result) for result in report["results"] if with_steps]


def _modelled_steps(result: Report) -> Table:
    parts = [(s["operator"], s["limit"] or "host", str(s["count"]), s["seconds"]) for s in result["steps"]]
    parts.append(("Dispatches and switches", "", "", result["seconds"] - sum(part[-1] for part in parts)))
    rows = [(*names, figure(1e3 * time), f"{time / result['seconds']:.1%}") for *names, time in parts]
    numeric = "Steps", "Modelled ms", "Share"
    return Table(f"{result['name']}, modelled.", ("Operator", "Limit", *numeric), rows, numeric)


def _model(report: Report) -> str:
    options = report["options"]
    flags = (
        f"--{name.replace('_', '-')} {options[name]}" for name in _USUAL if options[name] != _USUAL[name]
    )
    return " ".join((Path(report["model"]).name, *flags))


def _machine(report: Report) -> str:
    machine = report["machine"]
    return (
        f"{machine['cpu']} ({', '.join(machine['features'])}), threads: {machine['threads']}, "
        f"load average: {machine['load']:.1f}, rounds: {report['rounds']}."
    )


def _peer(report: Report) -> str:
    if not (peer := report["engines"].get(PEER)):
        return f"Without {PEER}, which needs llama-cpp-python and a GGUF file that it can load."
    used = ", ".join(name for name in peer["features"] if name.startswith("AVX")) or "no AVX"
    text = f"{PEER} is llama-cpp-python {peer['version']}, built with {used}"
    if unused := ", ".join(peer["unused_avx"]):
        text += f". It does NOT use this processor's {unused}, so no target is judged."
    else:
        text += ", so it uses this processor's AVX." if report["machine"]["features"] else "."
    differences = [result["difference"] for result in report["results"] if result["difference"] is not None]
    return f"{text} The logits differ by up to {max(differences):.1%}." if differences else text
