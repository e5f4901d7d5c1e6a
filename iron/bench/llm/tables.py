"""The reports on whole models, as tables."""

from pathlib import Path

from iron.bench.llm.scenarios import DECODE, OURS, PEER
from iron.bench.tables import BenchReport, Table, figure, machine_text
from iron.llm.packing import GROUP
from iron.program.timing import COMPUTE_FACTOR, HOST_SECONDS, SLOW_COMPUTE_FACTOR

_DEFAULT_OPTIONS = {"quantize": None, "head": None, "group_size": GROUP, "kv": "bf16"}


def measured_tables(report: BenchReport) -> list[Table]:
    engines, rows = report["engines"], []
    headers = ["Measure", *engines]
    if PEER in engines:
        headers.append(f"Over {PEER}")
    for result in report["results"]:
        best = result["best"]
        row = [
            f"{result['name']}, {result['unit']}",
            *(figure(best[n]) if n in best else "" for n in engines),
        ]
        if PEER in engines:
            row.append(f"{result['ratio']:.2f}x")
        rows.append(row)
    backend = engines[OURS]["backend"]
    caption = f"{_model(report)}, measured on `{backend}`. {_conditions(report)} {_peer(report)}"
    for name, engine in engines.items():
        if "command" in engine:
            caption += f" {name} is `{engine['command']}`."
    return [Table(caption, headers, rows, headers[1:])]


def profile_tables(report: BenchReport) -> list[Table]:
    heading = f"{_model(report)}, profiled on `cpu`. {_conditions(report)}\n\n"
    first, *others = report["results"]
    return [_profile_table(first, heading), *map(_profile_table, others)]


def _profile_table(result: BenchReport, heading: str = "") -> Table:
    total, calls, name = result["seconds"], 1, result["name"]
    if result["kind"] == DECODE:
        calls, name = result["tokens"], f"{name}, for each token"

    def times(seconds: float) -> list[str]:
        return [figure(1e3 * seconds / calls), f"{seconds / total:.1%}"]

    rows = []
    for step in result["steps"]:
        size, count, seconds = step["constant_bytes"], step["count"], step["seconds"]
        megabytes = figure(size / 1e6) if size else ""
        speed = figure(size * count / seconds / 1e9) if size else ""
        rows.append([step["operator"], step["task"], megabytes, f"{count / calls:g}", *times(seconds), speed])
    outside_steps = total - sum(step["seconds"] for step in result["steps"])
    rows.append(["Python", "", "", "", *times(outside_steps), ""])
    rows.append(["Total", "", "", "", *times(total), ""])
    numeric = "Constants, MB", "Steps", "ms", "Share", "Constants, GB/s"
    caption = f"{heading}{name}: {figure(result['tokens'] / total)} tokens/s."
    return Table(caption, ("Operator", "Task", *numeric), rows, numeric)


def modelled_tables(report: BenchReport, with_steps: bool) -> list[Table]:
    numeric = (
        "Modelled tokens/s",
        "If slow",
        "Modelled ms",
        "DRAM, MB",
        "Dispatches",
        "Image switches",
        "Host steps",
        "Weights, MB",
        "Cache, MB",
    )
    rows = []
    for result in report["results"]:
        rate = figure(result["tokens_per_second"])
        if result["host_steps"]:  # The model gives them no time.
            rate = f"at most {rate}"
        figures = figure(1e3 * result["seconds"]), figure(result["dram_bytes"] / 1e6)
        counts = (str(result[name]) for name in ("dispatches", "image_switches", "host_steps"))
        memory = figure(report["weight_bytes"] / 1e6), figure(result["cache_bytes"] / 1e6)
        rows.append(
            [result["name"], rate, figure(result["slow_tokens_per_second"]), *figures, *counts, *memory]
        )
    caption = (
        f"{_model(report)}, modelled for {report['target']}, not measured: DRAM at "
        f"{report['npu']['dram_bytes_per_second'] / 1e9:g} GB/s, compute at {COMPUTE_FACTOR} times its slot "
        f"bound, and no time for the host. If slow, compute is at {SLOW_COMPUTE_FACTOR} times, and the host "
        f"takes {1e3 * HOST_SECONDS:g} ms a pass."
    )
    tables = [Table(caption, ("Measure", *numeric), rows, numeric)]
    if with_steps:
        tables += map(_modelled_steps, report["results"])
    return tables


def _modelled_steps(result: BenchReport) -> Table:
    def times(seconds: float) -> list[str]:
        return [figure(1e3 * seconds), f"{seconds / result['seconds']:.1%}"]

    steps = result["steps"]
    rows = [[s["operator"], s["limit"] or "host", str(s["count"]), *times(s["seconds"])] for s in steps]
    outside_steps = result["seconds"] - sum(step["seconds"] for step in steps)
    rows.append(["Dispatches and switches", "", "", *times(outside_steps)])
    numeric = "Steps", "Modelled ms", "Share"
    return Table(f"{result['name']}, modelled.", ("Operator", "Limit", *numeric), rows, numeric)


def _model(report: BenchReport) -> str:
    words = [Path(report["model"]).name]
    for name, default in _DEFAULT_OPTIONS.items():
        if (value := report["options"][name]) != default:
            words.append(f"--{name.replace('_', '-')} {value}")
    return " ".join(words)


def _conditions(report: BenchReport) -> str:
    return f"{machine_text(report['machine'])}, rounds: {report['rounds']}."


def _peer(report: BenchReport) -> str:
    if not (peer := report["engines"].get(PEER)):
        return f"Without {PEER}, which needs llama-cpp-python and a GGUF file that it can load."
    used = ", ".join(name for name in peer["features"] if name.startswith("AVX")) or "no AVX"
    sentences = [f"{PEER} is llama-cpp-python {peer['version']}, built with {used}."]
    if unused := ", ".join(peer["unused_avx"]):
        sentences.append(f"It does NOT use this processor's {unused}, so the race is unfair to it.")
    differences = [result["difference"] for result in report["results"] if result["difference"] is not None]
    if differences:
        sentences.append(f"The logits differ by up to {max(differences):.1%}.")
    return " ".join(sentences)
