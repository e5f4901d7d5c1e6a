"""`pytest --backend npu`, over the fake chip."""

import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest

from iron.operators import OPERATORS


def run_on_the_fake_chip(tmp_path, *arguments):
    """The number of xclbins, the output, and the rows."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "support.fake_laptop", "--backend", "npu"]
    command += [f"--csv={tmp_path / 'rows.csv'}", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr
    with (tmp_path / "rows.csv").open() as file:
        return int(re.search(r"xclbins: (\d+)", done.stdout)[1]), done.stdout, list(csv.DictReader(file))


@pytest.mark.extensive
def test_the_default_needs_at_most_50_xclbins_and_reports_timings(tmp_path):
    xclbins, output, rows = run_on_the_fake_chip(tmp_path, "--sizes", "256")
    assert len(OPERATORS) <= xclbins <= 50
    assert {row["operator"] for row in rows} == set(OPERATORS)
    assert output.count(" GB/s, modelled ") == len(rows)


@pytest.mark.extensive
def test_the_options_choose_the_points(tmp_path):
    options = "--sizes", "64,128", "--columns", "1,2", "--channels", "1", "-k", "unpack_int and uint8"
    xclbins, _, rows = run_on_the_fake_chip(tmp_path, "tests/operators/test_sweep.py", *options)
    assert xclbins == 2
    assert [(row["columns"], row["size"]) for row in rows] == [(c, s) for c in "12" for s in ("64", "128")]
    assert {(row["device"], row["ok"]) for row in rows} == {("NPU Strix", "True")}
