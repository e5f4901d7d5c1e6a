"""Where weights and Arrays stay on the device. A dispatch can name only a few buffers, so many share one."""

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from iron.backends.buffers import Resident, Variable
from iron.backends.layout import LASTING_BUFFERS, aligned, pack
from iron.backends.npu.memory import Pool, SharedBuffer
from iron.tensors import as_bytes

Tenant = Resident | Variable
Needs = dict[Tenant, int]  # bytes, padding included


class Home(NamedTuple):
    """A buffer is freed with the last home in it."""

    buffer: SharedBuffer
    offset: int
    nbytes: int
    tenant: "weakref.ref[Tenant]"


class Homes:
    """`turn` keeps other threads off the device, and makes XRT's errors ours."""

    def __init__(self, pool: Pool, turn: Callable[[str], AbstractContextManager[None]]) -> None:
        self._pool, self._turn = pool, turn
        self._homes: dict[int, Home] = {}
        self._pid = os.getpid()

    def __getitem__(self, tenant: Tenant) -> Home:
        return self._homes[id(tenant)]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in {home.buffer for home in list(self._homes.values())})

    def admit(self, *groups: Needs) -> None:
        """Send those that are not there yet, or lack room. Groups die at different times, so do not mix."""
        for group in groups:
            self._move({t: n for t, n in group.items() if id(t) not in self._homes or self[t].nbytes < n})

    def gather(self, tenants: Sequence[Tenant]) -> None:
        """Into so few buffers that one dispatch can name them all."""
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
            if home := self._homes.get(id(variable)):
                home.buffer.read(home.offset + start, variable.data[start:stop])

    def push(self, variable: Variable, start: int, stop: int) -> None:
        with self._turn("send an Array"):
            if home := self._homes.get(id(variable)):
                home.buffer.write(home.offset + start, variable.data[start:stop])

    def release(self, variable: Variable) -> None:
        with self._turn("free an Array"):
            variable.device = None
            self._homes.pop(id(variable), None)

    def close(self) -> None:
        for home in list(self._homes.values()):
            if isinstance(tenant := home.tenant(), Variable):
                tenant.take_back()
        self._homes.clear()

    def _living_in(self, buffers: set[SharedBuffer]) -> Iterator[Tenant]:
        tenants = (home.tenant() for home in list(self._homes.values()) if home.buffer in buffers)
        return (tenant for tenant in tenants if tenant is not None)

    def _move(self, needs: Needs) -> None:
        sizes, places = pack(needs)
        buffers = [self._pool.allocate(nbytes) for nbytes in sizes]
        for tenant, (number, offset) in places.items():
            data = tenant.take_back() if isinstance(tenant, Variable) else as_bytes(tenant.data)
            nbytes, key = aligned(max(needs[tenant], 1)), id(tenant)
            buffers[number].write(offset, data, nbytes)
            watch = weakref.ref(tenant, lambda _, key=key: self._forget(key))  # type: ignore[misc]
            self._homes[key] = Home(buffers[number], offset, nbytes, watch)
            if isinstance(tenant, Variable):
                tenant.device = self

    def _forget(self, key: int) -> None:
        # The collector may call this at any moment, so it takes no lock. A forked child frees nothing.
        if os.getpid() == self._pid:
            self._homes.pop(key, None)
