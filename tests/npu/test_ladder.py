"""Each fault ends in a right answer and one warning under "auto", having given up as little as will do."""

import json
import warnings
from dataclasses import dataclass, replace

import numpy as np
import pytest
from click.testing import CliRunner
from support.commanded import folded
from support.fake_pyxrt import CONTEXTS, Flags
from support.folds import Fold, SumAndDifference
from support.host_designs import OBJECT, WORDS, kernel, words
from support.numerics import assert_identical

from iron import Array, Program
from iron.backends import cache
from iron.backends.npu import DispatchError, WrongImageError, ladder, runtime
from iron.cli import main
from iron.dataflow.query import transfers
from iron.errors import BuildError, IronWarning
from iron.operators.common import streaming
from iron.operators.common.streaming import StreamTask, StreamUnit
from iron.program import verify

LAYERS = 3


class Add(SumAndDifference):
    file = "sums.cc"


class Network:
    """Three layers of two operators, each on a kernel file of its own. It counts its calls in an Array."""

    def __init__(self, backend="auto"):
        self.add, self.fold = Add(backend=backend), Fold(backend=backend)
        self.total, self.expected = Array.zeros((1, WORDS), "uint32"), np.zeros((1, WORDS), np.uint32)
        self.program = Program(self._forward)

    def _forward(self, x):
        h = self.total
        for _ in range(LAYERS):
            h = self.fold(self.add(x, h)[0])
        return self.fold(h, out=self.total)

    def check(self, verifying=False):
        """Call it, and return the warnings."""
        x = words(1, WORDS)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", IronWarning)
            if verifying:
                self.program.verify(x)
            result = self.program(x)
        for _ in range(LAYERS):
            self.expected = folded(x + self.expected + 1, 1, [(1, 1)])
        self.expected = folded(self.expected, 1, [(1, 1)])
        assert_identical(result, self.expected)
        assert_identical(self.total.numpy(), self.expected)
        return [str(each.message) for each in caught]


def adds(design):
    """Count the objects that Add gives in a dispatch."""
    outputs = (each for each in transfers(design.sequence) if each.is_output)
    return sum(each.nbytes for each in outputs if not each.fifo.name.endswith("y_0")) // (2 * OBJECT)


def folds(design):
    return sum(each.fifo.name.endswith("orders_0") for each in transfers(design.sequence))


def dispatched(chip, network):
    """Call it again, which must not warn, and return the names of the images that ran."""
    seen, fault = [], chip.fault
    chip.fault = lambda design: seen.append(design.image.name) or fault(design)
    assert not network.check()
    chip.fault = fault
    return seen


def remembered():
    return [entry.label for entry in cache.entries() if entry.kind.endswith("-fault")]


WHOLE, ADD_FILE = ["sum_and_difference+folding"], "sums.cc"


@pytest.mark.parametrize(
    ("unless", "loss", "images"),
    [
        ("-O1", "sums.cc is compiled with other flags", WHOLE),
        ("-DIRON_PLAIN", "sums.cc is compiled in its plain version", WHOLE),
        (None, "running Add on cpu", ["folding"] * LAYERS),
    ],
)
@pytest.mark.first(1)
def test_a_kernel_that_does_not_compile(machine, chip, unless, loss, images):
    machine.tools.break_kernel(ADD_FILE, unless)
    for is_remembered in (False, True):
        network = Network()
        (warning,) = network.check()
        assert warning.startswith(f"{loss}, since Peano cannot compile sums.cc") and "legalize" in warning
        assert dispatched(chip, network) == images
        assert bool(machine.tools.builds()) != is_remembered
        machine.restart()
    assert [flags for flags in chip.flags.values() if flags] == ([[unless]] if unless else [])


@pytest.mark.parametrize("outcome", ["spoil", "TIMEOUT"])
@pytest.mark.parametrize(("unless", "loss"), [("-O1", "other flags"), (None, "running Add on cpu")])
@pytest.mark.first(1)
def test_a_kernel_that_fails_its_trial(chip, outcome, unless, loss):
    def fault(design):
        is_mended = [unless] in chip.flags.values()
        return outcome if adds(design) and not is_mended else None

    chip.fault, network = fault, Network()
    (warning,) = network.check()
    assert loss in warning and "Fold" not in warning
    assert dispatched(chip, network) == WHOLE * (1 if unless else LAYERS)
    assert len(remembered()) == 1


def test_aiecc_cannot_route(machine, chip):
    machine.tools.limit_units(1)
    network = Network()
    (warning,) = network.check()
    assert "is split, since" in warning and "legal routing" in warning
    assert dispatched(chip, network) == ["sum_and_difference", "folding"] * LAYERS


