import json

import pytest
from click.testing import CliRunner
from support.fake_machine import Machine

from iron.cli import main


@pytest.fixture
def iron():
    """Runs the command, and checks its exit status. An exception that it does not handle fails the test."""

    def run(*words, status=0):
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in words else result

    return run


@pytest.fixture
def machine(tmp_path):
    """With no NPU, no toolchain and an empty cache, whatever the real one has."""
    with pytest.MonkeyPatch.context() as patch:
        made = Machine(tmp_path / "machine", patch)
        yield made
        made.restart()
