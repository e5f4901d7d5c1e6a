"""sim catches what would go wrong on the chip, and counts what the chip would do."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import host_designs
from support.commanded import folds
from support.host_designs import OBJECT, ONE_CORE, WORDS, kernel, run_design, unary_design, words

from iron.backends.host import CpuBackend, SimBackend, profile
from iron.dataflow import Design, Loop, Rtp, Tile, Transfer, Wait, Worker
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.stream import Stream, stream_design
from iron.dataflow.patterns.wiring import Grid, Wiring, apply
from iron.errors import DesignError, SimulationError

sim = SimBackend()

# Their squares lie three quarters of the way from one bf16 to the next, or near that.
AWKWARD = np.full(128, 1 + 10 / 128, bfloat16)
NEAREST = (AWKWARD.astype(np.float32) ** 2).astype(bfloat16)
FLOOR = (NEAREST.view(np.uint16) - 1).view(bfloat16)


def run_mistake(name, x=AWKWARD, target="npu2"):
    stream = Stream(kernel(name, "mistakes.cc"), (128,), (128,))
    y = np.zeros_like(x)
    run_design(sim, stream_design(stream, Grid(target, 1, 1), 2), [x, y])
    return y


def gemv(grid, rounds, chunks):
    """x reaches every core, and w is split."""
    wiring, script = Wiring(grid), Script()
    x = wiring.broadcast("x", OBJECT)
    for column in range(grid.columns):
        w, y = wiring.split("w", column, OBJECT), wiring.join("y", column, OBJECT)
        for i in range(grid.channels):
            sums = wiring.buffer("sums", Tile.core(column, i), OBJECT)
            step = apply(kernel("step"), x, w.cores[i], sums)
            ends = apply(kernel("clear"), sums), apply(kernel("copy"), sums, y.cores[i])
            wiring.workers.append(Worker(sums.tile, (*ends[0], Loop(chunks, step), *ends[1])))
        script.receive(y.shim, 2, column * rounds * y.shim.nbytes, rounds * y.shim.nbytes)
        script.send(w.shim, 1, 0, rounds * chunks * w.shim.nbytes)
    script.send(x, 0, 0, chunks * OBJECT, repeat=rounds)
    return Design(wiring.image("gemv"), script.sequence(3))


def run_on_zeros(design, backend=sim):
    run_design(backend, design, [np.zeros(nbytes, np.uint8) for nbytes in design.sequence.arguments])


def with_steps(design, steps):
    return Design(design.image, replace(design.sequence, steps=tuple(steps)))


@pytest.fixture
def unchecked(monkeypatch):
    """The static checks would refuse these designs first. sim is the second opinion."""
    monkeypatch.setattr(host_designs, "check", lambda design: None)


@pytest.mark.parametrize("chip", ["npu1", "npu2"])
def test_rounding_starts_at_floor(chip):
    np.testing.assert_array_equal(run_mistake("square", target=chip), NEAREST)
    np.testing.assert_array_equal(run_mistake("square_forgetting_the_mode", target=chip), FLOOR)


def test_rounding_persists_between_calls():
    y = run_mistake("square_setting_the_mode_late")
    np.testing.assert_array_equal(y, np.concatenate([FLOOR[:64], NEAREST[64:]]))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("load_misaligned", "misaligned vector load"),
        ("load_past_the_end", "out-of-bounds vector load"),
        ("store_past_the_end", "out-of-bounds vector store"),
        ("scalar_past_the_end", "past the end of out0_0"),
        ("scalar_before_the_start", "before the start of out0_0"),
        ("write_to_the_input", "wrote to its input in0_0"),
    ],
)
def test_a_bad_access_names_the_tile_and_the_kernel(name, cause):
    with pytest.raises(SimulationError, match=rf"core tile \(0, 2\) in kernel {name} .*{cause}"):
        run_mistake(name)
    np.testing.assert_array_equal(run_mistake("square"), NEAREST)


def run_loop(name, target="npu2"):
    """Give the cycles of one call."""
    stream, y = Stream(kernel(name, "loops.cc"), (128,), (128,)), np.zeros(64, bfloat16)
    x = np.arange(64).astype(bfloat16)
    with profile() as runs:
        run_design(sim, stream_design(stream, Grid(target, 1, 1), 1), [x, y])
    np.testing.assert_array_equal(y, x)
    (core,) = runs[0].cores.values()
    return core.cycles


@pytest.mark.parametrize(
    ("name", "cycles"),
    [
        ("promising_all", 16),
        ("around_a_promise", 16),
        ("repeating_the_second", 4),
        # The model doubles each count, so these are 8 times the bound, 4 times, and the bound and 38.
        ("promising_nothing", 64),
        ("promising_two", 32),
        ("with_one_long_turn", 27),
    ],
)
def test_a_loop_is_charged_for_the_latencies_that_its_promise_leaves(name, cycles):
    assert run_loop(name) == cycles


def test_a_loop_must_keep_its_promise():
    with pytest.raises(SimulationError, match=r"promising_too_much .*fewer turns than it promises"):
        run_loop("promising_too_much")


def test_fresh_objects_hold_junk():
    assert np.isnan(run_mistake("write_nothing").astype(np.float32)).all()


def test_fresh_buffers_hold_junk():
    design = gemv(ONE_CORE, 1, 1)
    worker = design.image.workers[0]
    never_cleared = replace(design.image, workers=(replace(worker, body=worker.body[1:]),))
    y = np.zeros(WORDS, np.uint32)
    run_design(sim, Design(never_cleared, design.sequence), [y[:0], y[:0], y])
    assert y.all()


def test_too_little_input_deadlocks(unchecked):
    design = unary_design("copy", 4)
    drain, fill, wait = design.sequence.steps
    starved = with_steps(design, [drain, replace(fill, length=3 * OBJECT), wait])
    with pytest.raises(SimulationError, match="deadlock") as error:
        run_on_zeros(starved)
    assert "core tile (0, 2) waits for a full object of fifo in0_0" in str(error.value)
    assert "shim tile (0, 0) waits to drain fifo out0_0, after 192 of 256 bytes" in str(error.value)
    with pytest.raises(DesignError, match="never comes"):
        run_on_zeros(starved, CpuBackend())


@pytest.mark.parametrize(("channels", "capacity"), [(1, 4), (2, 8)])
def test_fifos_hold_just_their_depth(unchecked, channels, capacity):
    """With no drain queued, the input can only fill the rings: two objects in each, at cores and links."""

    def await_the_input_first(rounds):
        design = unary_design("copy", rounds, Grid("npu2", 1, channels))
        drain, fill, wait = design.sequence.steps
        run_on_zeros(with_steps(design, [replace(fill, token=True), Wait(fill.fifo), drain, wait]))

    await_the_input_first(capacity)
    with pytest.raises(SimulationError, match=r"(?s)deadlock.*waits for an empty object of fifo out0_0"):
        await_the_input_first(capacity + 1)


def test_a_broadcast_waits_for_its_slowest_consumer(unchecked):
    design = gemv(Grid("npu2", 2, 1), 1, 8)
    steps = [s for s in design.sequence.steps if not (isinstance(s, Transfer) and s.fifo.name == "w_1")]
    with pytest.raises(SimulationError, match="token of fifo y_0") as error:
        run_on_zeros(with_steps(design, steps))
    assert "core tile (0, 2) waits for a full object of fifo x" in str(error.value)
    assert "core tile (1, 2) waits for a full object of fifo w_1" in str(error.value)


def test_mistakes_of_the_runtime_sequence(unchecked):
    design = unary_design("copy", 5)
    drain, fill, wait = design.sequence.steps
    mistakes = {
        r"(?s)left over.*fifo out0_0 at core tile \(0, 2\) still holds 1": [
            replace(drain, length=4 * OBJECT),
            fill,
            wait,
        ],
        "ends before its output is written": [drain, fill],
        "never awaited": [drain, replace(fill, token=True), wait],
        "reuses buffer descriptor": [drain, replace(fill, bd=drain.bd), wait],
        "cannot queue more than 4": [replace(fill, length=OBJECT, bd=bd) for bd in range(5)],
    }
    for message, steps in mistakes.items():
        with pytest.raises(SimulationError, match=message):
            run_on_zeros(with_steps(design, steps))


def test_a_count_that_is_read_before_its_command_is_junk(unchecked):
    design = folds(ONE_CORE, [(1, 2)])
    (worker,) = design.image.workers
    eager = replace(worker, body=(Loop(Rtp(worker.command, 1), ()), *worker.body))
    with pytest.raises(SimulationError, match=r"core tile \(0, 2\) reads junk.*command_0_2"):
        run_on_zeros(Design(replace(design.image, workers=(eager,)), design.sequence))


@pytest.mark.parametrize(("chip", "accesses"), [("npu1", 2), ("npu2", 1)])
def test_counts_include_padding(chip, accesses):
    """A 64-byte vector is two 256-bit accesses on npu1, and one on npu2."""
    design = unary_design("copy", 5, Grid(chip, 2, 2))
    with profile() as runs:
        run_design(sim, design, [words(3), words(3)])
    run_on_zeros(design)
    (run,) = runs
    assert (run.design, run.dram_read, run.dram_written) == (design, 20 * OBJECT, 20 * OBJECT)
    assert len(run.cores) == 4
    core = run.cores[Tile.core(1, 1)]
    assert (core.bytes_in, core.bytes_out) == ({"in0_1_1": 5 * OBJECT}, {"out0_1_1": 5 * OBJECT})
    copy = core.kernels["copy"]
    assert (copy.calls, copy.cycles, core.cycles) == (5, 5 * accesses, 5 * accesses)
    assert copy.slots == {"A": 0, "B": 0, "S": 5 * accesses, "M": 0, "V": 0, "loads": 5 * accesses}


def test_counts_cover_one_dispatch_and_profiles_nest():
    design = gemv(Grid("npu2", 2, 2), 3, 4)
    with profile() as outer:
        run_on_zeros(design)
        with profile() as inner:
            run_on_zeros(design)
    assert outer == inner * 2
    assert inner[0].dram_read == (3 * 4 + 4 * 3 * 4) * OBJECT  # the broadcast leaves DRAM once a round
    for core in inner[0].cores.values():
        calls = {name: counts.calls for name, counts in core.kernels.items()}
        assert calls == {"clear": 3, "step": 12, "copy": 3}
