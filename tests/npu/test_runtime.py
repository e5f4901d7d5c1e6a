"""The real runtime, over the stand-in for pyxrt."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support.fake_jobs import distinct_images, is_right, sums
from support.fake_pyxrt import CONTEXTS, HEAP_STEP, Direction, Flags
from support.host_designs import WORDS, run_design, words

from iron import linux
from iron.backends import Resident, cache, get_backend
from iron.backends.npu import DispatchError, contexts, runtime
from iron.dataflow import Design
from iron.errors import DeviceError, IronWarning


@pytest.mark.parametrize("device", ["npu1", "npu2"])
def test_results_are_right_and_everything_is_reused(machine, tools, device):
    chip = machine.plug_in(device)
    assert all(is_right(sums(rounds, device, 2, 2), seed) for seed, rounds in enumerate([9, 3, 9, 3]))
    made = {
        name: chip.counts[name] for name in ("opens", "contexts", "host_only buffers", "cacheable buffers")
    }
    assert made == {"opens": 1, "contexts": 1, "host_only buffers": 2, "cacheable buffers": 2}


@pytest.mark.parametrize("direction", Direction)
def test_a_missing_sync_would_show(chip, direction):
    chip.ignored_sync = direction
    assert not is_right(sums())


@pytest.mark.parametrize("nbytes", [0, 1, 131])
def test_short_buffers_are_padded_with_zeros_and_not_overrun(chip, nbytes):
    design = sums(4)
    assert is_right(design)  # leaves its data in the pool
    a = words(4 * WORDS)
    short = a.view(np.uint8)[1 : 1 + nbytes]
    padded = np.pad(short, (0, a.nbytes - nbytes)).view(np.uint32)
    total, guarded = np.empty_like(a), np.full(nbytes + 2, 0xA5, np.uint8)
    run_design(get_backend("npu"), design, [a, short, total, guarded[1:-1]])
    np.testing.assert_array_equal(total, a + padded + 1)
    np.testing.assert_array_equal(guarded, [0xA5, *(a - padded).view(np.uint8)[:nbytes], 0xA5])


def test_what_a_design_does_not_write_is_left_alone(chip):
    assert is_right(sums(2))
    one = sums(1)
    design = Design(one.image, replace(one.sequence, arguments=sums(2).sequence.arguments))
    a, b, total, difference = words(4, 2 * WORDS, seed=1)
    expected = np.concatenate([(a + b + 1)[:WORDS], total[WORDS:]])
    run_design(get_backend("npu"), design, [a, b, total, difference])
    np.testing.assert_array_equal(total, expected)


def test_the_pool_grows(chip):
    assert is_right(sums(1)) and is_right(sums(3000)) and is_right(sums(1))
    assert sum(bo.flag is Flags.host_only for bo in chip.buffers) == 2


def test_weights_are_sent_once_for_all_images_and_freed_with_their_owner(chip):
    weights = Resident(words(8 * WORDS - 3, seed=5))
    first, second = sums(8), sums(4, channels=2)
    for design in (first, second, first):
        assert is_right(design, b=weights)
    assert chip.counts["contexts"] == 2
    pool = 2 << 16  # flushed once, when it was made
    assert chip.counts["host_only bytes sent"] == pool + (3 + 1) * first.sequence.arguments[0]
    held = chip.used(Flags.host_only)
    del weights
    assert chip.used(Flags.host_only) == held - 4096


def test_weights_are_padded_again_for_a_longer_argument(chip):
    weights = Resident(words(WORDS, seed=5))
    assert all(is_right(sums(rounds), b=weights) for rounds in (1, 200, 1))


def test_new_weights_at_an_old_address_are_sent(chip):
    assert all(is_right(sums(), b=Resident(words(WORDS, seed=seed))) for seed in range(5))


@pytest.mark.parametrize(
    ("outcome", "message"),
    [("TIMEOUT", "timed out"), ("ERROR", "failed.*STATE_ERROR"), ("ABORT", "failed.*STATE_ABORT")],
)
def test_a_failed_run_returns_nothing_and_the_next_starts_afresh(chip, outcome, message):
    weights = Resident(words(WORDS, seed=5))
    assert is_right(sums(), b=weights)
    chip.outcomes.append(outcome)
    results = np.full((2, WORDS), 7, np.uint32)
    with pytest.raises(DispatchError, match=f"sum_and_difference {message}") as kept:
        run_design(get_backend("npu"), sums(), [words(WORDS), weights, *results])
    assert (results == 7).all()
    assert kept.traceback and not chip.contexts, "the traceback must not hold the context"
    assert len(chip.buffers) == 1, "only the weights stay"
    assert is_right(sums(), b=weights)
    assert (chip.counts["runs"], chip.counts["refusals"]) == (3, 0)


@pytest.mark.xrt
def test_signals_do_not_disturb_a_run(chip):
    assert is_right(sums())
    chip.outcomes.append("slow")
    caught = []
    previous = signal.signal(signal.SIGALRM, lambda *_: caught.append(chip.counts["runs"]))
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
        assert is_right(sums())
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert 2 in caught and (chip.counts["runs"], chip.counts["contexts"]) == (2, 1)


@pytest.mark.xrt
def test_other_threads_run_during_a_dispatch(chip):
    """The run never ends, so only a thread that runs meanwhile can interrupt it before the deadline."""
    assert is_right(sums())
    chip.outcomes.append("hang")
    device = runtime.require_device(None)

    def give_up():
        while chip.counts["runs"] < 2:
            time.sleep(0.001)
        for _ in range(10):
            time.sleep(0.001)
        seen.append(device._in_flight)
        device._deadline = 0

    seen, thread = [], threading.Thread(target=give_up)
    thread.start()
    with pytest.raises(DispatchError, match="timed out"):
        is_right(sums())
    thread.join()
    assert seen == [True]


def test_a_run_that_never_ends_is_kept_with_its_buffers(chip, monkeypatch):
    monkeypatch.setattr(runtime, "TIMEOUT_MS", 20)
    chip.outcomes.append("hang")
    with pytest.raises(DispatchError, match="timed out"):
        is_right(sums())
    gc.collect()
    assert (len(chip.contexts), len(chip.buffers)) == (1, 3)
    assert is_right(sums())
    assert len(chip.buffers) == 6


def test_an_interrupt_waits_for_the_run(chip):
    chip.outcomes.append("interrupt")
    with pytest.raises(KeyboardInterrupt):
        is_right(sums())
    assert not chip.contexts and not chip.violations
    assert is_right(sums())


@pytest.mark.xrt
def test_a_refused_start_is_tried_once_more(chip):
    chip.outcomes.append("refuse")
    assert is_right(sums())
    chip.outcomes.extend(["refuse"] * 2)
    with pytest.raises(DispatchError, match=r"could not start.*EXEC_CMD"):
        is_right(sums())


@pytest.mark.xrt
@pytest.mark.parametrize(("device", "count", "left"), [("npu1", 7, 2), ("npu2", 16, 15)])
def test_more_images_than_contexts(machine, tools, device, count, left):
    chip = machine.plug_in(device)
    designs = distinct_images(count, device)
    for design in designs:
        assert is_right(design)
        assert len(chip.contexts) < CONTEXTS[device]
    assert len(chip.contexts) == left
    assert is_right(designs[-2]) and chip.counts["contexts"] == count
    assert is_right(designs[0]) and chip.counts["refusals"] == 0


@pytest.mark.xrt
def test_contexts_that_other_programs_hold(chip):
    designs = distinct_images(2, "npu2")
    chip.foreign_contexts = CONTEXTS["npu2"] - 1
    assert all(map(is_right, designs))
    chip.foreign_contexts += 1
    with pytest.raises(DispatchError, match=r"CREATE_HWCTX.*16 hardware contexts.*xrt-smi"):
        is_right(designs[0])
    chip.foreign_contexts = 0
    assert is_right(designs[0])


def test_instruction_buffers_are_bounded(chip, monkeypatch):
    monkeypatch.setattr(contexts, "INSTRUCTION_BYTES", 2 * HEAP_STEP)
    assert all(is_right(sums(rounds)) for rounds in (1, 2, 1, 3, 1, 2))
    assert chip.used(Flags.cacheable) == 2 * HEAP_STEP
    assert chip.counts["cacheable buffers"] == 4


def test_the_pool_gives_way_before_the_memlock_limit_is_reported(chip, monkeypatch):
    monkeypatch.setattr(linux, "memlock_limit", lambda: 8 << 20)
    assert is_right(sums(3000))
    chip.memlock = chip.used(Flags.host_only)
    assert is_right(sums(), b=Resident(words(WORDS)))
    with pytest.raises(DispatchError, match=r"memlock limit is 8,388,608 bytes.*limits\.d"):
        is_right(sums(6000))


def test_an_image_for_the_other_npu_is_refused(chip):
    with pytest.raises(DeviceError, match="target is npu1, but NPU Strix is an npu2"):
        is_right(sums(target="npu1"))


def test_clearing_the_cache_does_not_disturb_a_running_program(chip):
    assert is_right(sums())
    cache.clear()
    chip.outcomes.append("refuse")
    assert is_right(sums()) and is_right(sums(2))


def test_threads(chip, tools):
    def work(seed):
        return is_right(sums(1 + seed % 2, columns=1 + seed % 3), seed)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(60)))
    assert sorted(tools.builds()) == ["object"] + ["xclbin"] * 3
    assert chip.counts["opens"] == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_the_parents_device_alone(machine, chip):
    weights = [Resident(words(WORDS))]
    assert is_right(sums(), b=weights[0]) and get_backend("auto").name == "npu"
    if (child := os.fork()) == 0:
        status = 1
        try:
            with pytest.raises(DeviceError, match=r"forked.*spawn"):
                is_right(sums())
            with pytest.warns(IronWarning, match="forked"):
                assert get_backend("auto").name == "cpu"
            weights.clear()
            machine.restart()
            gc.collect()
            status = 2 if chip.violations else 0
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert is_right(sums(), b=weights[0])
