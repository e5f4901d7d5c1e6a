"""A mock of the amdxdna kernel driver, beneath the real pyxrt, XRT and xdna shim.

It is a pytest plugin, for a process into which mock_driver.c is preloaded. There `Machine.plug_in` gives the
real pyxrt, and the `Chip` still holds the faults and the counts. The structs are those of Linux's
include/uapi/drm/amdxdna_accel.h. Its caches are coherent, so only the stand-in pyxrt shows a missing sync.
"""

import atexit
import ctypes
import errno
import importlib
import itertools
import json
import mmap
import os
import struct
import threading
import traceback
from ctypes import c_uint32, c_uint64
from dataclasses import dataclass

import numpy as np
from support import fake_machine
from support.fake_pyxrt import CONTEXTS, HEAP_STEP, SLOW_MS, Chip, Flags

_C = ctypes.CDLL(None)
_MEMORY_BYTES = 16 << 30
_HEAP_ADDRESS = 0x4000000  # as the NPU sees it
_SHARED, _HEAP, _IN_HEAP, _COMMAND = 1, 2, 3, 4  # the types of buffer
_NONE = (1 << 64) - 1
_STATES = {"COMPLETED": 4, "ERROR": 5, "ABORT": 6, "TIMEOUT": 8}


def _struct(wide, narrow, wide_again=""):
    kinds = ((wide, c_uint64), (narrow, c_uint32), (wide_again, c_uint64))
    fields = [(name, kind) for names, kind in kinds for name in names.split()]
    return type("Block", (ctypes.Structure,), {"_fields_": fields}).from_address


_handle = _struct("", "handle")
_create_context = _struct("ext flags qos", "queue log max_opc tiles memory doorbell handle syncobj")
_configure_context = _struct("", "handle kind", "value")
_create_buffer = _struct("flags address size", "type handle")
_describe_buffer = _struct("ext flags", "handle pad", "map_offset address device_address")
_execute = _struct("ext flags", "context type", "command arguments counts sequence")
_get_info = _struct("", "kind size", "buffer")


@dataclass(eq=False)
class _Buffer:
    type: int
    offset: int  # in the memory file
    nbytes: int

    @property
    def flag(self):
        return {_SHARED: Flags.host_only, _IN_HEAP: Flags.cacheable}.get(self.type)

    def size(self):
        return self.nbytes


class _Context:
    pdi = None


