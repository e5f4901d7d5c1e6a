import pytest
from support.fake_machine import Machine


@pytest.fixture
def machine(tmp_path):
    """With no NPU and no toolchain, whatever the real one has."""
    with pytest.MonkeyPatch.context() as patch:
        made = Machine(tmp_path / "machine", patch)
        yield made
        made.restart()
    assert not (made.chip and made.chip.violations)


@pytest.fixture
def tools(machine):
    return machine.install_toolchain()


@pytest.fixture
def chip(machine, tools):
    return machine.plug_in("npu2")
