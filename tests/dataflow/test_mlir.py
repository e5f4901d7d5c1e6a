import re
from dataclasses import replace
from pathlib import Path

import pytest
from support.commanded import folds
from support.designs import X, Y, one_core
from support.patterns import SOURCE, gemm, gemv, stream

from iron.dataflow import KernelSource, image_mlir, kernel_sources, object_name, to_mlir
from iron.dataflow.patterns.wiring import Grid

# aiecc accepted these texts (mlir-aie 4bf22b68), so a change to one must go through aiecc again.
SNAPSHOTS = {
    "stream": stream(Grid("npu1", 1, 2)),
    "gemv": gemv(Grid("npu2", 1, 2), rounds=130),
    "commands": folds(Grid("npu2", 1, 2), [(3, 2)]),
}


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_the_text_is_the_one_that_aiecc_accepted(name):
    assert to_mlir(SNAPSHOTS[name]) == (Path(__file__).parent / "snapshots" / f"{name}.mlir").read_text()


@pytest.mark.parametrize("pattern", [stream, gemv, gemm])
def test_two_shapes_differ_only_in_the_runtime_sequence(pattern):
    small, large = (pattern(Grid("npu2", 2, 2), rounds) for rounds in (1, 100))
    assert to_mlir(small) != to_mlir(large)
    for design in (small, large):
        rest = re.sub(r"    aie\.runtime_sequence.*?\n    }\n", "", to_mlir(design), flags=re.DOTALL)
        assert rest == image_mlir(small.image)


@pytest.mark.parametrize(
    ("device", "columns", "name"),
    [("npu1", 4, "npu1"), ("npu1", 3, "npu1_3col"), ("npu2", 4, "npu2_4col"), ("npu2", 8, "npu2")],
)
def test_device_names(device, columns, name):
    assert f"aie.device({name}) " in to_mlir(stream(Grid(device, columns, 1)))


def test_a_deep_fifo_gives_its_depth_for_each_end():
    assert "{%tile_0_2}, [4 : i32, 4 : i32])" in to_mlir(one_core(fifos=(replace(X, depth=4), Y)))


def test_an_object_is_named_after_its_file_and_defines_alone():
    def name(path, **defines):
        return object_name(KernelSource(Path(path), tuple(defines.items())))

    assert name("/a/k.cc", A=1, B="x") == name("/b/k.cc", B="x", A=1)
    assert len({name("k.cc"), name("k.cc", A=1), name("k.cc", A=2), name("j.cc", A=1)}) == 4
    assert re.fullmatch(r"a___b_[0-9a-f]{12}\.o", name('a "éb.cc', A='"'))


def test_kernels_of_one_source_share_an_object():
    assert kernel_sources(gemm(Grid("npu2", 2, 4)).image)[1:] == (SOURCE,)  # after the command's