class Driver:
    """XRT opens the device once in a process, so one driver serves each test's chip in turn."""

    def __init__(self):
        self.chip, self.heap, self.buffers, self.contexts = None, None, {}, {}
        self._handles, self._top = itertools.count(1), mmap.PAGESIZE
        self._file = os.memfd_create("accel")
        os.ftruncate(self._file, _MEMORY_BYTES)
        self._memory = np.frombuffer(mmap.mmap(self._file, _MEMORY_BYTES), np.uint8)
        self._calls = {
            0x09: self._close_buffer,
            0x40: self._create_context,
            0x41: self._destroy_context,
            0x42: self._configure_context,
            0x43: self._create_buffer,
            0x44: self._describe_buffer,
            0x45: lambda _: None,  # sync a buffer
            0x46: self._execute,
            0x47: self._get_info,
            0xC0: lambda _: None,  # destroy a sync object
        }
        self._callback = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_uint, ctypes.c_void_p)(self._ioctl)
        ctypes.c_int.in_dll(_C, "mock_memory").value = self._file
        hook = ctypes.c_void_p.in_dll(_C, "mock_ioctl")
        hook.value = ctypes.cast(self._callback, ctypes.c_void_p).value
        atexit.register(setattr, hook, "value", None)

    def _ioctl(self, number, block):
        try:
            return (self._calls[number](block) or 0) if number in self._calls else errno.EOPNOTSUPP
        except Exception:
            self.chip.violations.append(traceback.format_exc())
            return errno.EIO

    def _create_context(self, block):
        if len(self.chip.contexts) + self.chip.foreign_contexts >= CONTEXTS[self.chip.target]:
            return errno.EINVAL
        request = _create_context(block)
        request.handle = request.syncobj = next(self._handles)
        self.contexts[request.handle] = _Context()
        self.chip.contexts.add(self.contexts[request.handle])
        self.chip.counts["contexts"] += 1

    def _destroy_context(self, block):
        del self.contexts[_handle(block).handle]

    def _configure_context(self, block):
        request = _configure_context(block)
        if request.kind == 0:  # After a count comes the handle of the buffer that holds the image.
            pdi = self._bytes(self.buffers[_handle(request.value + 8).handle]).tobytes()
            self.contexts[request.handle].pdi = json.loads(pdi.partition(b"\0")[0])

    def _create_buffer(self, block):
        request = _create_buffer(block)
        step = HEAP_STEP if request.type == _IN_HEAP else mmap.PAGESIZE
        nbytes = -(-request.size // step) * step
        if not nbytes:
            return errno.EINVAL
        if request.type == _IN_HEAP:
            offset = self._room_in_the_heap(nbytes)
            if offset + nbytes > self.heap.offset + self.heap.nbytes:
                return errno.ENOSPC
        else:
            offset, self._top = self._top, self._top + nbytes
        buffer = _Buffer(request.type, offset, nbytes)
        request.handle = next(self._handles)
        self.buffers[request.handle] = buffer
        if request.type == _HEAP:
            self.heap = buffer
        if buffer.flag:
            self.chip.buffers.add(buffer)
        is_over = request.type == _SHARED and self.chip.used(Flags.host_only) > self.chip.memlock
        ctypes.c_int.in_dll(_C, "mock_refuses_maps").value = is_over

    def _room_in_the_heap(self, nbytes):
        offset = self.heap.offset
        for start, size in sorted((b.offset, b.nbytes) for b in self.buffers.values() if b.type == _IN_HEAP):
            if start >= offset + nbytes:
                break
            offset = start + size
        return offset

    def _describe_buffer(self, block):
        request = _describe_buffer(block)
        buffer = self.buffers[request.handle]
        request.map_offset = _NONE if buffer.type == _IN_HEAP else buffer.offset
        request.address, request.device_address = 0, _NONE
        if buffer.type in (_HEAP, _IN_HEAP):
            request.device_address = _HEAP_ADDRESS + buffer.offset - self.heap.offset

    def _close_buffer(self, block):
        del self.buffers[_handle(block).handle]

    def _get_info(self, block):
        request = _get_info(block)
        ctypes.memset(request.buffer, 0, request.size)
        if request.kind == 1:  # The columns and rows, and then the count and first row of each kind of tile.
            shape = struct.pack("<4x2H8x2H12x2H12x2H", 8, 6, 4, 2, 1, 1, 1, 0)
            ctypes.memmove(request.buffer, shape, len(shape))

    def _execute(self, block):
        request = _execute(block)
        packet = self._bytes(self.buffers[request.command])
        _, _, opcode, address, nbytes, *pointers = struct.unpack_from("<IIQQI5Q", packet)
        assert opcode == 3
        start = self.heap.offset + address - _HEAP_ADDRESS
        handles = (c_uint32 * (request.counts >> 32)).from_address(request.arguments)
        named = [self.buffers[handle] for handle in handles if self.buffers[handle].type == _SHARED]
        arrays = [self._mapped_at(pointer, named) for pointer in pointers[: len(named)]]
        design = self.chip.decode(self.contexts[request.context].pdi, self._memory[start:][:nbytes], arrays)
        outcome = self.chip.next_outcome(design)
        if outcome == "refuse":
            return errno.ENOENT
        self.chip.compute(design, arrays, outcome)
        header = packet[:4].view(np.uint32)
        ctypes.c_void_p.in_dll(_C, "mock_packet").value = header.ctypes.data
        if outcome == "slow":
            later = ctypes.c_void_p(header.ctypes.data), SLOW_MS
            threading.Thread(target=_C.mock_complete_later, args=later).start()
        elif outcome != "hang":
            header[0] = int(header[0]) & ~15 | _STATES.get(outcome, _STATES["COMPLETED"])

    def _bytes(self, buffer):
        return self._memory[buffer.offset :][: buffer.nbytes]

    def _mapped_at(self, pointer, buffers):
        """A packet names a buffer by where XRT mapped it, so find which part of the file is mapped there."""
        with open("/proc/self/maps") as maps:
            for addresses, _, offset, *_ in map(str.split, maps):
                start, stop = (int(address, 16) for address in addresses.split("-"))
                if start <= pointer < stop:
                    (buffer,) = (each for each in buffers if each.offset == int(offset, 16) + pointer - start)
                    return self._bytes(buffer)
        raise LookupError(f"nothing is mapped at {pointer:#x}")


def pytest_configure():
    driver, pyxrt = Driver(), importlib.import_module("pyxrt")

    class MockedChip(Chip):
        def module(self):
            driver.chip = self
            return pyxrt

    plug_in = fake_machine.Machine.plug_in

    def plug_in_beneath_xrt(machine, target):
        (ctypes.c_char * 4096).in_dll(_C, "mock_root").value = os.fsencode(machine.root)
        return plug_in(machine, target)

    fake_machine.Chip, fake_machine.Machine.plug_in = MockedChip, plug_in_beneath_xrt
