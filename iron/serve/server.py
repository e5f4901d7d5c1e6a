"""The socket, and uvicorn."""

import asyncio
import resource
import socket
from collections.abc import Sequence

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from iron.errors import IronValueError
from iron.limits import MAX_CONNECTIONS, MAX_IDLE_SECONDS
from iron.serve.access import Access
from iron.serve.app import create_app
from iron.serve.scheduler import Scheduler
from iron.serve.service import Service

_GRACE_SECONDS = 5  # When the server ends, callers have at most this long to take their last bytes.
_ACCEPTED_AT_ONCE = 16


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise IronValueError(f"cannot listen on --host {host!r} and --port {port}: {error}") from None
    # Otherwise a body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def base_url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)  # Nobody can call a wildcard.
    return f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"


class _Connection(H11Protocol):
    """Drops a caller that neither asks nor reads. uvicorn would keep it, and its file, for ever.

    It builds on h11 even where httptools is installed, which loses the body of Java's default request.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._patience: float = MAX_IDLE_SECONDS
        self._active_at, self._unsent = self.loop.time(), 0
        self._watch()
        self._make_room()

    def on_response_complete(self) -> None:
        self._active_at = self.loop.time()
        super().on_response_complete()

    def shutdown(self) -> None:
        self._patience = min(self._patience, 1)
        super().shutdown()

    @property
    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _watch(self) -> None:
        if self not in self.connections:
            return
        unsent = self.transport.get_write_buffer_size()
        waits_for_caller = self._is_idle or unsent > 0
        if not waits_for_caller or unsent < self._unsent:
            self._active_at = self.loop.time()
        self._unsent = unsent
        if self.loop.time() - self._active_at > self._patience:
            self.transport.abort()
        else:
            self.loop.call_later(min(self._patience / 2, 1), self._watch)

    def _make_room(self) -> None:
        """Drop the connection that has been idle longest, before the process runs out of files."""
        most = min(MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        if len(self.connections) <= most:
            return
        ours = [each for each in self.connections if isinstance(each, _Connection)]
        oldest = min((each for each in ours if each._is_idle), key=lambda each: each._active_at)
        self.connections.discard(oldest)
        oldest.transport.abort()


class Server(uvicorn.Server):
    """`run([listener])` serves until SIGTERM or SIGINT, and then raises that signal again."""

    def __init__(self, service: Service, names: Sequence[str], access: Access) -> None:
        self._scheduler = Scheduler()
        config = uvicorn.Config(
            access.guard(create_app(service, self._scheduler, names)),
            http=_Connection,
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_level="error",  # Its warnings are about callers' mistakes, with which one could fill the log.
            backlog=_ACCEPTED_AT_ONCE,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio takes one number both for how many may wait and for how many files it opens in one go.
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._scheduler.close()
        await super().shutdown(sockets)
