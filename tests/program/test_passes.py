"""The passes that optimize a plan, and the walk that docs/architecture.md describes."""

import re
from pathlib import Path

import numpy as np
import pytest
from support.folds import SumAndDifference
from support.host_designs import words
from support.numerics import assert_identical

from iron import Array, Program
from iron.program import HostStep, optimize

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/architecture.md").read_text()
ADD = SumAndDifference()


@pytest.fixture(autouse=True)
def own_passes(monkeypatch):
    monkeypatch.setattr(optimize, "_added_passes", list(optimize._added_passes))


def kinds(program, *inputs):
    return "".join("h" if isinstance(step, HostStep) else "c" for step in program.plan(*inputs).steps)


def test_a_step_that_only_a_dead_step_reads_is_dead_too():
    program = Program(lambda x: (ADD(*ADD(x, x)), ADD(x, x))[1])
    assert kinds(program, words(16)) == "c"


def test_host_steps_on_constants_are_done_once():
    table, x = words(4, 32, seed=1), words(4, 16)
    program = Program(lambda x: ADD(x, Array(table)[:, 16:])[1])
    assert kinds(program, x) == "c"
    assert_identical(program(x), x - table[:, 16:])


def test_a_host_step_does_not_pass_one_that_it_depends_on():
    program = Program(lambda x: ADD(ADD(x, x)[0][:, 16:], x[:, :16])[1])
    x = words(4, 32)
    assert kinds(program, x) == "hchc"
    assert_identical(program(x), (2 * x + 1)[:, 16:] - x[:, :16])


def test_an_added_pass_runs_before_dead_steps_are_removed():
    seen = []
    optimize.add_pass(lambda plan: seen.append(len(plan.steps)) or plan)
    assert kinds(Program(lambda x: (ADD(x, x), ADD(x, x))[0]), words(16)) == "c"
    assert seen == [2]


def test_the_walk_in_the_manual_runs_as_it_is_told():
    scope = {}
    exec("".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S)), scope)
    assert np.array_equal(scope["y"], scope["x"])


def test_every_file_that_the_manual_names_is_there():
    names = set(re.findall(r"`([\w/]+/\w+\.py)`", PAGE))
    assert len(names) > 20
    assert [name for name in names if not ((ROOT / "iron" / name).exists() or (ROOT / name).exists())] == []
