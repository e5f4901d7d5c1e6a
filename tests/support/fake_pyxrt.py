"""A strict stand-in for pyxrt, with the signatures of XRT's src/python/pybind11/src/pyxrt.cpp.

Host and device memory are apart, and only `sync` copies between them. `sim` does the computing, from the
words of the instruction stream. What would crash a real process, or corrupt another,
goes into `Chip.violations`.
"""

import enum
import json
import os
import types
import weakref
from collections import Counter, deque
from pathlib import Path

import numpy as np
from support.fake_firmware import disassemble

from iron.backends.host import SimBackend
from iron.dataflow import Design, RuntimeSequence, Transfer, Wait

NAMES = {"npu1": "RyzenAI-npu1", "npu2": "NPU Strix"}
CONTEXTS = {"npu1": 6, "npu2": 16}
HEAP, HEAP_STEP = 64 << 20, 32 << 10
JUNK = 0xCD
SIM = SimBackend()

Direction = enum.Enum("xclBOSyncDirection", "XCL_BO_SYNC_BO_TO_DEVICE XCL_BO_SYNC_BO_FROM_DEVICE")
_STATES = "NEW QUEUED COMPLETED ERROR ABORT SUBMITTED TIMEOUT NORESPONSE SKERROR SKCRASHED"
State = enum.Enum("ert_cmd_state", [f"ERT_CMD_STATE_{name}" for name in _STATES.split()])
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
        self.outcomes = deque()  # of the next runs: a state's name, "refuse", "hang" or "interrupt"
        self.miscompiled = set()  # names of images
        self.ignored_sync = None  # a Direction

    def used(self, flags):
        step = HEAP_STEP if flags is Flags.cacheable else 4096
        return sum(-(-bo.size() // step) * step for bo in self.buffers if bo.flag is flags)

    def require(self, condition, violation):
        if not condition:
            self.violations.append(violation)

    def own(self, what):
        self.require(os.getpid() == self.pid, f"a forked child {what}")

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
        self.arguments, self.outcome, self.status = {}, None, State.ERT_CMD_STATE_NEW

    def __del__(self):
        self.chip.require(self.status is not State.ERT_CMD_STATE_SUBMITTED, "a run was destroyed in flight")

    def set_arg(self, index, value, /):
        expect((index, int), (value, int if index in (0, 2) else Bo))
        self.chip.require(index < 8, "more than five host buffers")
        self.arguments[index] = value if index in (0, 2) else weakref.ref(value)  # XRT takes only its address

    def start(self):
        chip = self.chip
        chip.own("started a run")
        self.outcome = chip.outcomes.popleft() if chip.outcomes else "COMPLETED"
        if self.outcome == "refuse" or self.context.broken:
            chip.counts["refusals"] += 1
            raise RuntimeError("DRM_IOCTL_AMDXDNA_EXEC_CMD IOCTL failed (err=2): No such file or directory")
        chip.counts["runs"] += 1
        self.status = State.ERT_CMD_STATE_SUBMITTED
        if self.outcome == "interrupt":
            self.outcome = "COMPLETED"
            raise KeyboardInterrupt

    def state(self):
        return self.status

    def wait(self, timeout_ms=0, /):
        expect((timeout_ms, int))
        self.chip.require(timeout_ms > 0, "a wait without a timeout")
        if self.outcome == "hang":
            return State.ERT_CMD_STATE_TIMEOUT
        if self.status is State.ERT_CMD_STATE_SUBMITTED:
            self.status = State[f"ERT_CMD_STATE_{self.outcome}"]
            if self.outcome == "COMPLETED":
                self._compute()
            else:
                self.context.broken = True
        return self.status

    def _compute(self):
        chip = self.chip
        values = (self.arguments[index] for index in range(len(self.arguments)))
        opcode, stream, length, *buffers = (value if isinstance(value, int) else value() for value in values)
        assert opcode == 3
        assert stream.flag is Flags.cacheable and stream.group == self.context.group
        assert all(bo.flag is Flags.host_only and bo.group == 0 for bo in buffers)
        xclbin = self.context.xclbin.content
        image = chip.images[xclbin["mlir"]]
        assert image.device.target == chip.target, "an image for another NPU"
        steps = list(_steps(image, stream.device[:length].view("<u4").tolist(), xclbin["pins"]))
        transfers = [step for step in steps if isinstance(step, Transfer)]
        assert all(step.end <= buffers[step.argument].size() for step in transfers), "DMA out of bounds"
        design = Design(image, RuntimeSequence(tuple(bo.size() for bo in buffers), tuple(steps)))
        SIM.simulate(design, [bo.device for bo in buffers])
        spoiled = {bo: np.zeros(bo.size(), bool) for bo in buffers} if image.name in chip.miscompiled else {}
        for step in (step for step in transfers if step.is_output):
            bo, span = buffers[step.argument], slice(step.offset, step.end)
            np.copyto(bo.device[span], bo.host[span], where=bo.dirty[span])  # cache lines never flushed
            if spoiled:
                spoiled[bo][span] = True
        for bo, where in spoiled.items():
            bo.device[where] ^= 0x44


def _steps(image, words, pins):
    fifos = {fifo.name: fifo for fifo in image.fifos}
    for kind, name, *fields in disassemble(words, image.device.target, image.device.columns, pins):
        yield (Wait if kind == "wait" else Transfer)(fifos[name], *fields)
