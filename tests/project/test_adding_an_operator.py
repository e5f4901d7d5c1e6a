"""Follows docs/adding-an-operator.md."""

import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support.manual import snippets

ROOT = Path(__file__).parents[2]
CHECK = """
import numpy as np
from iron import Array, Program
from iron.operators import OPERATORS, RMSNorm
x = np.linspace(-32, 32, 64 * 320, dtype=np.float32).reshape(64, 320)
for backend in ("cpu", "sim"):
    op, norm = OPERATORS["sine"](backend=backend), RMSNorm(backend=backend)
    for result in (op(x), op(Array(x)).numpy(), Program(op)(x), op(x, out=op(-x))):
        assert np.abs(result.astype(float) - np.sin(x)).max() < 0.004
        assert op.check(result, x).ok
result[3, 7] = 0.25
print(op.check(result, x))
cost = Program(lambda x: norm(op(x), x[0])).cost(x)
print(cost.dispatches, cost.host_steps, {step.unit for step in cost.steps})
"""
CHECK_WIDEN = """
from widen import WidenI8
op = WidenI8()
(codes,) = op.example((77, 256))
print((op(codes).astype(int) == codes).all())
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
    info = {"METADATA": "Name: sine\nVersion: 1.0\n", "entry_points.txt": f"[iron.operators]\n{lines}"}
    write(folder / "sine-1.0.dist-info", info)


def test_it_takes_a_kernel_and_little_python():
    python = [text for name, text in FILES.items() if name.endswith(".py")]
    assert (len(FILES), len(python)) == (5, 3)
    assert sum(text.count("\n") for text in python) < 60


def test_an_installed_operator_works_everywhere(tmp_path, python):
    write(tmp_path, FILES)
    install(tmp_path, tomllib.loads(FILES["pyproject.toml"])["project"]["entry-points"]["iron.operators"])
    verdict, cost = python("-c", "import sine.op\n" + CHECK).stdout.splitlines()
    assert re.fullmatch(r".* ulp \(allowed: 1\), at \[3, 7\]: 0.25 where 0.6\d+ is right", verdict)
    assert cost == "1 0 {'rows, 8 cores'}"
    assert "func.call @rows_own_" in python("-m", "iron", "mlir", "sine").stdout
    swept = python("-m", "iron", "sweep", "sine", "--sizes", "1024", "--columns", "1", "--json").stdout
    assert '"sine"' in swept and '"ok": true' in swept and '"ok": false' not in swept


@pytest.mark.extensive
def test_the_self_test_knows_an_installed_operator(tmp_path, python):
    write(tmp_path, FILES)
    install(tmp_path, {"sine": "sine.op:Sine"})
    assert '"sine"' in python("-m", "iron", "selftest", "--json", "--backend", "cpu").stdout


def test_a_kernel_with_cores_of_its_own(tmp_path, python):
    page = "docs/adding-an-operator.md"
    write(tmp_path, {"widen_i8.cc": snippets(page, "cpp")[-1], "widen.py": snippets(page, "python")[-1]})
    assert python("-c", CHECK_WIDEN).stdout == "True\n"


def test_a_broken_entry_point_is_left_out_with_a_warning(tmp_path, python):
    taken = "from iron.operators import UnpackInt\nclass Again(UnpackInt): pass\n"
    write(tmp_path, {"taken.py": taken})
    install(tmp_path, {"a": "missing.op:Nothing", "b": "json:dumps", "c": "taken:Again"})
    done = python("-m", "iron", "list", "--json")
    assert "unpack_int" in json.dumps(json.loads(done.stdout))
    for cause in ("No module named 'missing'", "no subclass", "another operator has the name 'unpack_int'"):
        assert cause in done.stderr
