"""`iron bench --model`, and the perplexity of a GGUF file."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from support import decoders

import iron.llm
from iron.bench.child import ChildError, ChildProcess
from iron.bench.llm import drafts, reports, tables
from iron.bench.llm.scenarios import DECODE, OURS, PEER, PREFILL, Contestant, Feeder, Scenario
from iron.checkpoints import load_weights
from iron.cli import main
from iron.errors import IronError
from iron.llm.families import read_config

NAME = "gemma3-iq4_nl"
SMALL = "--prefill", 12, "--depth", "0,12", "--decode", 2, "--rounds", 1
LABELS = ["Prefill of 12 tokens", "Decode", "Decode after 12 tokens"]
needs_peer = pytest.mark.skipif(not reports.has_peer(), reason="needs llama-cpp-python")


def bench(*arguments, model=None):
    arguments = "bench", "--model", model or decoders.locate(NAME), *arguments
    return CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)


class Recorder:
    def __init__(self):
        self.ids, self.calls = [], []

    def feed(self, ids):
        self.calls.append((len(self.ids), list(ids)))
        self.ids += ids

    def truncate(self, length):
        del self.ids[length:]


@pytest.mark.parametrize(
    ("scenario", "warm_up", "timed"),
    [
        (Scenario(PREFILL, 5), [(0, 5)], [(0, 5)]),
        (Scenario(PREFILL, 35), [(0, 11)], [(0, 35)]),
        (Scenario(DECODE, 2), [(0, 1)], [(0, 1), (1, 1)]),
        (Scenario(DECODE, 2, 20), [(0, 20), (20, 1)], [(20, 1), (21, 1)]),
    ],
)
def test_each_engine_and_round_gets_the_same_tokens_at_the_same_depth(scenario, warm_up, timed):
    first, second = Recorder(), Recorder()
    second.ids = [1, 2, 3]  # from an earlier scenario
    for engine in (first, second):
        feeder = Feeder(engine, scenario, 1000, block=8)
        for _ in range(2):
            feeder.rewind()
            feeder.run()
    assert first.calls == second.calls
    assert [(position, len(ids)) for position, ids in first.calls] == warm_up + 2 * timed


@pytest.mark.extensive
def test_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(reports, "has_peer", lambda: False)
    model = shutil.copy(decoders.locate(NAME), tmp_path / "a $name; with spaces.gguf")
    done = bench(*SMALL, "--markdown", "--save", tmp_path / "report", model=model)
    results = {r["name"]: r for r in json.loads((tmp_path / "report").read_text())["results"]}
    assert {*LABELS, "Start-up", "Peak memory"} < set(results)
    assert all(r["best"][OURS] > 0 and r["ratio"] is None for r in results.values())
    assert 20 < results["Peak memory"]["best"][OURS] < 1000
    assert "Without llama.cpp" in done.stdout and "| Decode after 12 tokens, tokens/s |" in done.stdout


@needs_peer
def test_beside_llama_cpp():
    report = json.loads(bench(*SMALL, "--json").stdout)
    results = {r["name"]: r for r in report["results"]}
    assert all(0 < results[label]["difference"] < 0.1 for label in LABELS)
    assert all(r["ratio"] == r["best"][OURS] / r["best"][PEER] for r in results.values())
    report["engines"][PEER] |= {"features": ["SSE3"], "unused_avx": ["AVX2"]}
    assert "no AVX. It does NOT use this processor's AVX2" in tables.measured_tables(report)[0].caption


@pytest.mark.extensive
def test_a_peer_that_fails_is_left_out(monkeypatch, tmp_path):
    (tmp_path / "llama_cpp.py").write_text("raise OSError('no libllama')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(reports, "has_peer", lambda: True)
    monkeypatch.setattr("iron.bench.measured.installed", dict)
    monkeypatch.setattr(reports, "_start_up", lambda *_: [])
    done = bench(*SMALL, "--prefill", 0, "--depth", 0, "--json")
    assert "llama.cpp is left out" in done.stderr and "no libllama" in done.stderr
    assert list(json.loads(done.stdout)["engines"]) == [OURS]


LLAMA_BENCH = """
import json, sys
given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if "-d" in given:
    sys.exit("error: invalid parameter for argument: -d")
