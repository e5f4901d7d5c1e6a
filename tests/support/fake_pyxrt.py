"""A strict stand-in for pyxrt, with the signatures of XRT's src/python/pybind11/src/pyxrt.cpp.

Host and device memory are apart, and only `sync` copies between them. `sim` does the computing, from the
words of the instruction stream. What would crash a real process, or corrupt another,
goes into `Chip.violations`.
"""

import ctypes
import enum
import json
import os
import time
import types
import weakref
from collections import Counter, deque
from pathlib import Path

import numpy as np
from support.fake_firmware import disassemble

from iron.backends.host import SimBackend
from iron.dataflow import Design, RuntimeSequence, Transfer, Wait
from iron.dataflow.query import transfers

NAMES = {"npu1": "RyzenAI-npu1", "npu2": "NPU Strix"}
CONTEXTS = {"npu1": 6, "npu2": 16}
HEAP, HEAP_STEP = 64 << 20, 32 << 10
JUNK = 0xCD
SLOW_MS = 200
SIM = SimBackend()

Direction = enum.Enum("xclBOSyncDirection", "XCL_BO_SYNC_BO_TO_DEVICE XCL_BO_SYNC_BO_FROM_DEVICE")
_STATES = "NEW QUEUED COMPLETED ERROR ABORT SUBMITTED TIMEOUT NORESPONSE SKERROR SKCRASHED"
State = enum.Enum("ert_cmd_state", [f"ERT_CMD_STATE_{name}" for name in _STATES.split()])
_COMPLETING = ("COMPLETED", "slow", "interrupt", "spoil")
Info = enum.Enum("xrt_info_device", "bdf name")
Flags = enum.Enum("flags", "normal cacheable device_only host_only p2p svm")


def expect(*pairs):
    """pybind11 converts nothing but what it is told to."""
    for value, kind in pairs:
        if not isinstance(value, kind):
            raise TypeError(f"incompatible function arguments: expected {kind}, got {value!r}")


