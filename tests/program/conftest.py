import pytest
from support.fake_machine import machine as machine

PLACES = ["cpu", "sim npu1", "sim npu2", "chip npu1", "chip npu2"]


@pytest.fixture(params=PLACES)
def anywhere(request):
    """The keywords that place an operator on each back end, the NPU being the stand-in."""
    backend, _, target = request.param.partition(" ")
    if backend == "chip":
        fake = request.getfixturevalue("machine")
        fake.install_toolchain()
        fake.plug_in(target)
    return {"backend": "npu" if backend == "chip" else backend, "target": target or "npu2"}


@pytest.fixture
def chip(machine):
    machine.install_toolchain()
    return machine.plug_in("npu2")