print("=== a banner ===")
print(json.dumps([{"avg_ts": int(given["-rtr"]) * int(given["-p"]) + int(given["-n"])}], indent=2))
"""


@pytest.mark.extensive
def test_any_llama_bench_is_a_further_peer(monkeypatch, tmp_path):
    monkeypatch.setattr(reports, "has_peer", lambda: False)
    monkeypatch.setattr(reports, "_start_up", lambda *_: [])
    program = tmp_path / "my fork; $x"
    program.write_text(f"#!{sys.executable}{LLAMA_BENCH}")
    program.chmod(0o755)
    done = bench(*SMALL, "--llama-bench", f"'{program}' -rtr 10", "--save", tmp_path / "report")
    results = json.loads((tmp_path / "report").read_text())["results"]
    assert [result["best"].get("llama-bench 1") for result in results[:3]] == [120, 2, None]
    assert "invalid parameter for argument: -d" in done.stderr and "-rtr 10" in done.stdout
    assert "a program that can be run" in bench("--llama-bench", tmp_path / "absent").stderr


@pytest.mark.extensive
def test_a_process_that_fails_says_why(tmp_path, monkeypatch):
    with pytest.raises(IronError, match=r"absent failed \(exit status 1\).*No module named absent"):
        reports.seconds_to_output(["absent"], 1)
    (tmp_path / "pickle.py").write_text("raise SystemExit('imported from the working folder')")
    monkeypatch.chdir(tmp_path)
    with ChildProcess(Contestant(), start="spawn") as child, pytest.raises(ChildError, match="kv"):
        child("load", OURS, "", 8, 1, {"kv": "f64"})


@pytest.mark.parametrize(("unit", "ratio"), [("tokens/s", 24 / 20), ("s", 9 / 10)])
def test_the_best_round_has_the_highest_rate_or_the_lowest_time(unit, ratio):
    assert reports.compare("it", unit, {OURS: [9, 24], PEER: [10, 20]})["ratio"] == pytest.approx(ratio)


@pytest.mark.extensive
def test_profile(tmp_path):
    done = bench(*SMALL, "--profile", "--save", tmp_path / "report")
    results = json.loads((tmp_path / "report").read_text())["results"]
    assert [result["name"] for result in results] == LABELS
    layers = read_config(load_weights(decoders.locate(NAME))).layers
    assert sum(step["count"] for step in results[1]["steps"] if step["operator"] == "RoPE") == 2 * 2 * layers
    assert all(0 < sum(step["seconds"] for step in r["steps"]) < r["seconds"] for r in results)
    assert all(word in done.stdout for word in ("Attention", "Python", "for each token"))


@pytest.mark.extensive
def test_modelled(tmp_path):
    options = "--target", "npu1", "--kv", "fp8", "--head", "int8"
    done = bench(*SMALL, "--depth", 12, "--modelled", "--profile", *options, "--save", tmp_path / "report")
    prefill, decode = json.loads((tmp_path / "report").read_text())["results"]
    model = iron.llm.load(decoders.locate(NAME), head="int8", kv="fp8", target="npu1")
    assert prefill["tokens_per_second"] == pytest.approx(12 / model.cost(12).seconds)
    assert decode["tokens_per_second"] == pytest.approx(1 / model.cost(1, 12).seconds)
    assert "--head int8 --kv fp8, modelled for npu1" in done.stdout and "Attention" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["unpack_int"], "leave them out with --model"),
        (["--shape", "8x8"], "leave them out with --model"),
        (["--prefill", "8,x"], "'x' is not a valid"),
        (["--depth", "-1"], "x>=0"),
        (["--prefill", 10**7], "needs a context of 10000000"),
        (["--prefill", 0, "--decode", 0], "nothing to time"),
        (["--profile", "--backend", "sim"], "steps of cpu"),
    ],
)
def test_mistakes(arguments, message):
    done = bench(*arguments)
    assert done.exit_code == 2 and message in done.stderr


@pytest.mark.extensive
def test_perplexity_of_a_gguf_file(tmp_path):
    path, text = decoders.locate(NAME), "The cat sat on the mat, and the dog ran away. " * 4
    (tmp_path / "text").write_text(text)
    script = Path(__file__).parents[2] / "scripts/perplexity.py"
    command = [sys.executable, script, path, "--text", tmp_path / "text", "--window", "16", "--windows", "1"]
    rows = [line.split(" | ") for line in subprocess.check_output(command, text=True).splitlines()]
    found = {row[0][2:]: float(row[1]) for row in rows[4:]}
    model = iron.llm.load(path)
    ids = model.text.prompt(text)[:16]
    loss = torch.nn.functional.cross_entropy(torch.tensor(model.logits(ids)[:-1]), torch.tensor(ids[1:]))
    assert found[OURS] == pytest.approx(np.exp(loss.item()), rel=1e-3)
    if reports.has_peer():
        assert found[OURS] == pytest.approx(found[PEER], rel=0.1)  # of 15 tokens, on random weights


@pytest.mark.extensive
def test_drafts_are_measured_and_modelled_on_real_answers(smollm, monkeypatch):
    monkeypatch.setattr(drafts, "TASKS", {"Copying": "Say this again: one red fox met two old hens."})
    only_drafts = "--prefill", 0, "--decode", 0, "--answer", 24, "--rounds", 1
    measured = json.loads(bench(*only_drafts, "--json", model=smollm).stdout)["drafts"]
    report = json.loads(bench(*only_drafts, "--json", "--modelled", "--answers-from", smollm).stdout)
    for results in (measured, report["drafts"]):
        assert [result["name"] for result in results] == list(drafts.TASKS)
        assert all(r["tokens"] - r["accepted"] in (r["passes"], r["passes"] - 1) for r in results)
        assert results[0]["accepted"] > 0
    assert [r["tokens"] for r in measured] == [r["tokens"] for r in report["drafts"]]
    assert "| Copying |" in drafts.table(report).markdown()
