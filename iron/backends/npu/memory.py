"""The buffers that the host and the NPU share, and where weights and Arrays live in them.

Their caches are not coherent, so every hand-over is a sync.
"""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from iron.backends.buffers import Resident, Variable
from iron.backends.layout import LASTING_BUFFERS, aligned, pack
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

    def put(self, offset: int, data: np.ndarray, nbytes: int = 0) -> None:
        """Write `data`, and then zeros up to `nbytes`. The NPU sees them after a flush."""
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


class BufferPool:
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


Tenant = Resident | Variable
TenantSizes = dict[Tenant, int]  # bytes, padding included


class Allocation(NamedTuple):
    """Where a weight or an Array lies. A buffer is freed with the last allocation in it."""

    buffer: SharedBuffer
    offset: int
    nbytes: int
    tenant: "weakref.ref[Tenant]"


class Residency:
    """Keeps weights and Arrays on the device. A dispatch can name only a few buffers, so many share one.

    `turn` keeps other threads off the device, and makes XRT's errors ours.
    """

    def __init__(self, pool: BufferPool, turn: Callable[[str], AbstractContextManager[None]]) -> None:
        self._pool, self._turn = pool, turn
        self._allocations: dict[int, Allocation] = {}
        self._pid = os.getpid()
        self.version = object()  # It is replaced whenever a tenant comes, moves or goes.

    def __getitem__(self, tenant: Tenant) -> Allocation:
        return self._allocations[id(tenant)]

    @property
    def nbytes(self) -> int:
        return sum(
            buffer.nbytes for buffer in {allocation.buffer for allocation in list(self._allocations.values())}
        )

    def admit(self, *groups: TenantSizes) -> None:
        """Send those that are not there yet, or lack room. Groups die at different times, so do not mix."""
        for group in groups:
            self._move(
                {t: n for t, n in group.items() if id(t) not in self._allocations or self[t].nbytes < n}
            )

    def gather(self, tenants: Sequence[Tenant]) -> None:
        """Move the tenants into so few buffers that one dispatch can name them all."""
        # Neighbours move along, or two programs that share some would take them from each other for ever.
        for with_neighbours in (True, False):
            for kind in (Resident, Variable):  # weights stay together, but new Arrays keep coming
                if len({self[tenant].buffer for tenant in tenants}) <= LASTING_BUFFERS:
                    return
                own = [tenant for tenant in tenants if isinstance(tenant, kind)]
                buffers = {self[tenant].buffer for tenant in own}
                needs = {t: self[t].nbytes for t in (self._living_in(buffers) if with_neighbours else own)}
                if len(pack(needs).sizes) < len(buffers):
                    self._move(needs)

    def pull(self, variable: Variable, start: int, stop: int) -> None:
        with self._turn("fetch an Array"):
            if allocation := self._allocations.get(id(variable)):
                allocation.buffer.read(allocation.offset + start, variable.data[start:stop])

    def push(self, variable: Variable, start: int, stop: int) -> None:
        with self._turn("send an Array"):
            if allocation := self._allocations.get(id(variable)):
                allocation.buffer.write(allocation.offset + start, variable.data[start:stop])

    def release(self, variable: Variable) -> None:
        with self._turn("free an Array"):
            variable.device = None
            self._forget(id(variable))

    def evict_arrays(self) -> None:
        for allocation in list(self._allocations.values()):
            if isinstance(tenant := allocation.tenant(), Variable):
                tenant.take_back()

    def close(self) -> None:
        buffers = [allocation.buffer for allocation in list(self._allocations.values())]
        self.evict_arrays()
        self._allocations.clear()
        self.version = object()
        for buffer in buffers:
            buffer.close()

    def _living_in(self, buffers: set[SharedBuffer]) -> Iterator[Tenant]:
        tenants = (
            allocation.tenant()
            for allocation in list(self._allocations.values())
            if allocation.buffer in buffers
        )
        return (tenant for tenant in tenants if tenant is not None)

    def _move(self, needs: TenantSizes) -> None:
        sizes, places = pack(needs)
        buffers = [self._pool.allocate(nbytes) for nbytes in sizes]
        for tenant, (number, offset) in places.items():
            data = tenant.take_back() if isinstance(tenant, Variable) else as_bytes(tenant.data)
            nbytes, key = aligned(max(needs[tenant], 1)), id(tenant)
            buffers[number].write(offset, data, nbytes)
            watch = weakref.ref(tenant, lambda _, key=key: self._forget(key))  # type: ignore[misc]
            self._allocations[key] = Allocation(buffers[number], offset, nbytes, watch)
            self.version = object()
            if isinstance(tenant, Variable):
                tenant.device = self

    def _forget(self, key: int) -> None:
        # The collector may call this at any moment, so it takes no lock. A forked child frees nothing.
        if os.getpid() == self._pid:
            self._allocations.pop(key, None)
            self.version = object()
