"""Who may call: the key and, on loopback, the Host and the Origin."""

import hmac
import ipaddress
import re
import secrets
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from iron.checkpoints.files import brief
from iron.errors import IronValueError
from iron.serve.errors import ApiError

_AUTHORITY = re.compile(r"(?:https?://)?(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")


def is_loopback(address: str) -> bool:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def needed_key(address: str) -> str | None:
    """Make a key for a server that was given none, if other machines can reach it."""
    return None if is_loopback(address) else f"iron-{secrets.token_urlsafe(24)}"


def checked_origin(origin: str) -> str:
    """Spell an origin as a browser sends it."""
    origin = origin.strip().rstrip("/").lower()
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\s*?#@]*", origin):
        raise IronValueError(
            f"--allow-origin must be like https://example.com or app://name, but is {origin!r}"
        )
    return origin


@dataclass(frozen=True)
class Access:
    host: str  # The user named the server so.
    address: str  # The socket is bound to this.
    key: str | None = None
    origins: tuple[str, ...] = ()  # Pages and desktop clients of these origins may call.

    def check(self, path: str, headers: Headers) -> None:
        # A web page reaches loopback through its visitor's browser, and can read it by rebinding its name.
        if is_loopback(self.address):
            for host in headers.getlist("Host"):
                if not self._is_local(host):
                    message = f"the Host {brief(host)} is foreign, and this server is for localhost only"
                    raise ApiError(403, message, code="foreign_host")
            for origin in headers.getlist("Origin"):
                if not self._is_local(origin) and origin not in self.origins:
                    message = f"the Origin {brief(origin)} is foreign; --allow-origin would admit it"
                    raise ApiError(403, message, code="foreign_origin")
        if self.key and path != "/health":
            scheme, _, given = headers.get("Authorization", "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode("latin-1"), self.key.encode())
            if scheme.lower() != "bearer" or not matches:
                message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
                raise ApiError(401, message, code="invalid_api_key")

    def _is_local(self, authority: str) -> bool:
        match = _AUTHORITY.fullmatch(authority.lower())
        if match is None:
            return False
        name = match[1] or match[2]
        return name in ("localhost", self.host.lower()) or is_loopback(name)

    def guard(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                self.check(scope["path"], Headers(scope=scope))
            except ApiError as error:
                await error.response()(scope, receive, send)
            else:
                await app(scope, receive, send)

        if not self.origins:
            return guarded
        # A browser asks for leave before it sends a key, so this goes outside the guard.
        return CORSMiddleware(
            guarded,
            self.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
        )
