"""The open device, and dispatches on it."""

import atexit
import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from iron import linux
from iron.backends.npu import DispatchError, RunError, hardware
from iron.backends.npu.contexts import DRIVER_CONTEXTS, Binary, Contexts
from iron.backends.npu.hardware import DRIVER_HEAP, Obstacle, import_pyxrt, install_xrt
from iron.backends.npu.memory import BufferPool, Residency, SharedBuffer, TenantSizes
from iron.dataflow.device import MAX_HOST_BUFFERS
from iron.errors import IronError

# The driver resets a job after 2 s, or an older one after 60 s. This only catches a driver that has not.
TIMEOUT_MS = 10_000

_WAIT_MS = 5  # This is Python's own interval between switches of threads.
_MOST_FAILURES = 8
_OPCODE = 3  # run an instruction stream
_FINAL_STATES = ("COMPLETED", "ERROR", "ABORT", "TIMEOUT", "NORESPONSE", "SKERROR", "SKCRASHED")
# What pybind11 makes of C++ exceptions, and OSError for our temporary file.
_XRT_ERRORS = (RuntimeError, ValueError, IndexError, MemoryError, OSError)
_FORKED = Obstacle(
    "the NPU was opened before this process was forked, and XRT cannot share it with a child",
    "start processes with multiprocessing's 'spawn' method",
)


