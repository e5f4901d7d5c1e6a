"""`iron bench`, on operators."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner
from support.fake_machine import machine as machine

from iron.cli import main


def bench(*arguments):
    return CliRunner().invoke(main, ["bench", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.extensive
def test_measured_json():
    # In a process of its own, since it changes how malloc behaves.
    arguments = ["bench", "combine_backward_mx", "--threads", "1", "--rounds", "1", "--json"]
    report = json.loads(subprocess.check_output([sys.executable, "-m", "iron", *arguments]))
    (result,) = report["operators"]
    assert (report["machine"]["threads"], report["shape"], report["overheads"]) == (1, [4096, 4096], [])
    assert result["operator"] == "CombineBackwardMX"
    assert result["bytes"] > 3 * 4096 * 4096


def test_the_npu_is_timed_at_a_shape_once_its_result_is_checked(machine, monkeypatch):
    monkeypatch.setattr("iron.bench.measured.keep_freed_memory", lambda: True)
    monkeypatch.setattr("iron.bench.measured.installed", dict)
    arguments = "dequant_i32_bf16", "--backend", "npu", "--shape", "8x256", "--rounds", 1
    assert "the NPU cannot be used" in bench(*arguments).stderr
    machine.install_toolchain()
    chip = machine.plug_in("npu1")
    report = json.loads(bench(*arguments, "--json").stdout)
    assert (report["backend"], report["shape"], report["machine"]["npu"]["device"]) == (
        "npu",
        [8, 256],
        chip.name,
    )
    assert report["operators"][0]["bytes"] == 8 * 256 * 6 + 8 * 8 * 2
    assert chip.counts["runs"] > 3
    assert "Measured on `npu` at 8x256: RyzenAI-npu1" in bench(*arguments).stdout
    chip.miscompiled.add("dequant_i32_bf16")
    assert "so it is not timed" in bench(*arguments).stderr


def test_the_model_takes_a_shape():
    report = json.loads(bench("--modelled", "unpack_int", "--shape", "512x4096", "--json").stdout)
    assert (report["shape"], report["operators"][0]["dram_bytes"]) == ([512, 4096], 512 * 4096 * 3 // 2)


def test_modelled_json_and_markdown(tmp_path):
    results = json.loads(bench("--modelled", "unpack_int", "--json").stdout)["operators"]
    uint4 = next(r for r in results if (r["case"], r["target"]) == ("uint4", "npu2"))
    assert (uint4["dram_bytes"], uint4["dispatches"]) == (4096 * 4096 * 3 // 2, 1)
    assert uint4["seconds"] == pytest.approx(uint4["dram_bytes"] / 55e9 + 110e-6)
    lines = bench("--modelled", "unpack_int", "--markdown", "--save", tmp_path / "saved").stdout.splitlines()
    assert json.loads((tmp_path / "saved").read_text())["operators"] == results
    assert sum(line.startswith("| UnpackInt |") for line in lines) == len(results)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no_such_operator"], "dequant_i32_bf16"),
        (["--threads", "0"], "x>=1"),
        (["--json", "--markdown"], "not both"),
        (["--shape", "4096"], "4096x1024"),
        (["--backend", "npu", "--modelled"], "leave out --modelled"),
        (["--backend", "npu", "overheads"], "leave out --backend npu"),
        (["--profile"], "--profile goes with --model"),
        (["--backend", "sim"], "goes with --model"),
        (["overheads", "--modelled"], "leave out --modelled"),
    ],
)
def test_mistakes(arguments, message):
    done = bench(*arguments)
    assert done.exit_code == 2
    assert message in done.stderr
