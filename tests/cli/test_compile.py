import json
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support import decoders, golden
from support.fake_toolchain import write_program
from support.processes import start_python, wait_until

from iron.backends.npu import MissingBuildError
from iron.cli import compile as compile_module
from iron.cli import main
from iron.dataflow import to_mlir
from iron.llm import load
from iron.nn.plan import model_designs
from iron.operators import UnpackInt
from iron.testing.grid import SELFTEST_SHAPE, sweep

SMALL = ("unpack_int", "--target", "npu1", "--num-aie-columns", 1)


@pytest.fixture
def built(monkeypatch):
    """The designs that would have been built for the NPU."""
    designs = []
    monkeypatch.setattr(
        compile_module, "_build_for_npu", lambda _, needed, jobs: (designs.extend(needed()) or [], [], None)
    )
    return designs


def test_the_command_in_the_error_makes_a_bundle_that_runs_without_a_toolchain(iron, machine, tmp_path):
    machine.plug_in("npu1")
    op = UnpackInt(signed=True, backend="npu", num_aie_columns=1)
    packed = np.array([[0x8F, 0x21]], np.uint8)
    with pytest.raises(MissingBuildError) as error:
        op(packed)
    bundle = tmp_path / "a bündle"
    command = str(error.value).splitlines()[-1].replace("DIR", shlex.quote(str(bundle)))

    machine.install_toolchain()
    machine.use_cache("builder")
    report = iron(*shlex.split(command)[1:], "--json")
    assert report["images"] == 1
    assert report["bundle"] == {"path": str(bundle), "entries": len(list(bundle.iterdir()))}

    machine.remove_toolchain()
    machine.use_cache("laptop")
    assert len(iron("cache", "import", bundle, "--json")) == report["bundle"]["entries"]
    assert UnpackInt(signed=True, backend="npu", num_aie_columns=1)(packed).tolist() == [[-1, -8, 1, 2]]


def test_each_thing_is_built_once(iron, machine):
    tools = machine.install_toolchain()
    assert iron("compile", *SMALL, "--jobs", 4, "--json")["images"] == 1
    assert sorted(tools.builds()) == ["object", "xclbin"]
    assert "1 image is" in iron("compile", *SMALL).stdout
    assert tools.builds() == []


def test_a_missing_toolchain_is_named(iron, machine):
    assert "mlir-aie is not installed" in iron("compile", *SMALL, status=1).stderr


def test_a_failed_build_shows_its_log_and_writes_no_bundle(iron, machine, tmp_path):
    machine.install_toolchain().sabotage("fail xclbin")
    errors = iron("compile", *SMALL, "--output", tmp_path / "bundle", status=1).stderr
    assert "no xclbin today" in errors
    assert "Full log:" in errors
    assert not (tmp_path / "bundle").exists()


def test_the_host_back_ends_need_no_toolchain(iron, machine):
    assert iron("compile", *SMALL, "--backend", "cpu", "--json")["backend"] == "cpu"


@pytest.mark.extensive
def test_all_covers_the_self_test(iron, built):
    iron("compile", "--all", "--target", "npu1")
    for point in sweep(sizes=[SELFTEST_SHAPE], target="npu1"):
        op, inputs = point.example()
        assert set(op.designs(*inputs)) <= set(built)


def test_a_dry_run_tells_images_of_one_name_apart(iron, machine, monkeypatch):
    monkeypatch.setattr(compile_module, "OPERATORS", {UnpackInt.name: UnpackInt})
    lines = iron("compile", "--all", "--dry-run").stdout.splitlines()[1:]
    assert [line.rpartition("  ")[2] for line in lines] == [f"unpack_int, {c.label}" for c in UnpackInt.cases]
    assert len({line.split()[1] for line in lines}) == len(lines)


def test_a_model_is_built_with_its_options(iron, built):
    folder = golden.checkpoint("gptq-4bit-g128-sym")
    iron("compile", "--model", folder, "--target", "npu1", "--activations", "int8", "--dtype", "f32")
    assert set(map(to_mlir, built)) == set(map(to_mlir, model_designs(folder, "npu1", "int8", "f32")))
    assert built


@pytest.mark.extensive
def test_a_models_images_are_listed_built_and_found(iron, machine):
    model, tools = decoders.locate("gemma3-iq4_nl"), machine.install_toolchain()
    options = ("--target", "npu1", "--kv", "fp8")

    def findings():
        report = json.loads(CliRunner().invoke(main, ["doctor", str(model), *options, "--json"]).stdout)
        return [finding for finding in report["findings"] if finding["name"] == "Image"]

    listed, missing = iron("compile", "--model", model, *options, "--dry-run", "--json"), findings()
    assert len(listed) == len(missing) >= 2 and not any(row["built"] for row in listed) and not tools.builds()
    assert {finding["status"] for finding in missing} == {"warning"}
    iron(*shlex.split(missing[0]["fix"].split("`")[1])[1:])
    assert tools.builds().count("xclbin") == len(listed)
    assert {finding["status"] for finding in findings()} == {"ok"}


def test_a_folder_gets_the_images_of_both_engines(iron, built):
    folder = golden.checkpoint("gptq-4bit-g128-sym")
    iron("compile", "--model", folder, "--target", "npu1")
    needed = [*model_designs(folder, "npu1"), *load(folder, backend="npu", target="npu1").designs()]
    assert {design.image for design in needed} == {design.image for design in built}


def test_options_that_need_a_scheme_are_not_ignored(iron, built):
    folder = golden.checkpoint("gptq-4bit-g128-sym")
    assert "none was given" in iron("compile", "--model", folder, "--lm-head", status=1).stderr
    assert not built


@pytest.mark.extensive
def test_ctrl_c_stops_the_compilers(machine, tmp_path):
    tools, started = machine.install_toolchain(), tmp_path / "pid"
    sleep = (
        f"import os, time\nprint(os.getpid(), file=open({str(started)!r}, 'w'), flush=True)\ntime.sleep(100)"
    )
    write_program(tools.mlir_aie / "bin/aiecc", sleep)
    code = """
        from iron.cli import main
        main()
    """
    process = start_python(
        code, "compile", *SMALL, MLIR_AIE_INSTALL_DIR=tools.mlir_aie, PEANO_INSTALL_DIR=tools.peano
    )
    try:
        wait_until(lambda: started.exists() and started.read_text())
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=20)[1]
    finally:
        process.kill()
    assert process.returncode == 130 and errors.endswith("for the NPU\nInterrupted.\n")
    assert not Path("/proc", started.read_text().strip()).exists()
    assert not list((machine.root / "cache").glob("*.tmp"))
