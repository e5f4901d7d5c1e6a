"""`iron sweep`, and the points of `iron.testing.sweep`."""

import csv
import io
import os
import signal
import time
from dataclasses import replace

import numpy as np
import pytest
from support.fake_toolchain import write_program
from support.processes import start_python, wait_until

from iron import IronError, testing
from iron.backends.npu import remembered
from iron.operators import OPERATORS, Case, UnpackInt
from iron.program.timing import NPUS

ONE = "sweep", "unpack_int", "--first-case"


def read(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_csv_from_the_npu(iron, machine, tmp_path):
    tools, path = machine.install_toolchain(), tmp_path / "my rows.csv"
    machine.plug_in("npu1")
    words = *ONE, "--backend", "npu", "--sizes", "64,3x100", "--columns", "1,2,8", "--channels", "1,2"
    assert "8 points on npu, for npu1, would need 4 builds" in iron(*words, "--dry-run", "--csv", path).stdout
    assert not tools.builds() and not path.exists()
    assert "8 points passed on npu" in iron(*words, "--csv", path).stdout
    assert tools.builds().count("xclbin") == 4
    assert [iron(*words, "--dry-run", "--json")[key] for key in ("builds", "cached")] == [0, 4]
    rows = read(path)
    grid = [(columns, channels, size) for columns in "12" for channels in "12" for size in ("64", "3x100")]
    assert [(row["columns"], row["channels"], row["size"]) for row in rows] == grid
    for row in rows:
        assert (row["operator"], row["case"], row["ok"], row["worst"]) == (
            "unpack_int",
            "uint4",
            "True",
            "0.0",
        )
        assert (row["device"], row["firmware"]) == ("RyzenAI-npu1", "1.0.0.63")
        assert row["driver"].startswith("amdxdna") and row["toolchain"].startswith("mlir-aie 1.4.4, Peano")
    first = rows[0]
    assert float(first["gb_per_s"]) * float(first["latency_us"]) * 1e3 == pytest.approx(
        128 * 64 * 1.5, rel=1e-3
    )
    assert 0 < float(first["modelled_us"]) - NPUS["npu1"].dispatch_seconds * 1e6 < 13


def test_json_has_the_points_of_the_library(iron):
    report = iron("sweep", "UnpackInt", "gemm_i8", "--sizes", "32", "--channels", "2,4", "--json")
    points = testing.sweep(["unpack_int", "gemm_i8"], sizes=[32], channels=[2, 4])
    assert report["ok"] and report["backend"] == "cpu" and "clang" in report["toolchain"]
    got = [(row["operator"], row["case"], row["channels"], row["shape"]) for row in report["results"]]
    assert got == [(p.operator.name, p.case.label, p.channels, "{}x{}".format(*p.shape)) for p in points]
    assert got[-5:] == [
        ("unpack_int", "uint8", 2, "128x32"),
        *(("gemm_i8", case, channels, "32x32") for case in ("default", "packed GEMV") for channels in (2, 4)),
    ]


def test_a_model_that_has_fewer_cores_is_slower():
    one, eight = (p.run(1).modelled_us for p in testing.sweep("unpack_int", "1024x2048", [1, 8], 1, cases=1))
    assert one - 107 > 2 * (eight - 107)


class Unreliable(UnpackInt):
    """Each number of columns has a fault of its own."""

    name = "unreliable"
    cases = (Case('=1+1, "quoted"'),)
    calls = 0

    def __call__(self, packed):
        result, self.calls = super().__call__(packed), self.calls + 1
        match self.num_aie_columns if self.backend == "cpu" else 0:
            case 1:
                time.sleep(100)
            case 2:
                os.kill(os.getpid(), signal.SIGKILL)
            case 3:
                raise ZeroDivisionError("a bug")
            case 4:
                return result + np.uint8(1)
            case 5:
                return result + np.uint8(self.calls > 1)
        return result


@pytest.mark.extensive
def test_it_survives_whatever_a_point_does(iron, monkeypatch, tmp_path):
    testing.sweep("unpack_int", 64, cases=1)[0].run(1)  # so that no point waits for a compiler
    monkeypatch.setitem(OPERATORS, Unreliable.name, Unreliable)
    words = (
        "unreliable",
        "--sizes",
        64,
        "--columns",
        "1,2,3,4,5,6",
        "--timeout",
        2,
        "--csv",
        tmp_path / "rows",
    )
    assert "5 of 6 points FAILED" in iron("sweep", *words, status=1).stdout
    rows = read(tmp_path / "rows")
    assert [row["error"] for row in rows] == [
        "it hung: no result after 2 s",
        "it crashed its process: Killed",
        "ZeroDivisionError('a bug')",
        "differs from its reference by 1 ulp (allowed: 0), at [0, 0]: 16 where 15 is right",
        "a later call gave another result",
        "",
    ]
    assert [row["ok"] for row in rows] == ["False"] * 5 + ["True"]
    assert rows[0]["case"] == '\'=1+1, "quoted"'


@pytest.mark.extensive
def test_a_dispatch_that_hangs_once_is_repeated_and_a_wrong_image_fails_its_own_rows(iron, machine):
    machine.install_toolchain()
    chip = machine.plug_in("npu2")
    chip.outcomes.append("hang")
    chip.miscompiled.add("dequant_i32_bf16")
    report = iron(*ONE, "dequant_i32_bf16", "--backend", "npu", "--sizes", "64,128", "--json", status=1)
    errors = [row["error"] for row in report["results"]]
    assert errors[:2] == [None, None]
    assert ["computes wrong results" in error for error in errors[2:]] == [True, True]


@pytest.mark.extensive
def test_a_build_that_fails_or_hangs_fails_its_own_rows(iron, machine):
    tools = machine.install_toolchain()
    machine.plug_in("npu2")
    words = *ONE, "--backend", "npu", "--sizes", "64,128", "--jobs", 1, "--json"
    iron(*words, "--columns", 2)
    tools.sabotage("fail xclbin")
    rows = iron(*words, "--columns", "1,2", status=1)["results"]
    assert ["no xclbin today" in (row["error"] or "") for row in rows] == [True, True, False, False]
    remembered.forget()
    machine.restart()
    write_program(tools.mlir_aie / "bin/aiecc", "import time; time.sleep(100)")
    rows = iron(*words, "--columns", "1,2", "--build-timeout", 1, status=1)["results"]
    assert [row["error"] for row in rows] == ["its build hung: not done after 1 s"] * 2 + [None] * 2


@pytest.mark.extensive
def test_rows_are_written_as_they_come_and_outlive_ctrl_c(tmp_path):
    code = """
        import os, sys, time
        from iron.cli import main
        from iron.testing import Point
        run, note = Point.run, sys.argv.pop()
        def run_or_sleep(point, repeats):
            if point.size == 128:
                print(os.getpid(), file=open(note, "w"), flush=True)
                time.sleep(100)
            return run(point, repeats)
        Point.run = run_or_sleep
        main()
    """
    path, note = tmp_path / "rows", tmp_path / "pid"
    process = start_python(code, *ONE, "--sizes", "64,128", "--csv", path, note)
    try:
        wait_until(lambda: note.exists() and note.read_text())
        assert [row["size"] for row in read(path)] == ["64"]
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=20)
    finally:
        process.kill()
    assert (process.returncode, errors) == (130, "Interrupted.\n") and "unpack_int" in output
    assert not os.path.exists(f"/proc/{note.read_text().strip()}")


