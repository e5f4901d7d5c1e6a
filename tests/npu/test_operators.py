"""Every operator through the real build and runtime code, over the stand-ins."""

import shlex

import pytest
from click.testing import CliRunner
from support.fake_pyxrt import Flags
from support.registry import trial_designs

from iron.backends import cache
from iron.backends.npu import MissingBuildError, WrongImageError
from iron.cli import main
from iron.dataflow import image_mlir, to_mlir
from iron.operators import OPERATORS, WeightOnlyMatmul

SHAPE = (37, 384)

each_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
each_device = pytest.mark.parametrize("device", ["npu1", "npu2"])


def default_case(operator, shape=SHAPE, **placement):
    case = operator.cases[0]
    op = operator(**case.options, **placement)
    return op, op.example(shape, **case.variant)


@each_operator
@each_device
@pytest.mark.first(3)
@pytest.mark.spread(16)
def test_results_are_right_after_a_trial(machine, tools, operator, device):
    chip = machine.plug_in(device)
    op, inputs = default_case(operator, backend="auto")
    op.compile(*inputs)
    tools.builds()
    assert op.check(op(*inputs), *inputs).ok
    assert (op.backend, op.target, tools.builds()) == ("npu", device, [])
    assert chip.counts["runs"] == len(op.designs(*inputs)) + len(trial_designs(op, *inputs))


@each_operator
@pytest.mark.first(3)
@pytest.mark.spread(8)
def test_a_wrong_image_returns_no_data(chip, operator):
    op, inputs = default_case(operator, backend="npu")
    chip.miscompiled = {design.image.name for design in op.designs(*inputs)}
    chip.miscompiled.add("attention")  # BlockFloatAttention would fall back to it.
    runs = []
    for _ in range(2):
        with pytest.raises(WrongImageError, match="differs from its reference"):
            op(*inputs)
        runs.append(chip.counts["runs"])
    assert runs[0] == runs[1]


@each_operator
@each_device
@pytest.mark.first(4)
def test_shapes_and_trials_differ_only_in_the_runtime_sequence(operator, device):
    for case in operator.cases:
        op = operator(**case.options, backend="npu", target=device)
        small, large = (op.example(shape, **case.variant) for shape in (SHAPE, (1100, 1024)))
        designs = [*op.designs(*small), *op.designs(*large), *trial_designs(op, *small)]
        assert len({image_mlir(design.image) for design in designs}) == 1, case.label
        assert len({to_mlir(design) for design in designs}) > 1, case.label


@each_operator
@pytest.mark.first(3)
def test_the_command_in_the_error_builds_the_missing_bundle(machine, operator):
    machine.plug_in("npu1")
    op, inputs = default_case(operator, backend="npu")
    with pytest.raises(MissingBuildError, match="iron compile") as caught:
        op(*inputs)
    command = shlex.split(str(caught.value).splitlines()[-1])
    assert command[0] == "iron" and command[-2:] == ["--output", "DIR"]

    machine.install_toolchain()
    machine.use_cache("builder")
    built = CliRunner().invoke(main, [*command[1:-1], str(machine.root / "bundle")])
    assert built.exit_code == 0, built.output

    machine.remove_toolchain()
    machine.use_cache("laptop")
    cache.import_bundle(machine.root / "bundle")
    op, inputs = default_case(operator, backend="npu")
    assert op.check(op(*inputs), *inputs).ok


def test_one_copy_of_a_weight_serves_gemv_and_gemm(chip):
    op = WeightOnlyMatmul(backend="npu")
    x, packed = op.example((1024, 1024), rows=9)
    for rows in (1, 9):
        assert op.check(op(x[:rows], packed), x[:rows], packed).ok
    made, sent = chip.counts["host_only buffers"], chip.counts["host_only bytes sent"]
    op(x[:1], packed)
    assert chip.counts["host_only bytes sent"] - sent < packed.nbytes / 10
    op(x, packed)
    assert (chip.counts["host_only buffers"], chip.counts["contexts"]) == (made, 2)
    held, nbytes = chip.used(Flags.host_only), packed.nbytes
    del packed
    assert nbytes <= held - chip.used(Flags.host_only) < 2 * nbytes
