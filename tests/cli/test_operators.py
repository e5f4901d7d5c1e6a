import shlex

import pytest
from support.registry import trial_designs

from iron.cli import compile as compile_module
from iron.operators import OPERATORS, QuantizeMX, UnpackInt


def test_list_shows_the_registry(iron):
    assert [line.split()[0] for line in iron("list").stdout.splitlines()[1:]] == list(OPERATORS)
    report = {each["name"]: each for each in iron("list", "--json")}
    assert report["unpack_int"]["options"] == {"bits": 4, "signed": False}
    assert report["quantize_mx"]["variant"] == {"dtype": "bf16"}


@pytest.mark.parametrize("name", OPERATORS)
def test_mlir_needs_no_option(iron, name):
    assert "aie.device(npu1)" in iron("mlir", name, "--target", "npu1").stdout


@pytest.mark.parametrize("name", ["quantize_mx", "QuantizeMX", "quantizemx", "QUANTIZE-MX"])
def test_options_reach_the_operator_from_either_side_of_its_name(iron, name):
    op = QuantizeMX("e2m1", target="npu1", num_aie_columns=3, num_channels=1, tile_size=2048)
    before = ["--target", "npu1", "--element=e2m1", "--num-aie-columns", 3]
    after = ["--num-channels", 1, "--tile-size", 2048, "--dtype", "f32", "--shape", "8x4096"]
    assert iron("mlir", *before, name, *after).stdout == op.mlir(*op.example((8, 4096), dtype="f32"))


def test_a_new_operator_needs_no_code_here(iron, monkeypatch):
    class Widen(UnpackInt):
        name = "widen"

        def __init__(self, is_wide: bool = False, **placement):
            super().__init__(8 if is_wide else 4, **placement)

    monkeypatch.setitem(OPERATORS, "widen", Widen)
    assert "--is-wide" in iron("mlir", "widen", "--help").stdout
    assert iron("mlir", "widen", "--is-wide", "true").stdout == iron("mlir", "unpack_int", "--bits", 8).stdout


@pytest.mark.parametrize("name", OPERATORS)
def test_the_command_in_an_error_builds_what_the_call_needs(iron, monkeypatch, name):
    built = []
    monkeypatch.setattr(
        compile_module, "_build_for_npu", lambda _, needed, jobs: (built.extend(needed()) or [], [], None)
    )
    for case in OPERATORS[name].cases:
        op = OPERATORS[name](**case.options, target="npu1", num_aie_columns=2)
        inputs = op.example((200, 1152), **case.variant)
        built.clear()
        iron(*shlex.split(op.compile_command(*inputs))[1:])
        needed = op.designs(*inputs) + trial_designs(op, *inputs)
        assert {design.image for design in needed} <= {design.image for design in built}, case.label