def _never_free(thing: object) -> None:
    """Keep the object alive, even while the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


@contextmanager
def _attempt(what: str, advice: str, kind: type[DispatchError] = DispatchError) -> Iterator[None]:
    try:
        yield
    except IronError:
        raise
    except _XRT_ERRORS as error:
        raise kind(f"XRT could not {what}: {error}. {advice}") from error


class Runtime:
    """The open NPU. Calls take turns, since the NPU runs one of ours at a time anyway."""

    def __init__(self, pyxrt: Any, device: Any, name: str, target: str) -> None:
        self.name, self.target = name, target
        self.fingerprint = (name, *hardware.fingerprint())
        self._failures = 0  # So many dispatches have failed since the last one that completed.
        self.pid = os.getpid()
        self._pyxrt = pyxrt
        self._final = [getattr(pyxrt.ert_cmd_state, f"ERT_CMD_STATE_{state}") for state in _FINAL_STATES]
        self._contexts = Contexts(pyxrt, device, target)
        self._pool = BufferPool(pyxrt, device)
        self.homes = Residency(self._pool, self.turn)
        self._lock = threading.RLock()  # a host step may call an operator
        # XRT aborts the process if a run is destroyed in flight, so no local variable ever owns one.
        self._run: Any = None
        self._arguments: list[Any] = []
        self._in_flight = False
        self._deadline = 0.0

    @contextmanager
    def turn(self, what: str) -> Iterator[None]:
        """Take the device for any use of its buffers."""
        if os.getpid() != self.pid:
            raise DispatchError(f"cannot {what}: {_FORKED}.")
        with self._lock, _attempt(what, "Run `iron doctor`."):
            yield

    @contextmanager
    def call(
        self, name: str, sizes: Sequence[int], find_needs: Callable[[], Sequence[TenantSizes]]
    ) -> Iterator[list[SharedBuffer]]:
        """Lend buffers of these sizes to one call, and put its weights and Arrays on the device."""
        frames: list[SharedBuffer] = []

        def allocate() -> None:
            needs = find_needs()
            try:
                frames.extend(self._pool.borrow(kind, nbytes) for kind, nbytes in enumerate(sizes))
                self.homes.admit(*needs)
            except IronError:
                raise
            except _XRT_ERRORS as error:
                nbytes = sum(sizes) + sum(sum(group.values()) for group in needs)
                raise DispatchError(self._out_of_memory(name, nbytes, error)) from error

        with self._lock:
            try:
                self._twice(allocate, frames)
                yield frames
            except BaseException:
                for frame in frames:
                    frame.close()
                raise
            for kind, frame in enumerate(frames):
                self._pool.give_back(kind, frame)

    def dispatch(
        self, name: str, xclbin: Binary, stream: object, words: np.ndarray, buffers: Sequence[SharedBuffer]
    ) -> None:
        """Run instructions, within a `call`. `stream` identifies them, since their words vary by run."""
        if len(buffers) > MAX_HOST_BUFFERS:
            raise DispatchError(f"{name} needs {len(buffers)} buffers, but the NPU takes {MAX_HOST_BUFFERS}")
        try:
            self._twice(lambda: self._start(name, xclbin, stream, words, buffers), [])
            self._wait(name)
        except BaseException as error:
            if isinstance(error, RunError):
                self._failures += 1
            self._recover()
            raise
        self._failures = 0

    @property
    def is_working(self) -> bool:
        return not self._failures

    @property
    def seems_dead(self) -> bool:
        """Say whether so many dispatches in a row have failed that no one kernel can be the cause."""
        return self._failures >= _MOST_FAILURES

    def close(self) -> None:
        if os.getpid() == self.pid:
            with self._lock:
                self._recover()
                self.homes.close()

    def _twice(self, action: Callable[[], None], borrowed: list[SharedBuffer]) -> None:
        try:
            action()
        except DispatchError:
            # Nothing ran. What we hold may be what was lacking, or stale after a suspend.
            while borrowed:
                borrowed.pop().close()
            self._recover()
            action()

    def _start(
        self, name: str, xclbin: Binary, stream: object, words: np.ndarray, buffers: Sequence[SharedBuffer]
    ) -> None:
        with _attempt(
            f"load the image {name}",
            f"All programs share this NPU's {DRIVER_CONTEXTS[self.target]} hardware contexts; "
            "`xrt-smi examine --report aie-partitions` shows who holds them.",
        ):
            self._contexts.load(xclbin)
        try:
            instructions = self._contexts.instructions(xclbin, stream, words)
        except _XRT_ERRORS as error:
            raise DispatchError(self._out_of_memory(name, words.nbytes, error)) from error
        with _attempt(f"start {name}", "`sudo dmesg | grep -i xdna` has the driver's side.", RunError):
            self._run = self._pyxrt.run(self._contexts.kernel(xclbin))
            self._arguments = [_OPCODE, instructions.bo, words.nbytes, *(buffer.bo for buffer in buffers)]
            for index in range(len(self._arguments)):
                self._run.set_arg(index, self._arguments[index])
            try:
                self._in_flight = True
                self._deadline = time.monotonic() + TIMEOUT_MS / 1000
                self._run.start()
            except _XRT_ERRORS:
                self._in_flight = False
                raise

    def _wait(self, name: str) -> None:
        advice = "No result was returned. `sudo dmesg | grep -i xdna` has the driver's side."
        with _attempt(f"wait for {name}", advice, RunError):
            state = self._final_state()
        if state is None:
            self._failures += 2  # Such a run keeps its context for ever, so few can be afforded.
            raise RunError(f"{name} timed out on {self.name}: the driver never ended it. {advice}")
        states = self._pyxrt.ert_cmd_state
        if state != states.ERT_CMD_STATE_COMPLETED:
            outcome = "timed out" if state == states.ERT_CMD_STATE_TIMEOUT else "failed"
            raise RunError(f"{name} {outcome} on {self.name}, in state {state.name}. {advice}")
        self._in_flight, self._run, self._arguments = False, None, []

    def _final_state(self) -> Any:
        """Wait for the run to end, and return its state, or None if it has not ended by its deadline."""
        while True:
            # XRT raises, in the same words, when a signal comes and when its time runs out. The run goes on.
            with suppress(RuntimeError):
                self._run.wait(_WAIT_MS)
            if (state := self._run.state()) in self._final:
                return state
            if time.monotonic() > self._deadline:
                return None
            time.sleep(0)  # pyxrt holds the GIL while it waits, so other threads get their turn here.

    def _recover(self) -> None:
        """Start afresh, since a core that stopped in mid-round would spoil the next run. Weights stay."""
        if self._in_flight and not self._settles():
            _never_free((self._run, self._arguments))  # The NPU may yet write to these buffers,
            self.homes.evict_arrays()  # so no Array may stay in them.
        self._in_flight, self._run, self._arguments = False, None, []
        self._contexts.close()
        self._pool.close()

    def _settles(self) -> bool:
        with suppress(*_XRT_ERRORS):
            return self._final_state() is not None
        return False

    def _out_of_memory(self, name: str, nbytes: int, error: Exception) -> str:
        message = (
            f"XRT could not set up {nbytes:,} bytes of buffers for {name}, "
            f"beside {self.homes.nbytes:,} bytes of weights and Arrays: {error}."
        )
        if (limit := linux.memlock_limit()) is None:
            return message
        return f"{message} The memlock limit is {limit:,} bytes. To lift it, {linux.MEMLOCK_FIX}."


_runtime: Runtime | None = None
_opening = threading.Lock()


def open_runtime() -> Runtime | Obstacle:
    """The process opens the device once and keeps it. A failure is tried again the next time."""
    global _runtime
    with _opening:
        if _runtime is None:
            if isinstance(opened := _open(), Obstacle):
                return opened
            _runtime = opened
        return _runtime if _runtime.pid == os.getpid() else _FORKED


def release_device() -> None:
    """Give back all contexts and locked memory. Arrays return to the host."""
    if _runtime is not None:
        _runtime.close()


def require_device(target: str | None) -> Runtime:
    """Return the open NPU, which must be `target` if that is given."""
    if isinstance(runtime := open_runtime(), Obstacle):
        raise DispatchError(f"the NPU cannot be used: {runtime}.")
    if target not in (None, runtime.target):
        # The hardware would not refuse the image. It may just return zeros.
        raise DispatchError(
            f"the NPU cannot be used: the target is {target}, but {runtime.name} is an {runtime.target}. "
            "To fix it, leave the target out."
        )
    return runtime


def _open() -> Runtime | Obstacle:
    npu = hardware.find_npu()
    if npu and (obstacle := hardware.driver_obstacle(npu) or hardware.permission_obstacle(npu)):
        return obstacle
    # XRT has the last word, since a container may hide the PCI bus.
    opened = _open_with_xrt()
    if npu is None and isinstance(opened, Obstacle):
        return Obstacle(
            f"no Ryzen AI NPU is on the PCI bus, and {opened.cause}",
            "enable the NPU in the BIOS if this machine has one, or else use the cpu back end",
        )
    return opened


def _open_with_xrt() -> Runtime | Obstacle:
    if isinstance(pyxrt := import_pyxrt(), Obstacle):
        return pyxrt
    if not hasattr(pyxrt, "hw_context"):
        return Obstacle("this pyxrt is too old for an NPU: it has no hw_context", install_xrt())
    try:
        device = pyxrt.device(0)
        name = device.get_info(pyxrt.xrt_info_device.name)
    except _XRT_ERRORS as error:
        fix = f"see that `xrt-smi examine` lists the NPU; if it does not, {install_xrt()}"
        if (limit := linux.memlock_limit()) is not None and limit <= DRIVER_HEAP:
            cause = f"XRT cannot open the device ({error}), as the memlock limit is only {limit >> 20} MiB"
            return Obstacle(cause, linux.MEMLOCK_FIX)
        return Obstacle(f"XRT cannot open the device ({error})", fix)
    if (target := hardware.target_named(name)) is None:
        return Obstacle(f"the device {name!r} is neither an npu1 nor an npu2", "use the cpu back end")
    return Runtime(pyxrt, device, name, target)


def _after_fork() -> None:
    """The child shares the parent's file descriptor: freeing XRT's objects would free the parent's."""
    global _opening
    _opening = threading.Lock()
    _never_free(_runtime)


atexit.register(release_device)
os.register_at_fork(after_in_child=_after_fork)
