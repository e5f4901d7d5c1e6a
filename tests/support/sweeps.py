"""A pytest plugin: the options of `iron sweep`, the `point` parameter, and a report of the timings."""

import pytest

from iron import IronError
from iron.backends import default_target
from iron.testing import Result, sweep
from iron.testing.report import CsvReport, as_row, describe

GRID = {"sizes": "1024,2048", "columns": "1,2,4,8", "channels": "1,2"}


def pytest_addoption(parser):
    group = parser.getgroup("sweep", "the sweep, with options as for `iron sweep`")
    for name, full in GRID.items():
        group.addoption(f"--{name}", metavar="LIST", help=f"such as {full}")
    group.addoption("--csv", metavar="FILE", help="write the rows of the sweep to this file")


def _points(config, backend, target):
    """Take the first cases, or on the NPU the leading ones. With a grid, or as `extensive`, take all."""
    from support.registry import leading_cases

    given = {name: config.getoption(name) for name in GRID if config.getoption(name) is not None}
    place = {"backend": backend, "target": target}
    if given.keys() - {"sizes"}:
        return [pytest.param(point, id=f"{backend}-{point}") for point in sweep(**given, **place)]
    on_npu = backend == "npu"
    sizes = given.get("sizes", GRID["sizes"] if on_npu else "256")
    usual = sweep(sizes=sizes, cases=1, **place)
    if on_npu:
        usual = [p for p in sweep(sizes=sizes, **place) if p.case in leading_cases(p.operator)]
        # Another grid is another xclbin, so the two patterns of design stand for all.
        usual += sweep(["dequant_i32_bf16", "weight_only_matmul"], sizes, [1, 2], [1], cases=1, **place)
    # On the host a grid runs the same kernels as any other, so the first case stands for the rest.
    full = sweep(**GRID | {"sizes": sizes}, cases=None if on_npu else 1, **place) + sweep(
        sizes=sizes, **place
    )
    marks = {repr(point): (point, [pytest.mark.extensive]) for point in full}
    marks |= {repr(point): (point, []) for point in usual}
    return [pytest.param(point, id=f"{backend}-{point}", marks=mark) for point, mark in marks.values()]


def pytest_generate_tests(metafunc):
    if "point" not in metafunc.fixturenames:
        return
    chosen = metafunc.config.getoption("--backend")
    places = [(chosen, default_target())] if chosen else [("cpu", "npu2"), ("sim", "npu1")]
    try:
        points = [point for place in places for point in _points(metafunc.config, *place)]
    except IronError as error:
        pytest.fail(str(error), pytrace=False)
    metafunc.parametrize("point", points)


def pytest_terminal_summary(terminalreporter, config):
    """The rows travel in the tests' reports, so this works with several workers too."""
    reports = (report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome))
    results = [Result(**row) for report in reports for name, row in report.user_properties if name == "sweep"]
    if path := config.getoption("--csv"):
        machines = {place: describe(*place) for place in {(r.backend, r.target) for r in results}}
        with open(path, "w", encoding="utf-8", newline="") as file:
            report = CsvReport(file)
            for result in results:
                report.add(as_row(result, machines[result.backend, result.target]))
    if results and config.getoption("--backend"):
        terminalreporter.section("timings")
        for r in results:
            figures = (
                f"{r.latency_us} us, {r.gb_per_s} GB/s, modelled {r.modelled_us} us" if r.ok else "FAILED"
            )
            terminalreporter.line(f"{r.operator}, {r.case}, {r.size}, {r.columns}x{r.channels}: {figures}")
