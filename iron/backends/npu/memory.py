"""Buffers that the host and the NPU share. Their caches are not coherent, so every hand-over is a sync."""

import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from iron.backends.base import HostBuffer, Resident
from iron.tensors import as_bytes

_GRANULE = 1 << 16  # of the pooled buffers, so that they seldom grow


class SharedBuffer:
    """An XRT buffer object. No view of it is ever kept, since a view does not keep it alive."""

    def __init__(self, pyxrt: Any, device: Any, nbytes: int, flags: Any, group: int) -> None:
        self.nbytes = nbytes
        self.bo = pyxrt.bo(device, nbytes, flags, group)
        self._directions = pyxrt.xclBOSyncDirection

    def close(self) -> None:
        """Free it now, whichever traceback still refers to this object."""
        self.bo = None

    def fill(self, data: np.ndarray, nbytes: int) -> None:
        """`data`, then zeros up to `nbytes`."""
        self._view()[: data.size] = data
        self._view()[data.size : nbytes] = 0
        self.flush(nbytes)

    def flush(self, nbytes: int) -> None:
        self.bo.sync(self._directions.XCL_BO_SYNC_BO_TO_DEVICE, nbytes, 0)

    def read(self, into: np.ndarray) -> None:
        if into.size:
            self.bo.sync(self._directions.XCL_BO_SYNC_BO_FROM_DEVICE, into.size, 0)
            into[:] = self._view()[: into.size]

    def _view(self) -> np.ndarray:
        return np.frombuffer(self.bo.map(), np.uint8)


class Memory:
    """The data buffers. They belong to the device and not to a context, so every image can use them.

    Dispatches take turns, so the pool is one buffer for each argument, which grows to the largest seen.
    """

    def __init__(self, pyxrt: Any, device: Any) -> None:
        self._pyxrt, self._device = pyxrt, device
        self._pool: dict[int, SharedBuffer] = {}
        self._residents: dict[int, SharedBuffer] = {}
        self._pid = os.getpid()

    @property
    def resident_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in list(self._residents.values()))

    def stage(
        self, buffers: Sequence[HostBuffer], sizes: Sequence[int], write_only: frozenset[int]
    ) -> list[SharedBuffer]:
        staged = []
        for index, (buffer, nbytes) in enumerate(zip(buffers, sizes, strict=True)):
            if isinstance(buffer, Resident):
                staged.append(self._resident(buffer, nbytes))
                continue
            staged.append(self._pooled(index, nbytes))
            if index in write_only:
                staged[-1].flush(nbytes)  # or a dirty cache line could later land on the result
            else:
                staged[-1].fill(as_bytes(buffer), nbytes)
        return staged

    def drop_pool(self) -> None:
        while self._pool:
            self._pool.popitem()[1].close()

    def close(self) -> None:
        self.drop_pool()
        for key in list(self._residents):
            self._release(key)

    def _allocate(self, nbytes: int) -> SharedBuffer:
        return SharedBuffer(self._pyxrt, self._device, nbytes, self._pyxrt.bo.host_only, 0)

    def _pooled(self, index: int, nbytes: int) -> SharedBuffer:
        if index in self._pool and self._pool[index].nbytes < nbytes:
            self._pool.pop(index).close()
        if index not in self._pool:
            self._pool[index] = self._allocate(-(-nbytes // _GRANULE) * _GRANULE)
        return self._pool[index]

    def _resident(self, resident: Resident, nbytes: int) -> SharedBuffer:
        key = id(resident)
        if key in self._residents and self._residents[key].nbytes >= nbytes:
            return self._residents[key]
        self._release(key)
        buffer = self._allocate(nbytes)
        buffer.fill(as_bytes(resident.data), nbytes)
        weakref.finalize(resident, self._release, key).atexit = False
        self._residents[key] = buffer
        return buffer

    def _release(self, key: int) -> None:
        # The collector may call this at any moment, so it takes no lock. A forked child frees nothing.
        if os.getpid() == self._pid and (buffer := self._residents.pop(key, None)):
            buffer.close()
