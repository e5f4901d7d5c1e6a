"""A whole model on a faulty laptop: the right answer, and one warning."""

import json
import warnings

import numpy as np
import pytest
from click.testing import CliRunner
from support import decoders
from support.fake_pyxrt import CONTEXTS

import iron.llm
from iron.cli import main
from iron.dataflow.query import calls, transfers
from iron.errors import IronWarning
from iron.operators import GLU, RMSNorm
from iron.program import Program, verify

pytestmark = pytest.mark.extensive
MODEL, PROMPT = "llama-iq4_xs", list(range(3, 20))


def load(backend):
    return iron.llm.load(decoders.locate(MODEL), backend=backend, context=64)


@pytest.fixture(scope="module")
def expected():
    state = load("cpu").new_state()
    return np.array([state.feed_prompt(PROMPT), state.feed([5])])


def converse(model, expected, between=lambda: None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", IronWarning)
        state = model.new_state()
        first = state.feed_prompt(PROMPT)
        between()
        decoders.assert_close(np.array([first, state.feed([5])]), expected)
    return [str(each.message) for each in caught]


def whole_token(model):
    """Tell the dispatch of a whole token from any trial, by the number of its transfers."""
    (forward,) = model.new_state().passes([0], len(PROMPT))
    (design,) = forward.program.designs(*forward.inputs)
    return lambda other: len(list(transfers(other.sequence))) == len(list(transfers(design.sequence)))


def test_a_sound_model_passes_step_by_step_too(chip, expected, monkeypatch):
    monkeypatch.setattr(verify, "WHOLE_LIMIT", -1)
    model = load("auto")
    assert not converse(model, expected) and model.backend == "npu"


def test_a_fault_only_at_the_models_size_and_then_a_lost_device(chip, expected):
    model = load("auto")
    is_whole = whole_token(model)
    chip.fault = lambda design: "spoil" if is_whole(design) else None
    (warning,) = converse(model, expected)
    assert "a dispatch for each layer" in warning and model.backend == "npu"

    def lose_the_device():
        chip.outcomes.append("ERROR")
        chip.foreign_contexts = CONTEXTS["npu2"]

    (warning,) = converse(model, expected, between=lose_the_device)
    assert warning.startswith("running on cpu") and model.backend == "cpu"


@pytest.mark.parametrize(("file", "operator"), [("softmax.cc", "Attention"), ("glu.cc", "GLU")])
def test_one_operator_runs_on_cpu_in_the_middle_of_a_model(machine, chip, expected, file, operator):
    machine.tools.break_kernel(file)
    model = load("auto")
    (warning,) = converse(model, expected)
    assert warning.startswith(f"running {operator} on cpu") and model.backend == "npu"


@pytest.mark.parametrize("fault", ["fail object", "TIMEOUT"])
def test_the_command_answers_though_nothing_works(machine, chip, fault):
    def generate(backend):
        words = [str(decoders.locate(MODEL)), "Hello", "-n", "3", "--temperature", "0", "--context", "64"]
        return CliRunner().invoke(main, ["generate", *words, "--backend", backend])

    machine.tools.sabotage(fault)
    chip.fault = lambda design: "TIMEOUT"
    done = generate("auto")
    assert (done.exit_code, done.stdout) == (0, generate("cpu").stdout)
    assert done.stderr.count("Warning:") == 1 and "backend: cpu" in done.stderr


def test_a_joined_unit_is_split_by_its_real_sizes(machine, chip):
    norm, glu = RMSNorm(backend="npu"), GLU(backend="npu")
    x, weight = norm.example((4, 256))
    program = Program(lambda x: glu(norm(x, weight), x))
    (design,) = program.designs(x)
    kernels = {call.kernel.name for call in calls(design.image)}
    size = 16384 // len(kernels) + 1
    machine.tools.size_kernels(size, size)
    with pytest.warns(IronWarning, match="bytes of program memory"):
        y = program(x)
    assert glu.check(y, norm(x, weight), x).ok
    assert {design.image.name for design in program.all_designs(x)} == {"rows+rows"}


def test_the_report_has_sizes_and_times_and_no_private_path(machine, chip, tmp_path):
    machine.tools.size_kernels(100, 100)
    machine.tools.break_kernel("glu.cc", "-O1")
    file = tmp_path / "report.json"
    words = ["doctor", str(decoders.locate(MODEL)), "--context", "8", "--report", str(file)]
    done = CliRunner().invoke(main, words)
    assert "Compiling kernels for the NPU" in done.stderr and file.exists(), done.output
    text = file.read_text()
    assert not any(str(path) in text for path in (tmp_path, decoders.root(), iron.__path__[0], "site "))
    report = json.loads(text)
    assert "glu.cc is compiled with other flags" in [each["what"] for each in report["given_up"]]
    cores = [core for image in report["model"]["images"] for core in image["cores"] or ()]
    assert cores and all(core["program"] >= 100 for core in cores)
    steps = report["model"]["passes"][-1]
    assert {"Attention", "GLU"} < {step["operator"] for step in steps}
    assert all(step["measured_seconds"] > 0 and step["modelled_seconds"] > 0 for step in steps)
