"""Commands, scripts and merged images, as the checks see them."""

from dataclasses import replace

import pytest
from support.commanded import folding, folds
from support.designs import X, Y, one_core, with_image, with_steps
from support.patterns import gemv, stream

from iron.dataflow import Design, Transfer, check, image_mlir, kernel_sources
from iron.dataflow.merge import Merged
from iron.dataflow.patterns.script import Script, numbered
from iron.dataflow.patterns.wiring import Grid
from iron.errors import DesignError

GRID = Grid("npu2", 2, 2)
ONE = folds(GRID, [(3, 2)])
OUT, COMMAND, DATA, WAIT = ONE.sequence.steps


def test_a_batch_that_stays_half_full_is_refused():
    check(folds(GRID, [(3, 2)], batch=2))
    with pytest.raises(DesignError, match="not a whole number of 128-byte objects"):
        check(folds(GRID, [(3, 1)], batch=2))


def ordered(*parts):
    return replace(COMMAND, command=parts)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ((OUT, ordered((3, 3)), DATA, WAIT), "too little input on fifo x_0: .* 6 .* the commands need 9"),
        ((OUT, ordered((3, 2), (2, 3)), DATA, WAIT), r"\(0, 3\): too much output"),
        ((OUT, ordered((3, 2), (3, 2), (3, 2)), DATA, WAIT), "3 parts, not 1 or 2"),
        ((OUT, ordered((3, 2, *[0] * 15)), DATA, WAIT), "at most 64 bytes"),
        ((OUT, ordered((-3, -2)), DATA, WAIT), "negative count"),
        ((OUT, ordered((3, 2, 1 << 31)), DATA, WAIT), "must be int32"),
        ((OUT, ordered(), DATA, WAIT), "too much input on fifo orders_0"),
        ((OUT, ordered(), COMMAND, DATA, WAIT), "a command follows 128 bytes"),
        ((OUT, COMMAND, replace(DATA, command=((1,),)), WAIT), "takes no commands"),
        ((OUT, DATA, WAIT, COMMAND), "a wait would hang: .* fifo orders_0"),
    ],
)
def test_commands_that_would_go_wrong_are_refused(steps, message):
    with pytest.raises(DesignError, match=message):
        check(with_steps(ONE, numbered(steps)))


def test_counts_are_followed_from_step_to_step():
    first, second = folds(GRID, [(3, 2), (1, 1)]), folds(GRID, [(1, 6)])
    steps = [*first.sequence.steps, *second.sequence.steps] * 5
    check(with_steps(first, numbered(steps)))
    out, command, data, wait = second.sequence.steps
    check(with_steps(first, numbered([*steps[:-5], data, steps[-5], out, command, wait])))
    with pytest.raises(DesignError, match="a wait would hang"):
        check(with_steps(first, numbered([*steps[:-2], wait, data])))


def test_a_core_with_a_command_must_keep_it_first():
    first, *rest = ONE.image.workers
    with pytest.raises(DesignError, match="use `commanded`"):
        check(with_image(ONE, workers=(replace(first, body=first.body[3:] + first.body[:3]), *rest)))


@pytest.mark.parametrize(
    ("length", "dims"),
    [(64, [(5000, 128)]), (8192, [(3, 16384)]), (64, [(1, 0), (4, 64)]), (64, [(2, 64)] * 2)],
)
def test_a_script_makes_counts_fit_their_fields(length, dims):
    script, whole = Script(), Transfer(X, 0, 0, length, 0, dims=tuple(dims))
    script.receive(Y, 1, 0, whole.nbytes)
    script.send(X, 0, 0, length, dims)
    design = Design(one_core().image, script.sequence(2))
    check(design)
    assert design.sequence.arguments == (whole.end, whole.nbytes)


@pytest.mark.parametrize("device", ["npu1", "npu2"])
def test_merged_images_keep_their_steps_sound(device):
    designs = [
        gemv(Grid(device, 2, 2), 130),
        stream(Grid(device, 1, 2)),
        folds(Grid(device, 1, 4), [(2, 2)]),
    ]
    merged = Merged([design.image for design in designs])
    assert len(merged.image.workers) == 10
    steps = [step for design in designs * 2 for step in merged.move(design).sequence.steps]
    check(
        Design(
            merged.image, replace(designs[0].sequence, arguments=(1 << 30,) * 4, steps=tuple(numbered(steps)))
        )
    )


def test_kernels_of_one_name_and_two_signatures_are_told_apart():
    small = one_core()
    large = one_core(fifos=(replace(X, nbytes=128), Y))
    image = Merged([small.image, large.image]).image
    assert "@u1_copy(memref<128xi8>" in image_mlir(image) and "@copy(memref<64xi8>" in image_mlir(image)
    assert ("copy", "u1_copy") in kernel_sources(image)[1].defines


@pytest.mark.parametrize(("grids", "lack"), [([(4, 4), (1, 1)], "cores"), ([(3, 1), (2, 1)], "DMA channels")])
def test_images_that_do_not_fit_together_are_refused(grids, lack):
    with pytest.raises(DesignError, match=f"more than the {lack} of npu1"):
        Merged([folding(Grid("npu1", *grid)).image for grid in grids])
    assert Merged([alone := stream(Grid("npu1", 4, 2)).image]).image is alone
