"""The scripts that judge and draw the reports of `iron bench --json`."""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
scores = runpy.run_path(str(SCRIPTS / "targets.py"))["scores"]

OPERATORS = {
    "backend": "cpu",
    "machine": {"cpu": "R&D <1>", "threads": 2},
    "shape": [4096, 4096],
    "operators": [
        {"operator": "QuantizeMX", "case": "e4m3", "peers": [{"library": "torch", "speedup": 2.5}]}
    ],
    "overheads": [{"name": "import iron", "seconds": 0.1}, {"name": "import iron.operators", "seconds": 9}],
}
LLAMA = {
    "model": "a/tiny.gguf",
    "weights": {
        "hidden": 2048,
        "intermediate": 8192,
        "layers": 16,
        "vocabulary": 128256,
        "gguf_file_type": 2,
    },
    "options": {"quantize": None, "head": None, "group_size": 32, "kv": "bf16"},
}


def race(name, unit, ratio, unused_avx=()):
    engines = {"iron": {"backend": "cpu"}, "llama.cpp": {"unused_avx": unused_avx}}
    return LLAMA | {"engines": engines, "results": [{"name": name, "unit": unit, "ratio": ratio}]}


def modelled(rate, host_steps=0, **options):
    result = {"name": "Decode after 1024 tokens", "tokens_per_second": rate, "host_steps": host_steps}
    options = LLAMA["options"] | options
    return LLAMA | {"modelled": True, "target": "npu2", "results": [result], "options": options}


@pytest.mark.parametrize(
    ("report", "verdicts"),
    [
        (OPERATORS, ["MISSED", "met", None]),
        (OPERATORS | {"shape": [8, 8]}, [None, "met", None]),
        (race("Decode", "tokens/s", 1.2), ["met"]),
        (race("Decode", "tokens/s", 1.05), ["MISSED"]),
        (race("Start-up", "s", 1.2), ["met"]),
        (race("Start-up", "s", 1.3), ["MISSED"]),
        (race("Decode", "tokens/s", 9, unused_avx=["AVX2"]), [None]),
        (race("Decode", "tokens/s", 9) | {"weights": LLAMA["weights"] | {"layers": 2}}, [None]),
        (modelled(65), ["reached in the model"]),
        (modelled(65, host_steps=1), ["undecided"]),
        (modelled(65, head="int4"), ["MISSED"]),
        (modelled(65, kv="fp8"), [None]),
    ],
)
def test_a_target_holds_only_for_its_own_conditions(report, verdicts):
    assert [score.verdict for score in scores(report)] == verdicts


def test_the_table_and_the_chart(tmp_path):
    (tmp_path / "in.json").write_text(json.dumps(OPERATORS))
    (tmp_path / "model.json").write_text(json.dumps(race("Start-up", "s", 5.0)))

    def run(script, *more):
        command = [sys.executable, SCRIPTS / script, "in.json", "model.json", *more]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    judged = run("targets.py")
    assert judged.returncode == 1 and "| QuantizeMX | e4m3 | torch | 2.5 | 3 | MISSED |" in judged.stdout
    assert run("chart.py", "out.svg").returncode == 0
    text = " ".join(ElementTree.parse(tmp_path / "out.svg").getroot().itertext())
    assert all(words in text for words in ("QuantizeMX", "2.50", "R&D <1>", "tiny", "0.20"))
