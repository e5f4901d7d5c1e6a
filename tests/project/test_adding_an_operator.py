"""Follows docs/adding-an-operator.md."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CHECK = """
import numpy as np
from iron import Array, Program
from iron.operators import OPERATORS, ConvertFP8
codes = np.arange(-128, 128, dtype=np.int8).repeat(77)
for backend in ("cpu", "sim"):
    op, convert = OPERATORS[{name!r}](backend=backend), ConvertFP8("f32", backend=backend)
    program = Program(lambda x: convert(op(x)))
    for result in (op(codes), op(Array(codes)).numpy(), program(codes), op(codes, out=op(-codes))):
        assert result.astype(float).tolist() == codes.tolist()
    cost = program.cost(codes)
    assert cost.seconds > op.cost(codes).seconds > 0
print(cost.dispatches, cost.host_steps)
"""


def files_of(page):
    return dict(re.findall(r"^`([\w/.]+)`\n\n```\w+\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S))


FILES = files_of("docs/adding-an-operator.md")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def python(tmp_path):
    def run(*arguments):
        path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
        command, env = [sys.executable, *arguments], os.environ | {"PYTHONPATH": path}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run


def install(folder, points):
    """What pip leaves for a package with these entry points."""
    lines = "".join(f"{name} = {value}\n" for name, value in points.items())
    info = {"METADATA": "Name: widen\nVersion: 1.0\n", "entry_points.txt": f"[iron.operators]\n{lines}"}
    write(folder / "widen-1.0.dist-info", info)


def test_it_takes_a_kernel_and_little_python():
    python = [text for name, text in FILES.items() if name.endswith(".py")]
    assert (len(FILES), len(python)) == (5, 3)
    assert sum(text.count("\n") for text in python) < 60


def test_an_installed_operator_works_everywhere(tmp_path, python):
    write(tmp_path, FILES)
    install(tmp_path, tomllib.loads(FILES["pyproject.toml"])["project"]["entry-points"]["iron.operators"])
    assert python("-c", "import widen.op\n" + CHECK.format(name="widen_i8")).stdout == "1 0\n"
    assert "func.call @widen_i8" in python("-m", "iron", "mlir", "widen_i8").stdout
    assert "widen_i8" in python("-m", "iron", "selftest", "--json", "--backend", "cpu").stdout
    swept = python("-m", "iron", "sweep", "widen_i8", "--sizes", "1024", "--columns", "1", "--json").stdout
    assert '"widen_i8"' in swept and '"ok": true' in swept and '"ok": false' not in swept


def test_a_broken_entry_point_is_left_out_with_a_warning(tmp_path, python):
    taken = "from iron.operators import UnpackInt\nclass Again(UnpackInt): pass\n"
    write(tmp_path, {"taken.py": taken})
    install(tmp_path, {"a": "missing.op:Nothing", "b": "json:dumps", "c": "taken:Again"})
    done = python("-m", "iron", "list", "--json")
    assert "unpack_int" in json.dumps(json.loads(done.stdout))
    for cause in ("No module named 'missing'", "no subclass", "another operator has the name 'unpack_int'"):
        assert cause in done.stderr
