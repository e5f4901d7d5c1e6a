"""Options and fixtures for the whole suite."""

import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

# Before NumPy and torch load. Their idle threads spin, and take the cores of the other workers.
for variable in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

# A background job ignores Ctrl-C, and so would the processes that tests start and then interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

pytest_plugins = ["support.sweeps", "support.tiers"]


def pytest_addoption(parser):
    parser.addoption(
        "--backend", choices=["cpu", "sim", "npu"], help="run on this back end (default: cpu and sim)"
    )


def pytest_configure(config):
    chosen = config.getoption("--backend")
    if chosen == "npu":
        from iron import IronError
        from iron.backends import get_backend

        try:
            get_backend("npu")
        except IronError as error:
            raise pytest.UsageError(f"--backend npu: {error}") from None
    # Tests that name no back end take this one.
    os.environ["IRON_BACKEND"] = chosen or "cpu"


def pytest_collection_finish():
    gc.freeze()  # or every collection would walk through all of torch


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("--backend")
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", [chosen] if chosen else ["cpu", "sim"])
    if "target" in metafunc.fixturenames:
        from iron.backends import default_target

        metafunc.parametrize("target", [default_target()] if chosen == "npu" else ["npu1", "npu2"])


@pytest.fixture
def on(backend, target):
    """The keywords that place an operator: every back end and target under test."""
    return {"backend": backend, "target": target}


@pytest.fixture(scope="session")
def smollm(request):
    """The folder of a small real model, downloaded if need be."""
    from iron import load_weights
    from iron.errors import CheckpointError

    if request.config.getoption("--backend") == "sim":
        pytest.skip("a real model is too slow on sim")
    try:
        return load_weights("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    except CheckpointError as error:
        if "the Hub did not supply it" not in str(error):
            raise
        pytest.skip("SmolLM2 cannot be downloaded here")
