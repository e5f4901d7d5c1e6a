"""The first-run trials refuse an image of which any one kernel is broken, for whatever the registry holds."""

import shutil

import numpy as np
import pytest
from support import fake_pyxrt
from support.numerics import as_tuple, assert_identical, wide
from support.registry import each_case, example, kernel_names

from iron import Program
from iron.backends import cache
from iron.backends.host import SimBackend, program
from iron.backends.npu import WrongImageError
from iron.dataflow import KernelSource, kernel_sources
from iron.errors import IronWarning, SimulationError
from iron.operators import GLU, DynamicInt8Matmul

SHAPE = (64, 384)
NEVER_CALLED = {"dynamic_int8_matmul": {"rows_give"}}  # it is in the image, but only records are written
STEERING = (
    "command_",
    "attention_begin",
    "delta_begin",
    "top_k_begin",
    "rows_begin",
    "rows_next",
    "matmul_begin",
)


class Library:
    """A loaded library, in which one function is another."""

    def __init__(self, real, name, instead):
        self.real, self.name, self.instead = real, name, instead

    def __getitem__(self, name):
        return self.instead if name == self.name else self.real[name]


@pytest.fixture
def miscompile(machine, tools, monkeypatch):
    """`miscompile(load)` gives a new process, with no verdicts, whose chip gets its kernels from `load`."""
    machine.plug_in("npu1")

    def start(load):
        monkeypatch.setattr(program, "load_kernels", load)
        monkeypatch.setattr(fake_pyxrt, "SIM", SimBackend())
        for entry in cache.entries():
            if entry.kind == "npu-verdict":
                shutil.rmtree(entry.path)
        machine.restart()

    return start


@each_case
@pytest.mark.spread(24)
@pytest.mark.first(2)
def test_an_emptied_kernel_is_refused(operator, case, miscompile, tmp_path):
    load = program.load_kernels
    (tmp_path / "nothing.cc").write_text('extern "C" void nothing() {}\n')
    nothing = load(KernelSource(tmp_path / "nothing.cc"), "sim", "npu1")["nothing"]

    def emptied(name):
        def load_without(source, mode, target):
            return Library(load(source, mode, target), name if mode == "sim" else None, nothing)

        miscompile(load_without)
        return example(operator, SHAPE, case, backend="npu")

    op, inputs = emptied(None)
    assert op.check(op(*inputs), *inputs).ok
    for name in sorted(kernel_names(op, inputs) - NEVER_CALLED.get(op.name, set())):
        op, inputs = emptied(name)
        # Without the kernel that reads its command, a core goes astray, which the fake chip reports.
        with pytest.raises((WrongImageError, SimulationError)) as caught:
            op(*inputs)
            pytest.fail(f"the trials passed with {name} emptied")
        assert "differs from its reference" in str(caught.value) or name.startswith(STEERING), name


def left_in_floor(source, folder):
    """The same kernels, with `Modes` setting the mode that a core starts in."""
    path = folder / source.path.name
    path.write_text(f'#include <aie_api/aie.hpp>\n#define conv_even floor\n#include "{source.path}"\n')
    return KernelSource(path, source.defines)


@pytest.mark.extensive
@each_case
@pytest.mark.spread(14)
def test_a_kernel_left_in_floor_rounding_is_refused(operator, case, miscompile, tmp_path):
    load = program.load_kernels
    op, inputs = example(operator, SHAPE, case, backend="sim", target="npu1")
    if op.name == "dynamic_int8_matmul":  # else one code that is a near tie changes a whole row of results
        x = wide(inputs[0])
        step = np.abs(x).max(axis=-1, keepdims=True) / 127
        inputs = (np.round(x / step) * step).astype(inputs[0].dtype), inputs[1]
    right = as_tuple(op(*inputs))
    for broken in {source for design in op.designs(*inputs) for source in kernel_sources(design.image)}:

        def load_floor(source, mode, target, broken=broken):
            return load(
                left_in_floor(source, tmp_path) if (source, mode) == (broken, "sim") else source, mode, target
            )

        miscompile(load_floor)
        try:
            results = as_tuple(example(operator, SHAPE, case, backend="npu")[0](*inputs))
        except WrongImageError:
            continue
        # Only a kernel to which the mode makes next to no difference may pass.
        for result, expected in zip(results, right, strict=True):
            typical = np.median(np.abs(wide(expected)[np.isfinite(wide(expected))]))
            changed = ~np.isclose(wide(result), wide(expected), 0, 2.0**-14 * typical, equal_nan=True)
            assert changed.mean() < 0.02, broken.path.name


@pytest.mark.extensive
def test_a_gate_that_does_nothing_fails_its_trial_and_the_glu_comes_apart(miscompile, tmp_path):
    load = program.load_kernels
    (tmp_path / "nothing.cc").write_text('extern "C" void nothing() {}\n')
    nothing = load(KernelSource(tmp_path / "nothing.cc"), "sim", "npu1")["nothing"]

    def gated(**on):
        matmul, glu = DynamicInt8Matmul(32, **on), GLU(**on)
        x, packed = matmul.example((256, 256), scheme="q4_0", rows=21)

        def function(x):
            both = matmul(x, packed)
            return glu(both[:, :128], both[:, 128:])

        return Program(function)(x)

    expected = gated(backend="sim", target="npu1")
    miscompile(lambda source, mode, target: Library(load(source, mode, target), "matmul_gate", nothing))
    with pytest.warns(IronWarning, match="matmul_gate.cc"):
        assert_identical(gated(backend="npu"), expected)
