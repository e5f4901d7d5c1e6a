"""Who may call: the key and, on loopback, the Host and the Origin."""

import hmac
import ipaddress
import re
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from iron.checkpoints.files import brief
from iron.serve.errors import ApiError

_AUTHORITY = re.compile(r"(?:https?://)?(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")


def _is_loopback(address: str) -> bool:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


@dataclass(frozen=True)
class Access:
    host: str  # as the user named it
    address: str  # that the socket is bound to
    key: str | None = None

    @property
    def warning(self) -> str | None:
        if self.key or _is_loopback(self.address):
            return None
        return f"anyone who can reach this machine at {self.address} can use the model; set --api-key"

    def check(self, path: str, headers: Headers) -> None:
        # A web page reaches loopback through its visitor's browser, and can read it by rebinding its name.
        for header in ("Host", "Origin") if _is_loopback(self.address) else ():
            for value in headers.getlist(header):
                if not self._is_local(value):
                    message = f"the {header} {brief(value)} is foreign, and this server is for localhost only"
                    raise ApiError(403, message, code=f"foreign_{header.lower()}")
        if self.key and path != "/health":
            scheme, _, given = headers.get("Authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode("latin-1"), self.key.encode())
            if scheme.lower() != "bearer" or not matches:
                message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
                raise ApiError(401, message, code="invalid_api_key")

    def _is_local(self, authority: str) -> bool:
        match = _AUTHORITY.fullmatch(authority.lower())
        name = match[1] or match[2] if match else ""
        return name in ("localhost", self.host.lower()) or _is_loopback(name)

    def guard(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                self.check(scope["path"], Headers(scope=scope))
            except ApiError as error:
                await error.response()(scope, receive, send)
            else:
                await app(scope, receive, send)

        return guarded
