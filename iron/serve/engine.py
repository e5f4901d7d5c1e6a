"""One model and one KV cache, for callers who take turns."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import anyio

from iron.errors import ContextError, IronTypeError, IronValueError
from iron.limits import MAX_REQUESTS
from iron.llm.decoding import DecoderState, Generation
from iron.llm.generation import Generator
from iron.serve.errors import ApiError
from iron.serve.requests import Ask

_GATHER_SECONDS = 0.05  # to wake the event loop for every token would take a core from a fast model


class _Abandoned(Exception):
    pass


class Scheduler:
    """Call it from the event loop. The model has a thread of its own, and never waits for a slow reader."""

    def __init__(self, text: Generator, state: DecoderState) -> None:
        self.context = state.context
        self._text, self._state = text, state
        self._requests: set[anyio.CancelScope] = set()
        self._closed = False
        self._turn = asyncio.Lock()  # first come, first served
        self._reader = ThreadPoolExecutor(1, "iron-prompts")
        self._runner = ThreadPoolExecutor(1, "iron-model")

    @property
    def requests(self) -> int:
        """Being read, waiting or being answered."""
        return len(self._requests)

    @contextmanager
    def admit(self) -> Iterator[anyio.CancelScope]:
        """A place in the queue. To cancel the scope is to give it up."""
        if self.requests >= MAX_REQUESTS:
            message = f"the queue is full, with {MAX_REQUESTS} requests; try again later"
            raise ApiError(429, message, code="rate_limit_exceeded")
        if not self._closed:
            with anyio.CancelScope() as scope:
                self._requests.add(scope)
                try:
                    yield scope
                    return
                finally:
                    self._requests.remove(scope)
        if self._closed:
            raise ApiError(503, "the server is shutting down")

    def close(self) -> None:
        """Fails every request, present or to come."""
        self._closed = True
        for scope in self._requests:
            scope.cancel()

    async def prepare(self, ask: Ask) -> Generation:
        """Tokenizes and checks the prompt, without waiting for the model."""
        start = partial(self._text.generate, self._state, fit=True, **ask.arguments())
        try:
            return await asyncio.wrap_future(self._reader.submit(start))
        except (IronValueError, IronTypeError) as error:
            code = "context_length_exceeded" if isinstance(error, ContextError) else "invalid_value"
            raise ApiError(400, str(error), ask.source, code) from None

    async def run(self, answer: Generation, stream: bool) -> AsyncGenerator[list[str], None]:
        """The pieces of the answer, a few at a time or all at once. To close this stops the work."""
        loop = asyncio.get_running_loop()
        batches: asyncio.Queue[list[str] | None] = asyncio.Queue()

        def within_prompt(done: int, total: int) -> None:
            if answer.finish_reason == "cancelled":
                raise _Abandoned

        def decode() -> list[str]:
            """Returns the pieces that it has not sent."""
            self._state.progress = within_prompt
            pieces, due = [], 0.0
            try:
                for piece in answer:
                    pieces.append(piece)
                    if stream and time.monotonic() >= due:
                        loop.call_soon_threadsafe(batches.put_nowait, pieces)
                        pieces, due = [], time.monotonic() + _GATHER_SECONDS
            except _Abandoned:
                pass
            except Exception:
                self._state.truncate(0)  # the next caller must not build on whatever failed
                raise
            return pieces

        async def take_turn() -> list[str]:
            async with self._turn:
                return await loop.run_in_executor(self._runner, decode)

        work = asyncio.create_task(take_turn())
        work.add_done_callback(lambda _: batches.put_nowait(None))
        try:
            while batch := await batches.get():
                yield batch
            yield await work
        finally:
            answer.cancel()
            work.cancel()
