"""Each twin of `cpu` agrees with the original that the chip runs, on every instruction set."""

import platform
import subprocess
import sys

import numpy as np
import pytest

from iron.backends.host.build import load_kernels
from iron.dataflow import KernelSource
from iron.errors import BuildError

CALLS = """
import sys
import numpy as np
import iron
from iron.operators import DynamicInt8Matmul, WeightOnlyMatmul

results = {}
for op, scheme, more in [
    (DynamicInt8Matmul(32), "q4_k", {}),
    (DynamicInt8Matmul(32), "q6_k", {}),
    (DynamicInt8Matmul(32), "int8", {"zeros": True}),
    (WeightOnlyMatmul(), "bf16", {}),
]:
    x, packed = op.example((96, 512), scheme=scheme, rows=11, **more)
    results[scheme] = y = op(x, packed)
    assert op.check(y, x, packed).ok and np.array_equal(op(x[3:4], packed), y[3:4]), scheme
x = np.linspace(0.01, 20, 999, dtype=np.float32)
formulas = iron.Program(lambda x: {"a": x * x, "b": 1 / x, "c": x**-0.5, "d": np.exp2(x), "e": np.tanh(x)})
np.savez(sys.argv[1], **{name: y.astype(np.float32) for name, y in (results | formulas(x)).items()})
"""


@pytest.mark.extensive
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction sets are x86's")
def test_the_twins_agree_with_their_originals(tmp_path, monkeypatch):
    def results(flags):
        monkeypatch.setenv("IRON_CXX", flags)
        monkeypatch.setenv("IRON_BACKEND", "cpu")
        subprocess.run([sys.executable, "-c", CALLS, tmp_path / "results.npz"], check=True)
        return dict(np.load(tmp_path / "results.npz"))

    originals = results("-DIRON_NO_TWINS")
    for flags in ("", "-march=haswell"):
        twins = results(flags)
        assert any((twins[name] != original).any() for name, original in originals.items())
        for name, original in originals.items():
            share = 2**-11 if len(name) == 1 else 2**-7
            assert np.linalg.norm(twins[name] - original) <= share * np.linalg.norm(original), name


@pytest.mark.parametrize(
    "call", ["set_rounding(aie::rounding_mode::floor)", "set_saturation(aie::saturation_mode::none)"]
)
def test_cpu_refuses_a_mode_that_it_would_ignore(tmp_path, call):
    path = tmp_path / "modes.cc"
    path.write_text(f'#include <iron/kernel.h>\nextern "C" void modes() {{ aie::{call}; }}\n')
    with pytest.raises(BuildError, match="cpu always rounds to nearest even"):
        load_kernels(KernelSource(path), "cpu", "npu2")