@pytest.mark.parametrize(
    ("sabotage", "why", "is_remembered"),
    [
        ("fail object", "no object today", True),
        ("fail xclbin", "no xclbin today", True),
        ("another format", "encodes instructions differently", True),
        ("skip xclbin", "wrote no image.xclbin", False),
    ],
)
@pytest.mark.first(1)
def test_a_toolchain_that_builds_nothing(machine, chip, sabotage, why, is_remembered):
    machine.tools.sabotage(sabotage)
    network = Network()
    (warning,) = network.check()
    assert "on cpu" in warning and why in warning
    assert not dispatched(chip, network) and network.program.has_left_npu
    assert bool(remembered()) == is_remembered
    with pytest.raises(BuildError, match=why):
        Network("npu").check()


@pytest.mark.parametrize(("plain", "loss"), [(1000, "its plain version"), (17000, "on cpu")])
@pytest.mark.first(1)
def test_a_core_that_is_too_large(machine, chip, plain, loss):
    machine.tools.size_kernels(17000, plain)
    network = Network()
    (warning,) = network.check()
    assert loss in warning and "bytes of program memory" in warning
    assert dispatched(chip, network) == (WHOLE if plain == 1000 else [])


@pytest.mark.parametrize(("plain", "loss"), [(500, "its plain version"), (9000, "on cpu")])
@pytest.mark.first(1)
def test_a_stack_that_is_too_deep(machine, chip, plain, loss):
    machine.tools.size_kernels(100, 100, frames=(9000, plain))
    network = Network()
    (warning,) = network.check()
    assert loss in warning and "9,000 bytes of stack" in warning
    assert dispatched(chip, network) == (WHOLE if plain == 500 else [])


@pytest.mark.xrt
@pytest.mark.parametrize("outcomes", [["TIMEOUT"], ["ERROR"], ["refuse"] * 2, ["hang"]], ids=str)
@pytest.mark.first(1)
def test_one_failed_dispatch_is_run_again_and_costs_nothing(chip, monkeypatch, outcomes):
    monkeypatch.setattr(runtime, "TIMEOUT_MS", 20)
    network = Network()
    assert not network.check()
    chip.outcomes.extend(outcomes)
    (warning,) = network.check()
    assert "nothing was given up" in warning
    assert dispatched(chip, network) == WHOLE and not remembered()


def test_what_a_failed_dispatch_has_overwritten_is_put_back(chip):
    network = Network()
    network.check()
    chip.outcomes.append("late ERROR")
    assert len(network.check()) == 1


@pytest.mark.parametrize(
    ("most", "loss", "count"), [(2, "each layer", LAYERS), (0, "each step", 2 * LAYERS + 1)]
)
@pytest.mark.parametrize("asked", ["auto", "npu"])
@pytest.mark.first(1)
def test_a_dispatch_that_is_too_long(machine, chip, asked, most, loss, count):
    def fault(design):
        is_mixed = adds(design) and folds(design)
        return "TIMEOUT" if is_mixed and folds(design) > most else None

    chip.fault = fault
    for _ in range(2):
        network = Network(asked)
        (warning,) = network.check()
        assert f"a dispatch for {loss}, since" in warning and "timed out" in warning
        assert dispatched(chip, network) == WHOLE * count
        machine.restart()


def adds_at_its_own_size(design):
    """A trial adds 64 objects, and a step of the network one on each core."""
    return adds(design) and (folds(design) or adds(design) < 64)


@pytest.mark.extensive
def test_a_step_that_times_out_is_named(chip):
    chip.fault, network = lambda design: "TIMEOUT" if adds_at_its_own_size(design) else None, Network()
    (warning,) = network.check()
    assert warning.startswith("running Add on cpu, since at step 1 of 7, Add")
    assert dispatched(chip, network) == WHOLE * LAYERS


@pytest.mark.extensive
def test_a_task_has_its_plain_version_tried_before_cpu(machine, chip):
    @dataclass(frozen=True)
    class FastTask(StreamTask):
        def plain(self):
            stream = replace(self.unit.stream, kernel=kernel("sum_and_difference"))
            return StreamTask(StreamUnit(stream), self.grids, self.tiles)

    machine.patch.setattr(streaming, "StreamTask", FastTask)
    machine.tools.break_kernel(ADD_FILE)
    network = Network("npu")
    (warning,) = network.check()
    assert warning.startswith("sums.cc is not used on the NPU") and dispatched(chip, network) == WHOLE


def test_a_program_is_verified_once_and_left_as_it_was(machine, chip):
    network, x = Network(), words(1, WORDS)
    assert network.program.verify(x) and not network.total.numpy().any() and not network.check()
    machine.restart()
    runs = chip.counts["runs"]
    assert not Network().program.verify(x) and chip.counts["runs"] == runs


def test_a_whole_dispatch_that_disagrees_with_its_steps_is_cut(machine, chip):
    chip.fault = lambda design: "spoil" if folds(design) > 2 else None
    for _ in range(2):
        network = Network()
        (warning,) = network.check(verifying=True)
        assert "a dispatch for each layer" in warning and "from those of its steps" in warning
        assert dispatched(chip, network) == WHOLE * LAYERS
        machine.restart()


def test_a_step_that_is_wrong_only_at_its_own_size_is_named(chip):
    chip.fault, network = lambda design: "spoil" if adds_at_its_own_size(design) else None, Network()
    (warning,) = network.check(verifying=True)
    assert warning.startswith("running Add on cpu, since step 1 of 7, Add, differs")


