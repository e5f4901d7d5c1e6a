import pytest
from support.fake_machine import machine as machine


@pytest.fixture
def tools(machine):
    return machine.install_toolchain()


@pytest.fixture
def chip(machine, tools):
    return machine.plug_in("npu2")