def test_csv_on_standard_output(iron):
    (row,) = csv.DictReader(io.StringIO(iron(*ONE, "--sizes", 64, "--csv", "-").stdout))
    assert row["ok"] == "True"


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["no_such_operator"], 2, "unpack_int"),
        (["--sizes", "1k"], 2, "positive whole numbers, but got '1k'"),
        (["--sizes", "1,024x0"], 2, "positive whole numbers"),
        (["--sizes", ","], 2, "sizes is empty"),
        (["--sizes", "2x2x2"], 2, "4096x1024"),
        (["--sizes", "99999999999"], 2, "the most we take"),
        (["--columns", "9"], 2, "from 1 to 8"),
        (["--channels", "4"], 2, "at most 2 channels"),
        (["--columns", "8", "--target", "npu1"], 2, "npu1 has 4 columns"),
        (["--case", "int5"], 2, "'uint4'"),
        (["--timeout", "nan"], 2, "--timeout"),
        (["--backend", "npu"], 1, "the NPU cannot be used"),
    ],
    ids=str,
)
def test_a_mistake_leaves_the_last_csv_alone(iron, machine, tmp_path, words, status, message):
    (tmp_path / "rows").write_text("earlier")
    assert message in iron("sweep", "unpack_int", *words, "--csv", tmp_path / "rows", status=status).stderr
    assert (tmp_path / "rows").read_text() == "earlier"


def test_lists_as_people_type_them():
    expected = testing.sweep("gemm_i8", [64, (2, 32)], (1, 2))
    assert repr(testing.sweep("GemmI8", " 64, 2 X 32,64,", "1 2")) == repr(expected)
    with pytest.raises(IronError, match=r"1\.5"):
        testing.sweep("gemm_i8", sizes=[1.5])


@pytest.mark.parametrize("each", testing.sweep("unpack_int", sizes=[64], columns=[2], cases=1))
def test_a_point_names_its_test_and_reports_what_goes_wrong(each, request):
    assert request.node.name.endswith("[unpack_int-uint4-64-2col-2ch]")
    result = replace(each, columns=9).run()
    assert not result.ok and "num_aie_columns" in result.error
