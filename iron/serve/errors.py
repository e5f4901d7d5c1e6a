"""Failures, in the shape and with the status that OpenAI gives them."""

import json
import logging

from starlette.responses import Response

from iron.errors import IronError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        if status == 429:
            kind = "rate_limit_error"
        else:
            kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return Response(json.dumps(self.body), self.status, _HEADERS.get(self.status), "application/json")


def as_api_error(error: Exception) -> ApiError:
    """Take any error that is no refusal as the server's own fault, and log it."""
    if isinstance(error, ApiError):
        return error
    known = isinstance(error, IronError)
    logging.getLogger("uvicorn.error").error("A request failed: %s", error, exc_info=None if known else error)
    return ApiError(500, str(error) if known else f"the server failed ({type(error).__name__}); see its log")
