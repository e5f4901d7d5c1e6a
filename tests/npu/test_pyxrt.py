"""What the runtime assumes of pyxrt. This runs on the real one too, so the stand-in must agree with it."""

import signal
import sys
import threading
import time

import numpy as np
import pytest
from support.fake_jobs import sums
from support.fake_pyxrt import CONTEXTS
from support.host_designs import OBJECT

from iron.backends.npu import build
from iron.dataflow import encode

pytestmark = pytest.mark.xrt


class Loaded:
    """An image in a context, and one run of it, by pyxrt's own calls."""

    def __init__(self):
        self.pyxrt = pyxrt = sys.modules["pyxrt"]
        self.device = pyxrt.device(0)
        self.xclbin = pyxrt.xclbin(str(build.build_image(sums().image).folder / build.XCLBIN))
        self.device.register_xclbin(self.xclbin)
        self.kernel = pyxrt.kernel(self.new_context(), "MLIR_AIE")
        words = encode(sums())
        self.instructions = pyxrt.bo(self.device, len(words), pyxrt.bo.cacheable, self.kernel.group_id(1))
        np.frombuffer(self.instructions.map(), np.uint8)[:] = list(words)
        self.instructions.sync(pyxrt.xclBOSyncDirection.XCL_BO_SYNC_BO_TO_DEVICE, len(words), 0)
        self.buffers = [self.new_buffer(OBJECT) for _ in range(4)]
        self.run = pyxrt.run(self.kernel)
        for index, value in enumerate([3, self.instructions, len(words), *self.buffers]):
            self.run.set_arg(index, value)

    def new_context(self):
        return self.pyxrt.hw_context(self.device, self.xclbin.get_uuid())

    def new_buffer(self, nbytes):
        return self.pyxrt.bo(self.device, nbytes, self.pyxrt.bo.host_only, 0)

    def close(self):
        self.run = self.instructions = self.kernel = None


@pytest.fixture
def loaded(chip):
    made = Loaded()
    yield made
    made.close()


def wait_until_done(run):
    while run.state().name != "ERT_CMD_STATE_COMPLETED":
        time.sleep(0.01)


@pytest.mark.parametrize("outcome", ["COMPLETED", "ERROR", "ABORT", "TIMEOUT"])
def test_wait_returns_the_state_that_the_driver_gives(chip, loaded, outcome):
    chip.outcomes.append(outcome)
    loaded.run.start()
    assert loaded.run.wait(1000).name == loaded.run.state().name == f"ERT_CMD_STATE_{outcome}"


def test_wait_raises_when_its_own_time_runs_out_and_the_run_goes_on(chip, loaded):
    chip.outcomes.append("slow")
    loaded.run.start()
    with pytest.raises(RuntimeError, match="unexpected command state"):
        loaded.run.wait(1)
    assert loaded.run.state().name == "ERT_CMD_STATE_NEW"
    wait_until_done(loaded.run)


def test_a_signal_makes_wait_raise_in_the_same_words(chip, loaded):
    chip.outcomes.append("slow")
    previous = signal.signal(signal.SIGALRM, lambda *_: None)
    try:
        loaded.run.start()
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        with pytest.raises(RuntimeError, match="unexpected command state"):
            loaded.run.wait(60_000)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    wait_until_done(loaded.run)


def test_wait_holds_the_gil(chip, loaded):
    ticks, stop = [], threading.Event()

    def tick():
        while not stop.wait(0.001):
            ticks.append(time.monotonic())

    chip.outcomes.append("slow")
    thread = threading.Thread(target=tick)
    thread.start()
    loaded.run.start()
    began = time.monotonic()
    loaded.run.wait(60_000)
    ended = time.monotonic()
    stop.set()
    thread.join()
    assert max(np.diff([began, *(t for t in ticks if began < t < ended), ended])) > (ended - began) / 2


def test_what_is_refused_raises_runtime_error(chip, loaded):
    chip.outcomes.append("refuse")
    with pytest.raises(RuntimeError, match="EXEC_CMD"):
        loaded.run.start()
    with pytest.raises(RuntimeError):
        loaded.new_buffer(0)
    with pytest.raises(RuntimeError, match="offset and size"):
        loaded.buffers[0].sync(loaded.pyxrt.xclBOSyncDirection.XCL_BO_SYNC_BO_TO_DEVICE, 8192, 0)
    chip.memlock = 1 << 20
    with pytest.raises(RuntimeError, match="Resource temporarily unavailable"):
        loaded.new_buffer(2 << 20)
    chip.foreign_contexts = CONTEXTS["npu2"]
    with pytest.raises(RuntimeError, match="CREATE_HWCTX"):
        loaded.new_context()
