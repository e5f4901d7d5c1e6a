"""The printer and the checks against the real compiler, where there is one. It needs no Peano for this."""

import random
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from support.commanded import folding, folds
from support.designs import COPY, CORE, X, Y, crowded, drain, fill, linked, one_core
from support.numerics import BF16, F32
from support.patterns import gemm, gemv, stream

from iron.backends.npu.hardware import Obstacle
from iron.backends.npu.probe import probe
from iron.backends.npu.toolchain import find_mlir_aie
from iron.dataflow import COLUMNS, Buffer, Design, RuntimeSequence, Wait, check, encode, to_mlir
from iron.dataflow.merge import Merged
from iron.dataflow.patterns.wiring import Grid, apply
from iron.errors import DesignError
from iron.operators import GLU, QuantizeI8, RMSNorm
from iron.program import Program

MLIR_AIE = find_mlir_aie()
pytestmark = pytest.mark.skipif(isinstance(MLIR_AIE, Obstacle), reason="needs mlir-aie")
HUGE = (1 << 35, 1 << 35)


def aiecc(design, folder):
    (folder / "a.mlir").write_text(design if isinstance(design, str) else to_mlir(design))
    command = [
        MLIR_AIE.root / "bin/aiecc",
        "--get-npu-insts",
        "--npu-insts-name=insts.bin",
        "--tmpdir=prj",
        "a.mlir",
    ]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def assert_both_accept(design, folder):
    check(design)
    result = aiecc(design, folder)
    assert result.returncode == 0, result.stderr
    assert (folder / "insts.bin").read_bytes() == encode(design)


@pytest.mark.parametrize("device", COLUMNS)
@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(("pattern", "channels"), [(stream, 2), (gemv, 4), (gemm, 4)])
def test_aiecc_accepts_the_patterns(pattern, channels, whole, device, tmp_path):
    grid = Grid(device, COLUMNS[device], channels) if whole else Grid(device, 1, 1)
    assert_both_accept(pattern(grid, rounds=130), tmp_path)


@pytest.mark.parametrize("device", COLUMNS)
def test_aiecc_encodes_the_probe_of_a_merged_image_as_we_do(device, tmp_path):
    images = [pattern(Grid(device, 1, 2)).image for pattern in (gemv, stream)]
    design = probe(Merged([*images, folding(Grid(device, 2, 3)).image]).image)
    assert aiecc(design, tmp_path).returncode == 0
    assert (tmp_path / "insts.bin").read_bytes() == encode(design)


@pytest.mark.parametrize("batch", [1, 3])
def test_aiecc_accepts_commands_and_deep_fifos(batch, tmp_path):
    assert_both_accept(folds(Grid("npu1", 4, 2), [(3, 2), (1, 9)], batch), tmp_path)


def test_aiecc_encodes_strided_transfers_as_we_do(tmp_path):
    rng, steps = random.Random(0), []
    for _ in range(300):
        length = 64 * rng.choice([1, 2, 63])
        counts = rng.choice([1, 2, 1023]), rng.choice([1, 3, 70, 2000])
        dims = tuple((count, rng.choice([4, length, length * counts[0], 4 << 20])) for count in counts)
        shape = {"dims": dims, "repeat": rng.choice([1, 2, 64]), "stride": rng.choice([0, 8, length])}
        sent = fill(length=length, offset=4 * rng.randrange(1000), **shape)
        if sent.nbytes < 1 << 32:
            steps += [drain(sent.nbytes // 64), sent, Wait(Y)]
    assert_both_accept(Design(one_core().image, RuntimeSequence(HUGE, tuple(steps))), tmp_path)


def inputs(count):
    return one_core(fifos=(*(replace(X, name=f"x{i}") for i in range(count)), Y))


def repeating(times):
    return one_core([drain(times), fill(repeat=times), Wait(Y)])


def filling_l1(nbytes):
    return one_core(buffers=[Buffer("b", CORE, nbytes - 1024 - 256)], body=apply(COPY, X, Y))


# The last design within a limit, the first beyond it, and what aiecc says of that one.
BORDERS = {
    # Between the two lies the 1 KiB that we leave for globals.
    "L1": (filling_l1(65536 - 1024), filling_l1(65536 + 64), "exceeded available memory"),
    "core inputs": (inputs(2), inputs(3), "DMA channel"),
    "core descriptors": (*(one_core(fifos=(replace(X, depth=d), Y)) for d in (14, 15)), "16 blocks|BD"),
    "memory tile outputs": (linked(2, (64, 64)), linked(3, (64, 64)), "DMA channel"),
    "memory tile inputs": (linked(2, outputs=(64, 64)), linked(3, outputs=(64, 64)), "DMA channel"),
    "even descriptors": (linked(4, depth=2), linked(4, depth=3), "BD"),
    "even descriptors, three cores": (linked(3, depth=4), linked(3, depth=5), "48 blocks|BD"),
    "repeat": (repeating(64), repeating(65), "Size 3 exceeds"),
}


@pytest.mark.parametrize("limit", BORDERS)
def test_aiecc_draws_the_same_borders(limit, tmp_path):
    within, beyond, complaint = BORDERS[limit]
    assert_both_accept(within, tmp_path)
    with pytest.raises(DesignError):
        check(beyond)
    result = aiecc(beyond, tmp_path)
    assert result.returncode != 0
    assert any(words in result.stderr for words in complaint.split("|")), result.stderr


def test_aiecc_accepts_a_full_memory_tile(tmp_path):
    assert_both_accept(crowded(26176), tmp_path)


def test_large_offsets_and_lengths_reach_the_instructions(tmp_path):
    offset, objects = (1 << 32) - 4, (1 << 28) - 1
    assert_both_accept(
        one_core([drain(objects), fill(objects, offset=offset), Wait(Y)], arguments=HUGE), tmp_path
    )
    words = memoryview((tmp_path / "insts.bin").read_bytes()).cast("I").tolist()
    assert offset in words
    assert objects * 16 in words


def test_aiecc_accepts_the_rows_unit(target, tmp_path):
    """It fills a core's memory to the last KiB."""
    norm, glu, quantize = RMSNorm(target=target), GLU(target=target), QuantizeI8(32, target=target)
    x, weight = np.ones((70, 1152), BF16), np.ones(576, F32)
    program = Program(lambda x: quantize(glu(norm(x[:, :576], weight, x[:, 576:])[0], x[:, 576:])))
    (text,) = program.mlir(x)
    result = aiecc(text, tmp_path)
    assert result.returncode == 0, result.stderr
