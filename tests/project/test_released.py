"""What earlier versions stored still opens. The packed weights of version 1 are tested beside today's."""

import json
import lzma
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support.fake_machine import machine as machine
from support.numerics import as_tuple, assert_identical

from iron.backends.npu import MissingBuildError
from iron.cli import main
from iron.operators import PackedWeight, UnpackInt


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).parents[1] / "data/released/stored.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder


def test_weights(stored):
    weights = pickle.loads((stored / "weights.pickle").read_bytes())
    assert len(weights) == 5
    for scheme, (weight, values) in weights.items():
        assert weight.scheme == scheme
        assert_identical(weight.dequantize(), values)


def test_operators_give_what_they_gave(stored):
    calls = pickle.loads((stored / "calls.pickle").read_bytes())
    assert len(calls) == 11
    for name, (op, inputs, before) in calls.items():
        assert (op.name, op.backend, op.target, op.num_aie_columns) == (name, "cpu", "npu1", 2)
        result = op(*inputs)
        assert op.check(result, *inputs).ok and op.check(before, *inputs).ok
        if not any(isinstance(each, PackedWeight) for each in inputs):  # whose sums may go in another order
            for now, then in zip(as_tuple(result), as_tuple(before), strict=True):
                assert_identical(now, then)


@pytest.fixture(scope="module")
def version_2():
    return pickle.loads(
        lzma.decompress((Path(__file__).parents[1] / "data/released/version_2.pickle.xz").read_bytes())
    )


def test_version_2_weights_and_arrays(version_2):
    for weight, values in version_2["weights"].values():
        assert_identical(weight.dequantize(), values)
    assert version_2["array"].numpy().tolist() == [0, 1, 2, 3]


@pytest.mark.extensive
def test_version_2_operators_and_modules_give_what_they_gave(version_2):
    assert len(version_2["calls"]) == 17
    for op, inputs, before in version_2["calls"].values():
        assert op.check(op(*inputs), *inputs).ok and op.check(before, *inputs).ok
    module, x, before = version_2["module"]
    np.testing.assert_allclose(module(x), before, atol=2**-8)


def test_a_class_is_found_where_version_1_had_it():
    assert (
        pickle.loads(b"ciron.formats.readers.gptq\nGPTQLayer\n.").__module__
        == "iron.checkpoints.readers.gptq"
    )


def test_a_bundle_imports_and_lists_and_is_passed_over(stored, machine):
    machine.plug_in("npu2")
    assert CliRunner().invoke(main, ["cache", "import", str(stored / "bundle")]).exit_code == 0
    listed = json.loads(CliRunner().invoke(main, ["cache", "list", "--json"]).stdout)
    assert {entry["kind"] for entry in listed} == {"npu-toolchain", "npu-xclbin", "npu-instructions"}
    assert CliRunner().invoke(main, ["cache", "verify"]).exit_code == 0
    with pytest.raises(MissingBuildError, match="iron compile unpack_int --target npu2"):
        UnpackInt(backend="npu", num_aie_columns=1)(np.zeros(64, np.uint8))
