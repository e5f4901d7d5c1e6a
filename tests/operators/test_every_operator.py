"""What holds for every operator in the registry, on every back end."""

import copy
import inspect
import pickle

import numpy as np
import pytest
from support.arrays import Guarded
from support.numerics import as_tuple, assert_identical, cast, wide
from support.registry import as_out, each_case, each_operator, example

import iron
from iron.dataflow import COLUMNS
from iron.operators import OPERATORS, Operator
from iron.operators.matmul.base import MatmulOperator


def assert_right(op, inputs):
    """Into a new array, and then into a guarded one full of junk."""
    result = op(*inputs)
    verdict = op.check(result, *inputs)
    assert verdict.ok, verdict
    guarded = [Guarded(part) for part in as_tuple(result)]
    assert_identical(op(*inputs, out=as_out([g.array for g in guarded])), result)
    assert all(g.intact for g in guarded)
    return result


@each_case
def test_every_case_keeps_its_promise(operator, case, place):
    for shape in [(1, 1), (37, 333), (130, 1024)]:
        op, inputs = example(operator, shape, case, **place)
        before = pickle.dumps(inputs)
        result = assert_right(op, inputs)
        assert pickle.dumps(inputs) == before
        for part, expected in zip(as_tuple(result), as_tuple(op.reference(*inputs)), strict=True):
            assert (type(part), part.dtype, part.shape) == (np.ndarray, expected.dtype, expected.shape)
            assert part.flags.c_contiguous and part.flags.writeable


@each_case
def test_empty_inputs(operator, case, place):
    for shape in [(0, 128), (5, 0), (0, 0)]:
        op, inputs = example(operator, shape, case, num_aie_columns=1, **place)
        assert_right(op, inputs)
        assert "aie.device" in op.mlir(*inputs)


@each_operator
@pytest.mark.variants
@pytest.mark.spread(14)
@pytest.mark.first(4)
def test_the_result_does_not_depend_on_the_grid(operator, on):
    op, inputs = example(operator, (300, 520), **on)
    expected = assert_right(op, inputs)
    for columns in range(1, COLUMNS[on["target"]] + 1):
        for channels in range(1, operator.max_channels + 1):
            op, inputs = example(operator, (300, 520), num_aie_columns=columns, num_channels=channels, **on)
            cores = len(op.designs(*inputs)[0].image.workers)
            # A matmul and its guest take cores in pairs, and it may bring one that quantizes.
            in_pairs = isinstance(op, MatmulOperator | iron.operators.BlockFloatAttention)
            assert cores == columns * channels or (in_pairs and cores >= columns)
            assert_identical(op(*inputs), expected)


@each_operator
@pytest.mark.variants
def test_an_odd_tile_size_is_rounded_up(operator, place):
    op, inputs = example(operator, (70, 1000), tile_size=3000, **place)
    assert all(fifo.nbytes % 64 == 0 for fifo in op.designs(*inputs)[0].image.fifos)
    assert_right(op, inputs)


@each_operator
@pytest.mark.variants
@pytest.mark.spread(10)
@pytest.mark.first(4)
def test_a_long_job_on_one_core(operator, place):
    """Streams then take several dispatches, and matmuls more rounds than two batches of transfers hold."""
    one_core = {"num_aie_columns": 1, "num_channels": 1, "tile_size": 1}
    assert_right(*example(operator, (4300, 288), **place, **one_core))


@each_operator
def test_a_tile_that_does_not_fit_is_refused(operator, on):
    if issubclass(operator, MatmulOperator):
        pytest.skip("its records have one size")
    with pytest.raises(ValueError, match=r"tile") as caught:
        op, inputs = example(operator, tile_size=1 << 17, **on)
        op(*inputs)
    assert isinstance(caught.value, iron.IronError)


@each_operator
@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ({"backend": "gpu"}, "auto, npu, cpu, sim.*'gpu'"),
        ({"target": "npu3"}, "npu1.*npu2.*'npu3'"),
        ({"target": "npu1", "num_aie_columns": 8}, "num_aie_columns.*1 to 4.*8"),
        ({"target": "npu2", "num_aie_columns": 9}, "num_aie_columns.*1 to 8.*9"),
        ({"num_aie_columns": 0}, "num_aie_columns.*got 0"),
        ({"num_channels": 5}, "num_channels.*got 5"),
        ({"num_channels": True}, "num_channels.*True"),
        ({"tile_size": -64}, "tile_size.*-64"),
        ({"tile_size": 1 << 40}, "tile_size.*1099511627776"),
        ({"tile_size": 1024.0}, "tile_size.*1024.0"),
        ({"tile_size": "1024"}, "tile_size.*'1024'"),
    ],
    ids=str,
)
def test_bad_placements(operator, placement, message):
    with pytest.raises(iron.IronError, match=message) as caught:
        operator(**operator.cases[0].options, **placement)
    assert isinstance(caught.value, ValueError | TypeError)


@each_operator
def test_bad_inputs_are_refused_by_every_method(operator):
    op, inputs = example(operator)
    wrong = [(), (*inputs, 1, 2, 3)]
    for i in range(len(inputs)):
        bad = ["text", {}, np.zeros((2, 3), np.complex64), [[1], [2, 3]]]
        wrong += [(*inputs[:i], value, *inputs[i + 1 :]) for value in bad]
    wrong.append((None, *inputs[1:]))
    for method in (op, op.reference, op.mlir, op.compile):
        for arguments in wrong:
            with pytest.raises(iron.IronError) as caught:
                method(*arguments)
            assert isinstance(caught.value, ValueError | TypeError)
        with pytest.raises(TypeError, match="colour"):
            method(*inputs, colour=1)


