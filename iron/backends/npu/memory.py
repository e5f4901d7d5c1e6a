"""Buffers that the host and the NPU share. Their caches are not coherent, so every hand-over is a sync."""

from typing import Any

import numpy as np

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

    def put(self, offset: int, data: np.ndarray, nbytes: int = 0) -> None:
        """`data`, then zeros up to `nbytes`. The NPU sees them after a flush."""
        self._view()[offset : offset + data.size] = data
        self._view()[offset + data.size : offset + nbytes] = 0

    def flush(self, offset: int, nbytes: int) -> None:
        if nbytes:
            self.bo.sync(self._directions.XCL_BO_SYNC_BO_TO_DEVICE, nbytes, offset)

    def write(self, offset: int, data: np.ndarray, nbytes: int = 0) -> None:
        self.put(offset, data, nbytes)
        self.flush(offset, max(data.size, nbytes))

    def read(self, offset: int, into: np.ndarray) -> None:
        if into.size:
            self.bo.sync(self._directions.XCL_BO_SYNC_BO_FROM_DEVICE, into.size, offset)
            into[:] = self._view()[offset : offset + into.size]

    def _view(self) -> np.ndarray:
        return np.frombuffer(self.bo.map(), np.uint8)


class Pool:
    """The buffers of one call. They belong to the device and not to a context, so every image can use them.

    Calls take turns, so there is one spare of each kind, which grows to the largest seen.
    """

    def __init__(self, pyxrt: Any, device: Any) -> None:
        self._pyxrt, self._device = pyxrt, device
        self._spares: dict[int, SharedBuffer] = {}

    def allocate(self, nbytes: int) -> SharedBuffer:
        return SharedBuffer(self._pyxrt, self._device, nbytes, self._pyxrt.bo.host_only, 0)

    def borrow(self, kind: int, nbytes: int) -> SharedBuffer:
        if (spare := self._spares.pop(kind, None)) and spare.nbytes >= nbytes:
            return spare
        if spare:
            spare.close()
        fresh = self.allocate(-(-max(nbytes, 1) // _GRANULE) * _GRANULE)
        fresh.flush(0, fresh.nbytes)  # or a dirty cache line could later land on a result
        return fresh

    def give_back(self, kind: int, buffer: SharedBuffer) -> None:
        self._spares[kind] = buffer

    def close(self) -> None:
        while self._spares:
            self._spares.popitem()[1].close()