@pytest.mark.extensive
def test_a_mismatch_that_no_step_explains_is_no_fault(chip, monkeypatch):
    monkeypatch.setattr(verify, "WHOLE_LIMIT", -1)
    network = Network()
    assert not network.check(verifying=True) and dispatched(chip, network) == WHOLE


@pytest.mark.xrt
@pytest.mark.parametrize("fault", ["no context", "memlock", "TIMEOUT", "hang"])
@pytest.mark.first(1)
def test_an_npu_that_cannot_be_used_is_left_and_tried_again_later(machine, chip, monkeypatch, fault):
    monkeypatch.setattr(runtime, "TIMEOUT_MS", 20)
    network = Network()
    network.check()
    runtime.release_device()
    chip.foreign_contexts = CONTEXTS["npu2"] if fault == "no context" else 0
    chip.memlock = 4096 if fault == "memlock" else chip.memlock
    chip.fault = lambda design: fault if fault in ("TIMEOUT", "hang") else None
    (warning,) = network.check()
    assert warning.startswith("running on cpu, since") and network.add.backend == "cpu"
    assert not dispatched(chip, network) and not remembered()
    assert fault == "hang" or not chip.used(Flags.host_only)
    with pytest.raises(DispatchError):
        Network("npu").check()

    chip.foreign_contexts, chip.memlock, chip.fault = 0, float("inf"), lambda design: None
    now = ladder.time.monotonic
    monkeypatch.setattr(ladder.time, "monotonic", lambda: now() + ladder.FIRST_PAUSE)
    assert dispatched(chip, network) == WHOLE and network.add.backend == "npu"


def test_under_npu_the_last_rung_is_an_error(machine, chip):
    chip.fault = lambda design: "spoil" if adds(design) else None
    with pytest.raises(WrongImageError, match="differs from its reference"):
        Network("npu").check()
    mixed = Network()
    mixed.fold = Fold(backend="npu")
    with pytest.raises(WrongImageError):
        mixed.check()


@pytest.mark.extensive
def test_a_lone_operator_climbs_too(chip):
    op, (a, b) = Add(backend="auto"), words(2, 1, WORDS)
    op(a, b)
    chip.fault = lambda design: "ERROR"
    with pytest.warns(IronWarning, match="on cpu"):
        assert_identical(op(a, b)[0], a + b + 1)
    assert op.backend == "cpu" and not remembered()


@pytest.mark.parametrize("change", ["toolchain", "driver", "forget"])
@pytest.mark.first(1)
def test_a_fault_is_remembered_until_the_machine_changes(machine, chip, change):
    chip.fault = lambda design: "TIMEOUT" if folds(design) > 2 else None
    Network().check()
    chip.fault = lambda design: None
    machine.restart()
    findings = json.loads(CliRunner().invoke(main, ["doctor", "--json"]).stdout)["findings"]
    assert ["each layer" in f["detail"] for f in findings if f["name"] == "given up"] == [True]
    if change == "toolchain":
        machine.install_toolchain(peano="23.0.0")
    elif change == "driver":
        (machine.pci / "fw_version").write_text("1.1.2.64")
    else:
        assert "Forgot 1 fault" in CliRunner().invoke(main, ["doctor", "--forget"]).stderr
    machine.restart()
    assert not Network().check()


def move_to_a_laptop(machine):
    assert CliRunner().invoke(main, ["cache", "export", str(machine.root / "bundle")]).exit_code == 0
    machine.remove_toolchain()
    machine.use_cache("laptop")
    cache.import_bundle(machine.root / "bundle")


@pytest.mark.parametrize("rung", ["other flags", "is split", "on cpu"])
@pytest.mark.first(1)
def test_a_bundle_runs_at_the_rung_where_it_was_built(machine, chip, rung):
    if rung == "is split":
        machine.tools.limit_units(1)
    else:
        machine.tools.break_kernel(ADD_FILE, "-O1" if rung == "other flags" else None)
    with pytest.warns(IronWarning, match=rung):
        Network().program.compile(words(1, WORDS))
    move_to_a_laptop(machine)
    network = Network()
    (warning,) = network.check()
    assert rung in warning and dispatched(chip, network)


@pytest.mark.extensive
def test_a_bundles_image_still_serves_the_operators_that_pass(machine, chip):
    Network().program.compile(words(1, WORDS))
    move_to_a_laptop(machine)
    chip.fault = lambda design: "spoil" if adds(design) else None
    network = Network()
    (warning,) = network.check()
    assert "running Add on cpu" in warning and dispatched(chip, network) == WHOLE * LAYERS


@pytest.mark.extensive
def test_an_image_that_no_bundle_has_runs_on_cpu(machine, chip):
    Fold(backend="npu").compile(words(1, WORDS))
    move_to_a_laptop(machine)
    (warning,) = Network().check()
    assert "on cpu" in warning and "iron cache import" in warning and not remembered()