def damaged(part):
    """One element is moved far: beyond any bound, for the sizes that examples have."""
    part = part.copy()
    flat = part.reshape(-1)
    at = np.nanargmax(np.abs(wide(flat)))
    flat[at] = flat[at] ^ 8 if part.dtype.kind in "iu" else cast(-wide(flat[at]), part.dtype)
    return part


@each_case
def test_check_tells_right_from_wrong(operator, case):
    op, inputs = example(operator, (32, 128), case)
    right = as_tuple(op.reference(*inputs))
    assert op.check(as_out(right), *inputs).ok
    changes = [damaged, np.zeros_like, lambda a: a[..., :-1], lambda a: a[None], wide]
    for i, part in enumerate(right):
        has_nan = [] if part.dtype.kind in "iu" else [lambda a: np.full_like(a, np.nan)]
        for change in changes + has_nan:
            verdict = op.check(as_out([*right[:i], change(part), *right[i + 1 :]]), *inputs)
            assert not verdict.ok and verdict.worst > verdict.allowed, (i, change)
    assert not op.check((*right, right[0]), *inputs).ok


@each_case
def test_check_refuses_results_that_are_3_percent_off(operator, case):
    op, inputs = example(operator, (32, 4096), case)
    right = as_tuple(op.reference(*inputs))
    for factor in (0.97, 1.03):
        for i, part in enumerate(right):
            wrong = cast(wide(part) * factor, part.dtype)
            # An fp8 value that is 3% off rounds back to its own code.
            if not np.array_equal(wide(wrong), wide(part), equal_nan=True):
                assert not op.check(as_out([*right[:i], wrong, *right[i + 1 :]]), *inputs).ok, (i, factor)


@each_case
@pytest.mark.spread(40)
def test_every_case_passes_its_trials(operator, case, place):
    op, inputs = example(operator, case=case, **place)
    for trial in op.trials(*inputs):
        assert trial.fault(op, op(*trial.inputs)) is None, trial.label


@pytest.mark.hardware
@each_operator
def test_an_operator_can_be_copied_after_use(operator, place):
    op, inputs = example(operator, **place)
    expected = op(*inputs)
    for other, same in (pickle.loads(pickle.dumps((op, inputs))), copy.deepcopy((op, inputs))):
        assert repr(other) == repr(op) and other.backend == place["backend"]
        assert_identical(other(*same), expected)


@each_case
def test_repr_builds_the_same_operator(operator, case):
    op, inputs = example(operator, case=case, target="npu1", num_aie_columns=2)
    assert eval(repr(op), vars(iron.operators)).mlir(*inputs) == op.mlir(*inputs)


@each_operator
def test_the_back_end_comes_from_the_environment(operator, monkeypatch):
    monkeypatch.setenv("IRON_BACKEND", "sim")
    assert example(operator)[0].backend == "sim"
    assert example(operator, backend="cpu")[0].backend == "cpu"


@each_operator
def test_inputs_may_be_given_by_name(operator):
    op, inputs = example(operator)
    first = next(
        vars(kind)[name]
        for kind in operator.mro()
        for name in ("_run", "_prepare", "_plan")
        if name in vars(kind)
    )
    names = [name for name in inspect.signature(first).parameters if name not in ("self", "run", "plan")]
    named = dict(zip(names, inputs, strict=False))
    assert_identical(op(**named), op(*inputs))
    assert op.check(op.reference(**named), **named).ok
    for method in (op.mlir, op.compile_command, op.all_designs, op.elements, op.traffic):
        assert method(**named) == method(*inputs)


@each_operator
def test_traffic_and_elements(operator):
    op, inputs = example(operator, (64, 256))
    assert op.traffic(*inputs) == sum(getattr(a, "nbytes", 0) for a in (*inputs, *as_tuple(op(*inputs))))
    rows = len(inputs[0]) if "mul" in operator.name or "gemm" in operator.name else 1
    rows *= len(inputs[2]) if operator.name == "experts" else 1
    assert op.elements(*inputs) == rows * 64 * 256


def test_every_exported_operator_is_registered_under_its_folder():
    exported = [getattr(iron.operators, name) for name in iron.operators.__all__]
    classes = {c for c in exported if inspect.isclass(c) and issubclass(c, Operator)}
    assert classes - {Operator, iron.operators.RowsOperator} == set(OPERATORS.values())
    assert all(c.__module__ == f"iron.operators.{name}.op" and c.__doc__ for name, c in OPERATORS.items())


@each_operator
def test_a_failed_check_names_the_worst_index_and_its_values(operator):
    op, inputs = example(operator, (6, 256))
    results = [np.array(each) for each in as_tuple(op.reference(*inputs))]
    index = tuple(size // 2 for size in results[0].shape)
    results[0][index] = 100 if abs(float(results[0][index]) - 100) > 50 else 0
    verdict = op.check(tuple(results), *inputs)
    assert (verdict.ok, verdict.index) == (False, index)
    assert f"at {list(index)}: {float(results[0][index]):g} where " in str(verdict)
