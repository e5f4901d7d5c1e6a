"""Programs through the real build and runtime code, over the stand-ins."""

import gc

import pytest
from click.testing import CliRunner
from support.fake_pyxrt import Flags
from support.folds import Fold, SumAndDifference
from support.host_designs import WORDS, words
from support.numerics import assert_identical

from iron import Array, Program
from iron.backends import Resident, cache
from iron.backends.npu import DispatchError, MissingBuildError, WrongImageError
from iron.cli import main


def decoder():
    add, fold, weight = SumAndDifference(backend="npu"), Fold(backend="npu"), words(1024, WORDS)
    past, spare = Array.zeros((4096, WORDS), "uint32"), Array.zeros((1, WORDS), "uint32")

    @Program
    def token(x, position):
        add(x, fold(weight), out=(past[position : position + 1], spare))
        return fold(past[: position + 1])

    return token, past


def test_a_call_is_one_run_and_syncs_only_what_the_host_touches(chip):
    (token, past), x = decoder(), words(1, WORDS)
    token(x, 0)
    before = chip.counts.copy()
    for position in (1, 2, 4000):
        token(x, position)
    each = {name: (count - before[name]) / 3 for name, count in chip.counts.items() if count != before[name]}
    assert each.pop("runs") == 1 and each.pop("bytes fetched") == x.nbytes
    assert each.pop("host_only bytes sent") <= 256 and each.pop("cacheable bytes sent") < 2048
    assert not each, "no buffer or context is made"
    assert (
        past[4000:4001].numpy().any()
        and chip.counts["bytes fetched"] == before["bytes fetched"] + 4 * x.nbytes
    )


def test_a_wrong_image_is_refused_before_the_program_runs(chip):
    (token, past), x = decoder(), words(1, WORDS)
    chip.miscompiled = {design.image.name for design in token.designs(x, 0)}
    for _ in range(2):
        with pytest.raises(WrongImageError, match=r"image folding\+sum_and_difference .* differs from its"):
            token(x, 0)
    assert not past.numpy().any()


def test_the_trials_of_all_operators_run_on_the_programs_own_image(machine, chip):
    (token, _), x = decoder(), words(1, WORDS)
    token(x, 0)
    assert (chip.counts["runs"], chip.counts["contexts"], machine.tools.builds().count("xclbin")) == (3, 1, 1)
    machine.restart()
    decoder()[0](x, 0)
    assert chip.counts["runs"] == 4


def test_a_bundle_serves_every_shape_of_a_program(machine, chip):
    op, fold = SumAndDifference(backend="npu"), Fold(backend="npu")

    def function(x):
        return fold(op(x, x)[0])

    Program(function).compile(words(1, WORDS))
    assert chip.counts["opens"] == 0
    assert CliRunner().invoke(main, ["cache", "export", str(machine.root / "bundle")]).exit_code == 0
    machine.remove_toolchain()
    machine.use_cache("laptop")
    with pytest.raises(MissingBuildError, match=r"\.compile\(.*iron cache export"):
        Program(function)(words(1, WORDS))
    cache.import_bundle(machine.root / "bundle")
    for rows in (1, 77, 3000):
        assert_identical(Program(function)(x := words(rows, WORDS)), fold.reference(2 * x + 1))


def test_weights_and_arrays_from_many_buffers_are_gathered_once(chip):
    add, fold = SumAndDifference(backend="npu"), Fold(backend="npu")
    weights, states = [Resident(words(9, WORDS, seed=i)) for i in range(5)], []
    for weight in weights:  # each gets a buffer of its own
        states.append(add(Array(fold(weight)), weight.data[:1])[0])
    programs = [
        Program(lambda part=part: [add(fold(weights[i]), states[i])[1] for i in part])
        for part in (range(4), range(1, 5))
    ]
    for _ in range(2):
        made = chip.counts["host_only buffers"]
        for first, program in enumerate(programs):
            for result, weight in zip(program(), weights[first:], strict=False):
                assert_identical(result, ~weight.data[:1])
    assert chip.counts["host_only buffers"] == made


def test_device_memory_goes_with_the_program_and_its_arrays(chip):
    x = words(1, WORDS)
    decoder()[0](x, 0)
    gc.collect()
    held = chip.used(Flags.host_only)
    token, past = decoder()
    token(x, 0)
    assert chip.used(Flags.host_only) >= held + past.nbytes
    del token, past
    gc.collect()
    assert chip.used(Flags.host_only) == held


def test_an_array_outlives_a_failed_run_and_a_lack_of_memory(chip):
    (token, past), x = decoder(), words(1, WORDS)
    first = token(x, 0)
    chip.fault = lambda design: "ERROR"
    with pytest.raises(DispatchError, match="failed"):
        token(x, 1)
    chip.fault = lambda design: None
    chip.memlock = chip.used(Flags.host_only)
    with pytest.raises(DispatchError, match="could not set up"):
        token(x, 1)
    chip.memlock = float("inf")
    assert_identical(past[:1].numpy(), first)
    assert_identical(token(x, 1), 4 * first)
