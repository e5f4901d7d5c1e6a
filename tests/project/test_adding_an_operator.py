"""Follows docs/adding-an-operator.md in a copy of the source."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
FILES = dict(
    re.findall(
        r"^`([\w/.]+)`\n\n```\w+\n(.*?)^```", (ROOT / "docs/adding-an-operator.md").read_text(), re.M | re.S
    )
)
CHECK = """
import numpy as np
from iron.operators import OPERATORS
codes = np.arange(-128, 128, dtype=np.int8).repeat(77)
for backend in ("cpu", "sim"):
    assert OPERATORS["widen_i8_bf16"](backend=backend)(codes).astype(float).tolist() == codes.tolist()
"""


def test_it_takes_a_kernel_and_little_python():
    python = [text for name, text in FILES.items() if name.endswith(".py")]
    assert (len(FILES), len(python)) == (4, 3)
    assert sum(text.count("\n") for text in python) < 80


def test_the_new_operator_works_everywhere(tmp_path):
    for folder in ("iron", "aie_kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "iron/operators/widen_i8_bf16").mkdir()
    for name, text in {**FILES, "iron/operators/widen_i8_bf16/__init__.py": ""}.items():
        (tmp_path / name).write_text(text)
    registry = tmp_path / "iron/operators/__init__.py"
    start = "_REGISTERED: tuple[type[Operator], ...] = (\n"
    added = f"from iron.operators.widen_i8_bf16.op import WidenI8\n{start}    WidenI8,\n"
    registry.write_text(registry.read_text().replace(start, added))

    def python(*arguments):
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    python("-c", CHECK)
    assert "func.call @widen_i8_bf16" in python("-m", "iron", "mlir", "widen_i8_bf16")
    assert "widen_i8_bf16" in json.dumps(
        json.loads(python("-m", "iron", "selftest", "--json", "--backend", "cpu"))
    )
