"""One model, for callers who take turns."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import anyio

from iron.limits import MAX_REQUESTS
from iron.serve.errors import ApiError

_Result = TypeVar("_Result")
_GATHER_SECONDS = 0.05  # To wake the event loop for every token would take a core from a fast model.
_READERS = 4  # So many requests are parsed and tokenized at once, so that a slow one holds up nobody.


class Abandoned(Exception):
    """Nobody waits for this work any more."""


class Scheduler:
    """Call it from the event loop. The model has a thread of its own, and never waits for a slow reader."""

    def __init__(self) -> None:
        self._requests: list[anyio.CancelScope] = []
        self._uploads: list[anyio.CancelScope] = []
        self._closed = False
        self._turn = asyncio.Lock()  # It serves those who wait in the order of their arrival.
        self._readers = ThreadPoolExecutor(_READERS, "iron-prompts")
        self._runner = ThreadPoolExecutor(1, "iron-model")

    @property
    def requests(self) -> int:
        """Count the requests that are arriving, waiting or being answered."""
        return len(self._requests) + len(self._uploads)

    @contextmanager
    def upload(self, seconds: float) -> Iterator[None]:
        """Give a body some time to arrive. When too many are arriving, the slowest has to go."""
        arriving = [scope for scope in self._uploads if not scope.cancel_called]
        if len(arriving) >= MAX_REQUESTS:
            arriving[0].cancel()
        with self._cancellable(self._uploads) as scope:
            scope.deadline = anyio.current_time() + seconds
            yield
            return
        raise ApiError(408, f"the body did not arrive within {seconds} seconds, or before the server filled")

    @contextmanager
    def admit(self) -> Iterator[anyio.CancelScope]:
        """Give a request a place in the queue. To cancel the scope is to give that up."""
        if len(self._requests) >= MAX_REQUESTS:
            message = f"the queue is full, with {MAX_REQUESTS} requests; try again later"
            raise ApiError(429, message, code="rate_limit_exceeded")
        with self._cancellable(self._requests) as scope:
            yield scope

    def close(self) -> None:
        """Fail every request, present or to come."""
        self._closed = True
        for scope in (*self._requests, *self._uploads):
            scope.cancel()

    async def prepare(self, work: Callable[[], _Result]) -> _Result:
        """Do what needs no model, such as tokenizing, without waiting for the model."""
        return await asyncio.wrap_future(self._readers.submit(work))

    async def run(
        self, work: Callable[[threading.Event], Iterator[Any]], stream: bool
    ) -> AsyncGenerator[list[Any], None]:
        """Wait for the model, and yield what `work` yields on its thread, a few at a time or all at once.

        To close this sets the event that `work` is given, upon which it should raise `Abandoned`.
        """
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        batches: asyncio.Queue[list[Any] | None] = asyncio.Queue()

        def gather() -> list[Any]:
            """Send batches while they fall due, and return the rest."""
            batch, due = [], 0.0
            for result in work(abandoned):
                batch.append(result)
                if stream and time.monotonic() >= due and not abandoned.is_set():
                    loop.call_soon_threadsafe(batches.put_nowait, batch)
                    batch, due = [], time.monotonic() + _GATHER_SECONDS
            return batch

        async def take_turn() -> list[Any]:
            async with self._turn:
                return await loop.run_in_executor(self._runner, gather)

        turn = asyncio.create_task(take_turn())
        turn.add_done_callback(lambda _: batches.put_nowait(None))
        try:
            while batch := await batches.get():
                yield batch
            yield await turn
        finally:
            abandoned.set()
            turn.cancel()

    @contextmanager
    def _cancellable(self, scopes: list[anyio.CancelScope]) -> Iterator[anyio.CancelScope]:
        if not self._closed:
            with anyio.CancelScope() as scope:
                scopes.append(scope)
                try:
                    yield scope
                    return
                finally:
                    scopes.remove(scope)
        if self._closed:
            raise ApiError(503, "the server is shutting down")
