from dataclasses import replace

import numpy as np
import pytest
from support import golden
from support.gguf_blocks import write_gguf

from iron.checkpoints import load_weights
from iron.errors import SimulationError
from iron.operators import OPERATORS, DequantWeight, UnpackInt, WeightOnlyMatmul
from iron.testing import selftest


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(selftest, "SELFTEST_SHAPE", (64, 256))


@pytest.fixture
def only(monkeypatch):
    return lambda operator: monkeypatch.setattr(selftest, "OPERATORS", {operator.name: operator})


def test_every_operator_passes(iron):
    report = iron("selftest", "--json")
    assert report["ok"]
    assert {row["operator"] for row in report["results"]} == set(OPERATORS)
    assert all(row["worst"] <= row["allowed"] and row["gb_per_s"] > 0 for row in report["results"])


def test_all_cases(iron, only, on):
    only(UnpackInt)
    lines = iron("selftest", "--all-cases", "--backend", on["backend"], "--target", on["target"]).stdout
    for case in UnpackInt.cases:
        assert f" {case.label} " in lines
    assert f"All {len(UnpackInt.cases)} checks passed on {on['backend']}, for {on['target']}." in lines


def test_a_mismatch_fails(iron, only):
    class OffByOne(UnpackInt):
        def __call__(self, packed):
            return super().__call__(packed) + self.signed

    only(OffByOne)
    output = iron("selftest", status=1).stdout
    assert "1 ulp (allowed: 0)" in output
    assert "1 of 2 checks FAILED" in output


def test_a_matmul_that_is_3_percent_off_fails(iron, only, monkeypatch):
    class Low(WeightOnlyMatmul):
        def __call__(self, x, packed):
            return (super().__call__(x, packed) * 0.97).astype(x.dtype)

    monkeypatch.setattr(selftest, "SELFTEST_SHAPE", (64, 4096))
    only(Low)
    assert "2 of 2 checks FAILED" in iron("selftest", status=1).stdout


def test_a_fault_fails_its_row_alone(iron, only):
    class Faulty(UnpackInt):
        def __call__(self, packed):
            if not self.signed:
                raise SimulationError("core tile (0, 2) is deadlocked")
            return super().__call__(packed)

    only(Faulty)
    first, second = iron("selftest", "--json", status=1)["results"]
    assert (first["ok"], first["error"], second["ok"]) == (False, "core tile (0, 2) is deadlocked", True)


def test_the_npu_never_falls_back(iron, machine):
    assert "NPU" in iron("selftest", "--backend", "npu", status=1).stderr


def test_a_missing_build_gives_its_command(iron, machine, only):
    only(UnpackInt)
    machine.plug_in("npu1")
    assert "iron compile unpack_int --target npu1" in iron("selftest", "--backend", "npu", status=1).stdout


@pytest.mark.extensive
def test_a_checkpoint_gives_one_layer_of_each_shape(iron):
    folder = golden.checkpoint("gptq-4bit-g128-sym")
    weights = load_weights(folder)
    rows = iron("selftest", folder, "--json")["results"]
    assert {row["operator"] for row in rows} == set(OPERATORS)
    tested = [(row["case"], tuple(row["shape"])) for row in rows if row["operator"] == "dequant_weight_bf16"]
    assert all(weights[name].shape == shape for name, shape in tested)
    assert sorted(shape for _, shape in tested) == sorted({weight.shape for weight in weights.values()})


@pytest.mark.extensive
def test_a_gguf_file(iron, only, tmp_path):
    only(DequantWeight)
    weights = {name: DequantWeight().example((40, 256), scheme=name)[0] for name in ("q4_k", "q6_k")}
    (file,) = write_gguf(tmp_path / "m.gguf", {f"{n}.weight": (n, w.blocks) for n, w in weights.items()})
    report = iron("selftest", file, "--json")
    ran = {(row["operator"], row["case"]) for row in report["results"]}
    assert report["ok"]
    for name, weight in weights.items():
        assert ("dequant_weight_bf16", name) in ran
        assert (("weight_only_matmul", name) in ran) == WeightOnlyMatmul.accepts(weight)


@pytest.mark.extensive
def test_a_gguf_file_of_floats(iron, only, tmp_path):
    only(DequantWeight)
    matrix = np.linspace(-1, 1, 40 * 256, dtype=np.float16).reshape(40, 256)
    (file,) = write_gguf(
        tmp_path / "m.gguf", {"norm.weight": matrix[0], "a.weight": matrix, "b.weight": matrix}
    )
    report = iron("selftest", file, "--json")
    assert report["ok"] and {row["case"] for row in report["results"]} == {"a.weight"}


@pytest.mark.parametrize("name", golden.CHECKPOINTS)
def test_every_format_makes_valid_points(name):
    checkpoint = load_weights(golden.checkpoint(name))
    made = list(selftest.layer_points(checkpoint, next(iter(checkpoint))))
    assert len(made) >= 8
    assert all(point.op.designs(*point.inputs) and not point.fault for point in made)


def test_the_stored_words_are_unpacked_and_a_huge_layer_is_cut(monkeypatch):
    checkpoint = load_weights(golden.checkpoint("awq-4bit-g128"))
    name = next(iter(checkpoint))
    unpack = next(selftest.layer_points(checkpoint, name))
    np.testing.assert_array_equal(unpack.inputs[0], checkpoint.tensor(f"{name}.qweight"))
    k = checkpoint[name].shape[1]
    monkeypatch.setattr(selftest, "_MOST_WEIGHTS", 32 * k)
    assert list(selftest.layer_points(checkpoint, name))[1].inputs[0].shape == (32, k)


@pytest.mark.extensive
def test_a_mistake_in_repack_fails(iron, monkeypatch):
    repack = WeightOnlyMatmul.repack

    def mistaken(op, weight, *bias):  # Only Experts passes a bias.
        return repack(op, weight if bias else replace(weight, scales=weight.scales * 2), *bias)

    monkeypatch.setattr(WeightOnlyMatmul, "repack", mistaken)
    rows = iron("selftest", golden.checkpoint("gptq-4bit-g128-sym"), "--json", status=1)["results"]
    assert {(row["operator"], row["error"]) for row in rows if not row["ok"]} == {
        ("weight_only_matmul", "repack changed the weight")
    }
