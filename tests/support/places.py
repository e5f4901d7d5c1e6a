"""Fixtures that put operators on each back end, the NPU being the stand-in."""

import pytest

PLACES = ["cpu", "sim npu1", "sim npu2", "chip npu1", "chip npu2"]


@pytest.fixture(params=PLACES)
def anywhere(request):
    """The keywords of an operator."""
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