class Chip:
    """The device and its driver. Tests set the faults, and read the counts."""

    def __init__(self, target, images):
        self.target, self.name, self.images = target, NAMES[target], images
        self.pid = os.getpid()
        self.contexts, self.buffers = weakref.WeakSet(), weakref.WeakSet()
        self.counts, self.violations = Counter(), []
        self.open_error = None
        self.foreign_contexts = 0
        self.memlock = float("inf")
        # What becomes of the next runs: a state's name, "refuse", "hang", "slow", "interrupt", or "spoil",
        # which completes with wrong results, or "late ERROR", which writes its results first. After those,
        # `fault` may choose one from each run's design.
        self.outcomes = deque()
        self.fault = lambda design: None
        self.miscompiled = set()  # names of images
        self.flags = {}  # For the image of the latest run, this has the unusual flags of each object file.
        self.ignored_sync = None  # a Direction

    def used(self, flags):
        step = HEAP_STEP if flags is Flags.cacheable else 4096
        return sum(-(-bo.size() // step) * step for bo in self.buffers if bo.flag is flags)

    def require(self, condition, violation):
        if not condition:
            self.violations.append(violation)

    def own(self, what):
        self.require(os.getpid() == self.pid, f"a forked child {what}")

    def decode(self, xclbin, instructions, arrays):
        """Return the design that these instructions run on this image."""
        image = self.images[xclbin["mlir"]]
        assert image.device.target == self.target, "an image for another NPU"
        self.flags = xclbin["flags"]
        steps = tuple(_steps(image, instructions.view("<u4").tolist(), xclbin["pins"]))
        design = Design(image, RuntimeSequence(tuple(array.size for array in arrays), steps))
        assert all(each.end <= arrays[each.argument].size for each in transfers(design.sequence)), (
            "DMA too far"
        )
        return design

    def next_outcome(self, design):
        outcome = self.outcomes.popleft() if self.outcomes else self.fault(design) or "COMPLETED"
        self.counts["refusals" if outcome == "refuse" else "runs"] += 1
        return "spoil" if outcome == "COMPLETED" and design.image.name in self.miscompiled else outcome

    def compute(self, design, arrays, outcome):
        if outcome in (*_COMPLETING, "late ERROR"):
            SIM.simulate(design, arrays)
        if outcome == "spoil":
            written = [np.zeros(array.size, bool) for array in arrays]
            for output in (each for each in transfers(design.sequence) if each.is_output):
                written[output.argument][output.offset : output.end] = True
            for array, where in zip(arrays, written, strict=True):
                array[where] ^= 0x44

    def module(self):
        pyxrt = types.ModuleType("pyxrt")
        pyxrt.device = type("device", (Device,), {"chip": self})
        pyxrt.xclbin, pyxrt.hw_context, pyxrt.kernel, pyxrt.bo, pyxrt.run = Xclbin, Context, Kernel, Bo, Run
        pyxrt.xclBOSyncDirection, pyxrt.ert_cmd_state, pyxrt.xrt_info_device = Direction, State, Info
        return pyxrt


class Device:
    def __init__(self, index):
        expect((index, int))
        self.chip.own("opened the device")
        if self.chip.open_error or index:
            raise RuntimeError(self.chip.open_error or "No such device")
        self.chip.counts["opens"] += 1
        self.xclbins = {}

    def get_info(self, key, /):
        expect((key, Info))
        return self.chip.name if key is Info.name else "0000:c5:00.1"

    def register_xclbin(self, xclbin):
        expect((xclbin, Xclbin))
        self.xclbins[xclbin.get_uuid()] = xclbin
        return xclbin.get_uuid()


class Xclbin:
    def __init__(self, path, /):
        expect((path, str))
        self.content = json.loads(Path(path).read_bytes())

    def get_uuid(self):
        return ("uuid", self.content["uuid"])


class Context:
    def __init__(self, device, uuid):
        expect((device, Device), (uuid, tuple))
        chip = device.chip
        if uuid not in device.xclbins:
            raise RuntimeError("No such xclbin is registered")
        if len(chip.contexts) + chip.foreign_contexts >= CONTEXTS[chip.target]:
            raise RuntimeError("DRM_IOCTL_AMDXDNA_CREATE_HWCTX IOCTL failed (err=-22): Invalid argument")
        chip.counts["contexts"] += 1
        self.chip, self.xclbin, self.group = chip, device.xclbins[uuid], chip.counts["contexts"] << 16 | 1
        self.broken = False
        chip.contexts.add(self)

    def __del__(self):
        if chip := getattr(self, "chip", None):
            chip.own("freed a context")
            chip.require(
                all(bo.group != self.group for bo in chip.buffers), "instructions outlived a context"
            )
            if chip.target == "npu1":
                for other in chip.contexts:
                    other.broken = True


class Kernel:
    def __init__(self, hw_context, name):
        expect((hw_context, Context), (name, str))
        if name != "MLIR_AIE":
            raise RuntimeError(f"No such kernel '{name}'")
        self.context = hw_context

    def group_id(self, index, /):
        return self.context.group if index == 1 else 0


class Bo:
    normal, cacheable, device_only, host_only, p2p, svm = Flags

    def __init__(self, device, size, flags, group):
        expect((device, Device), (size, int), (flags, Flags), (group, int))
        chip = device.chip
        if size <= 0 or flags not in (Flags.cacheable, Flags.host_only):
            raise RuntimeError("DRM_IOCTL_AMDXDNA_CREATE_BO IOCTL failed (err=-22): Invalid argument")
        if chip.used(flags) + size > (HEAP if flags is Flags.cacheable else chip.memlock):
            raise RuntimeError("mmap failed (err=-11): Resource temporarily unavailable")
        self.chip, self.flag, self.group, self.dirty = chip, flags, group, np.ones(size, bool)
        self.host, self.device = np.full(size, JUNK, np.uint8), np.full(size, JUNK ^ 0xFF, np.uint8)
        chip.counts[f"{flags.name} buffers"] += 1
        chip.buffers.add(self)

    def __del__(self):
        if chip := getattr(self, "chip", None):
            chip.own("freed a buffer")
            self.host[:] = JUNK  # a mapped view does not keep its buffer

    def size(self):
        return self.host.size

    def map(self):
        return memoryview(self.host)

    def sync(self, direction, size=None, offset=None, /):
        size, offset = (self.size(), 0) if size is None else (size, offset)
        expect((direction, Direction), (size, int), (offset, int))
        if size <= 0 or offset + size > self.size():
            raise RuntimeError("Invalid BO offset and size for sync'ing")
        span = slice(offset, offset + size)
        if direction is self.chip.ignored_sync and self.flag is Flags.host_only:
            return
        if direction is Direction.XCL_BO_SYNC_BO_FROM_DEVICE:
            self.host[span] = self.device[span]
            self.chip.counts["bytes fetched"] += size
            return
        self.device[span] = self.host[span]
        self.chip.counts[f"{self.flag.name} bytes sent"] += size
        self.dirty[span] = False


class Run:
    def __init__(self, kernel, /):
        expect((kernel, Kernel))
        self.context, self.chip = kernel.context, kernel.context.chip
        self.arguments, self.design, self.outcome = {}, None, None
        self.status, self.ends_at = State.ERT_CMD_STATE_NEW, None

    def __del__(self):
        self.chip.require(self.ends_at is None, "a run was destroyed in flight")

    def set_arg(self, index, value, /):
        expect((index, int), (value, int if index in (0, 2) else Bo))
        self.chip.require(index < 8, "more than five host buffers")
        self.arguments[index] = value if index in (0, 2) else weakref.ref(value)  # XRT takes only its address

    def start(self):
        chip, stream = self.chip, self.arguments[1]()
        chip.own("started a run")
        assert self.arguments[0] == 3
        assert stream.flag is Flags.cacheable and stream.group == self.context.group
        assert all(bo.flag is Flags.host_only and bo.group == 0 for bo in self._buffers())
        if self.context.broken:
            chip.outcomes.appendleft("refuse")
        arrays = [bo.device for bo in self._buffers()]
        self.design = chip.decode(self.context.xclbin.content, stream.device[: self.arguments[2]], arrays)
        del stream  # A traceback would keep this frame, which the real one has not.
        self.outcome = chip.next_outcome(self.design)
        if self.outcome == "refuse":
            raise RuntimeError("DRM_IOCTL_AMDXDNA_EXEC_CMD IOCTL failed (err=2): No such file or directory")
        self.ends_at = time.monotonic() + {"slow": SLOW_MS / 1000, "hang": float("inf")}.get(self.outcome, 0)
        if self.outcome == "interrupt":
            raise KeyboardInterrupt

    def state(self):
        """It stays NEW until the run ends."""
        if self.ends_at is not None and time.monotonic() >= self.ends_at:
            self.ends_at = None
            self._end()
        return self.status

    def wait(self, timeout_ms=0, /):
        """As the real one does, it holds the GIL, and raises if a signal comes or its time runs out."""
        expect((timeout_ms, int))
        self.chip.require(timeout_ms > 0, "a wait without a timeout")
        if self.ends_at is not None and (left := self.ends_at - time.monotonic()) > 0:
            ctypes.PyDLL(None).usleep(int(1e6 * min(left, timeout_ms / 1000)) + 1)
        if self.state() is State.ERT_CMD_STATE_NEW:
            raise RuntimeError("qds_device::wait() unexpected command state")
        return self.status

    def _buffers(self):
        return [self.arguments[index]() for index in range(3, len(self.arguments))]

    def _end(self):
        if self.outcome not in _COMPLETING:
            self.chip.compute(self.design, [bo.device for bo in self._buffers()], self.outcome)
            self.status, self.context.broken = State[f"ERT_CMD_STATE_{self.outcome.split()[-1]}"], True
            return
        self.status, buffers = State.ERT_CMD_STATE_COMPLETED, self._buffers()
        self.chip.compute(self.design, [bo.device for bo in buffers], self.outcome)
        for output in (each for each in transfers(self.design.sequence) if each.is_output):
            bo, span = buffers[output.argument], slice(output.offset, output.end)
            np.copyto(bo.device[span], bo.host[span], where=bo.dirty[span])  # cache lines never flushed


def _steps(image, words, pins):
    fifos = {fifo.name: fifo for fifo in image.fifos}
    for kind, name, *fields in disassemble(words, image.device.target, image.device.columns, pins):
        yield (Wait if kind == "wait" else Transfer)(fifos[name], *fields)
