"""The routes."""

import asyncio
import json
import time
from collections.abc import Iterable, Sequence
from contextlib import aclosing

import anyio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from iron.checkpoints.files import brief
from iron.limits import MAX_BODY_BYTES, MAX_BODY_SECONDS
from iron.serve.engine import Scheduler
from iron.serve.errors import ApiError, as_api_error
from iron.serve.replies import Json, Reply
from iron.serve.requests import Ask, ChatAsk, TextAsk

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def create_app(engine: Scheduler, names: Sequence[str]) -> Starlette:
    """The model is listed under the first of `names`, and answers to all."""
    card = {"id": names[0], "object": "model", "created": int(time.time()), "owned_by": "iron-quant"}
    card["max_model_len"] = engine.context

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok", "requests": engine.requests})

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        _check_name(request.path_params["name"], names)
        return JSONResponse(card)

    routes = [
        Route("/health", health),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/chat/completions", _Completions(ChatAsk, engine, names), methods=["POST"]),
        Route("/v1/completions", _Completions(TextAsk, engine, names), methods=["POST"]),
    ]

    async def refuse(request: Request, error: Exception) -> Response:
        if not isinstance(error, HTTPException):
            return as_api_error(error).response()
        offered = ", ".join(route.path for route in routes if "{" not in route.path)
        message = f"there is no {request.method} {brief(request.scope['path'])}; the paths are {offered}"
        response = ApiError(error.status_code, message).response()
        response.headers.update(error.headers or {})
        return response

    return Starlette(routes=routes, exception_handlers={HTTPException: refuse, ApiError: refuse})


def _check_name(name: str, names: Sequence[str]) -> None:
    if name and name not in names:
        message = f"the model {brief(name)} is not served here, but {names[0]!r} is"
        raise ApiError(404, message, "model", "model_not_found")


class _Events:
    """Server-sent events. The status waits for the first, so that an early failure gets its own."""

    def __init__(self, send: Send) -> None:
        self.started = False
        self._send = send

    async def send(self, events: Iterable[Json | str], last: bool = False) -> None:
        if not self.started:
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            self.started = True
        body = "".join(f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n" for each in events)
        await self._send({"type": "http.response.body", "body": body.encode(), "more_body": not last})


class _Completions:
    """Plain ASGI, since it must notice a caller leave before the response begins."""

    def __init__(self, kind: type[Ask], engine: Scheduler, names: Sequence[str]) -> None:
        self._kind, self._engine, self._names = kind, engine, names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = _Events(send)
        try:
            with self._engine.admit() as place:
                ask = self._kind.parse(await _read(Request(scope, receive)))
                _check_name(ask.model, self._names)
                leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
                leaving.add_done_callback(lambda _: place.cancel())
                try:
                    if whole := await self._answer(ask, events):
                        await JSONResponse(whole)(scope, receive, send)
                finally:
                    leaving.cancel()
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = as_api_error(error)
            if events.started:
                await events.send([failure.body], last=True)
            else:
                await failure.response()(scope, receive, send)

    async def _answer(self, ask: Ask, events: _Events) -> Json | None:
        """Streams it, or returns it whole."""
        answer = await self._engine.prepare(ask)
        reply = Reply(ask, self._names[0], answer)
        async with aclosing(self._engine.run(answer, ask.stream)) as batches:
            if not ask.stream:
                return reply.whole("".join(await anext(batches)))
            async for pieces in batches:
                await events.send([*([] if events.started else reply.opening()), *map(reply.chunk, pieces)])
        await events.send([*reply.closing(), "[DONE]"], last=True)
        return None


async def _read(request: Request) -> bytes:
    def check(size: int) -> None:
        if size > MAX_BODY_BYTES:
            message = f"the body is too large: the most we take is {MAX_BODY_BYTES:,} bytes"
            raise ApiError(413, message, code="request_too_large")

    check(int(request.headers.get("Content-Length", 0)))
    body = bytearray()
    with anyio.move_on_after(MAX_BODY_SECONDS):
        async for chunk in request.stream():
            body += chunk
            check(len(body))
        return bytes(body)
    raise ApiError(408, f"the body did not arrive within {MAX_BODY_SECONDS} seconds")
