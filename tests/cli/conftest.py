import json

import pytest
from click.testing import CliRunner
from support.fake_machine import machine as machine

from iron.cli import main


@pytest.fixture
def iron():
    """Runs the command, and checks its exit status. An exception that it does not handle fails the test."""

    def run(*words, status=0):
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in words else result

    return run
