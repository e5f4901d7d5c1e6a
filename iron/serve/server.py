"""The socket, and uvicorn."""

import socket
from collections.abc import Sequence

import uvicorn

from iron.errors import IronValueError
from iron.llm.decoding import DecoderState
from iron.llm.generation import Generator
from iron.serve.access import Access
from iron.serve.app import create_app
from iron.serve.engine import Scheduler

_GRACE_SECONDS = 5  # for callers to take their last bytes, when the server ends


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise IronValueError(f"cannot listen on --host {host!r} and --port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a body waits 40 ms behind its headers
    return listener


def base_url(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)  # a wildcard cannot be called
    return f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"


class Server(uvicorn.Server):
    """`run([listener])` serves until SIGTERM or SIGINT, and then raises that signal again."""

    def __init__(self, text: Generator, state: DecoderState, names: Sequence[str], access: Access) -> None:
        self._engine = Scheduler(text, state)
        config = uvicorn.Config(
            access.guard(create_app(self._engine, names)),
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._engine.close()
        await super().shutdown(sockets)
