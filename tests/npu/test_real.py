"""The real aiecc, toolchain and NPU. Each test is skipped where what it needs is missing."""

import subprocess

import pytest
from support.fake_jobs import sums
from support.registry import each_operator

from iron.backends import get_backend
from iron.backends.npu import build, hardware
from iron.backends.npu.hardware import Obstacle
from iron.backends.npu.toolchain import (
    aiecc_command,
    find_mlir_aie,
    find_toolchain,
    spelling_test,
    wants_ports,
)
from iron.dataflow import COLUMNS, TARGETS, check, encode, to_mlir
from iron.errors import IronValueError

MLIR_AIE = find_mlir_aie()
SHAPE = (96, 512)

needs_aiecc = pytest.mark.skipif(isinstance(MLIR_AIE, Obstacle), reason="needs mlir-aie's aiecc")
needs_toolchain = pytest.mark.skipif(
    isinstance(find_toolchain(), Obstacle), reason="needs mlir-aie and Peano"
)
needs_npu = pytest.mark.skipif(hardware.find_npu() is None, reason="needs an NPU")
each_device = pytest.mark.parametrize("device", TARGETS)


def extreme_designs(operator, case, **placement):
    """The designs with the shortest and the longest buffers, of each image."""
    op = operator(**case.options, backend="npu", **placement)
    by_image = {}
    for design in op.all_designs(*op.example(SHAPE, **case.variant)):
        by_image.setdefault(design.image, []).append(design)
    designs = [
        pick(group, key=lambda d: sum(d.sequence.arguments))
        for group in by_image.values()
        for pick in (min, max)
    ]
    for design in designs:
        check(design)
    return designs


def largest_tile(operator, case, **placement):
    """That our own checks let through."""
    fits, too_large = 1, 1 << 18
    while too_large - fits > 1:
        middle = (fits + too_large) // 2
        try:
            extreme_designs(operator, case, tile_size=middle, **placement)
            fits = middle
        except IronValueError:
            too_large = middle
    return fits


def tiling_for(name, operator, case, device):
    if name == "default":
        return {}
    if name == "smallest":
        return {"num_aie_columns": 1, "num_channels": 1, "tile_size": 1}
    grid = {"num_aie_columns": COLUMNS[device], "num_channels": operator.max_channels}
    return {**grid, "tile_size": largest_tile(operator, case, target=device, **grid)}


@needs_aiecc
@each_operator
@each_device
@pytest.mark.parametrize("tiling", ["default", "smallest", "largest"])
def test_aiecc_accepts_every_case(operator, device, tiling, tmp_path):
    labels = {
        to_mlir(design, wants_ports(MLIR_AIE.root, MLIR_AIE.root)): case.label
        for case in operator.cases
        for design in extreme_designs(
            operator, case, target=device, **tiling_for(tiling, operator, case, device)
        )
    }
    for index, (text, label) in enumerate(labels.items()):
        folder = tmp_path / str(index)
        folder.mkdir()
        (folder / "design.mlir").write_text(text)
        # Instructions alone need no Peano, so any folder will do for it.
        command = aiecc_command(MLIR_AIE.root, folder, build.INSTRUCTION_FLAGS)
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, f"{label}, in {folder}: {done.stderr[-2000:]}"
        assert (folder / build.INSTRUCTIONS).stat().st_size > 0


@needs_aiecc
def test_aiecc_takes_the_small_module_in_one_spelling(tmp_path):
    (tmp_path / "design.mlir").write_text(to_mlir(spelling_test(), wants_ports(MLIR_AIE.root, tmp_path)))
    subprocess.run(aiecc_command(MLIR_AIE.root, tmp_path, build.INSTRUCTION_FLAGS), cwd=tmp_path, check=True)
    assert (tmp_path / build.INSTRUCTIONS).read_bytes() == encode(spelling_test())


@needs_toolchain
@each_device
def test_the_toolchain_builds_one_xclbin_for_two_shapes(device):
    short, long = (build.design_entries(sums(rounds, device)) for rounds in (1, 2))
    assert short == long and (short[1] / build.XCLBIN).read_bytes().startswith(b"xclbin2\0")
    cores = build.build_image(sums(1, device).image).sizes
    assert cores and all(core["program"] > 0 and core["stack"] is not None for core in cores)


@needs_npu
@each_operator
def test_the_npu_computes_every_case(operator):
    if get_backend("auto").name != "npu":
        pytest.skip("the NPU is unusable: see `iron doctor`")
    for case in operator.cases:
        op = operator(**case.options, backend="npu")
        inputs = op.example(SHAPE, **case.variant)
        verdict = op.check(op(*inputs), *inputs)
        assert verdict.ok, f"{case.label}: {verdict}"
