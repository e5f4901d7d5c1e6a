"""The routes."""

import asyncio
import json
import time
from collections.abc import Iterable, Sequence
from contextlib import aclosing

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from iron.checkpoints.files import brief
from iron.limits import MAX_BODY_BYTES, MAX_BODY_SECONDS
from iron.serve.errors import ApiError, as_api_error
from iron.serve.requests import ApiRequest, Json
from iron.serve.scheduler import Scheduler
from iron.serve.service import PreparedRequest, Service

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def create_app(service: Service, scheduler: Scheduler, names: Sequence[str]) -> Starlette:
    """Route requests to a model, which is listed under the first of `names`, and answers to all."""
    card = {"id": names[0], "object": "model", "created": int(time.time()), "owned_by": "iron-quant"}
    card |= {"max_model_len": service.context, "weights": service.weights}

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok", "requests": scheduler.requests})

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        _check_name(request.path_params["name"], names)
        return JSONResponse(card)

    routes = [Route("/health", health), Route("/v1/models", models), Route("/v1/models/{name:path}", model)]
    for path, kind in service.paths.items():
        routes.append(Route(path, _Endpoint(kind, service, scheduler, names), methods=["POST"]))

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


class _EventStream:
    """Server-sent events. The status waits for the first, so that an early failure gets its own."""

    def __init__(self, send: Send) -> None:
        self.started = False
        self._send = send

    async def send(self, events: Iterable[Json | str], last: bool = False) -> None:
        if not self.started:
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            self.started = True
        body = "".join(map(_event_text, events)).encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})


def _event_text(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


class _Endpoint:
    """A route that uses the model. It is plain ASGI, to notice a caller leave before the response begins."""

    def __init__(
        self, kind: type[ApiRequest], service: Service, scheduler: Scheduler, names: Sequence[str]
    ) -> None:
        self._kind, self._service, self._scheduler, self._names = kind, service, scheduler, names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream, prepared = _EventStream(send), None
        try:
            with self._scheduler.upload(MAX_BODY_SECONDS):
                body = await _read_body(Request(scope, receive))
            with self._scheduler.admit() as place:
                leaving = asyncio.ensure_future(receive())  # After the body, only a disconnect can come.
                leaving.add_done_callback(lambda _: place.cancel())
                try:
                    prepared = await self._scheduler.prepare(lambda: self._prepare(body))
                    if response := await self._answer(prepared, stream):
                        await response(scope, receive, send)
                finally:
                    leaving.cancel()
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = as_api_error(error)
            if prepared and stream.started:
                await stream.send([prepared.failure(failure)], last=True)
            else:
                await failure.response()(scope, receive, send)

    def _prepare(self, body: bytes) -> PreparedRequest:
        request = self._kind.parse(body)
        _check_name(request.model, self._names)
        return self._service.prepare(request, self._names[0])

    async def _answer(self, prepared: PreparedRequest, stream: _EventStream) -> Response | None:
        """Stream the answer, or return it whole."""
        async with aclosing(self._scheduler.run(prepared.run, prepared.stream)) as batches:
            async for batch in batches:
                if not prepared.stream:
                    return Response(json.dumps(batch[0]), media_type="application/json")
                await stream.send(batch)
        await stream.send([], last=True)
        return None


async def _read_body(request: Request) -> bytes:
    def check(size: int) -> None:
        if size > MAX_BODY_BYTES:
            message = f"the body is too large: the most we take is {MAX_BODY_BYTES:,} bytes"
            raise ApiError(413, message, code="request_too_large")

    check(int(request.headers.get("Content-Length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        check(len(body))
    return bytes(body)
