"""A pytest plugin that runs the suite on the fake chip: `pytest -p support.fake_laptop --backend npu`."""

import sys
import tempfile
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest
from support.fake_machine import Machine

from iron.backends import cache


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    folder, patch = tempfile.TemporaryDirectory(), pytest.MonkeyPatch()
    machine = Machine(Path(folder.name), patch)
    machine.install_toolchain()
    machine.plug_in("npu2")
    sys.modules["pyxrt"].__spec__ = ModuleSpec("pyxrt", None)  # tests look for it when they are collected
    for cleanup in (folder.cleanup, patch.undo, machine.restart):
        config.add_cleanup(cleanup)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.line(f"xclbins: {sum(entry.kind == 'npu-xclbin' for entry in cache.entries())}")
