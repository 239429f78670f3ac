"""Decides from its headers alone whether a request may reach the routes."""

import hashlib
import hmac
import ipaddress
import re
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from samebits.server.refusal import Refusal

_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:]+))(?::[0-9]*)?")


def is_loopback(host: str) -> bool:
    """By its spelling: another name could resolve to anything tomorrow."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key).digest()


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._key_digest = None if api_key is None else _digest(api_key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["method"], scope["path"], Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, method: str, path: str, headers: Headers) -> Refusal | None:
        if "origin" in headers:
            return Refusal("requests from web pages, which name an Origin, are refused", HTTPStatus.FORBIDDEN)
        if self._key_digest is None:
            # A page can point its own name at 127.0.0.1, and then needs no Origin.
            host = _HOST_AND_PORT.fullmatch(headers.get("host", ""))
            if not host or not is_loopback(host["v6"] or host["name"]):
                cause = "without an API key, the Host header must be localhost or a loopback address"
                return Refusal(cause, HTTPStatus.FORBIDDEN)
        elif path != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(_digest(key.strip().encode("latin-1")), self._key_digest)
            if not is_right or scheme.lower() != "bearer":
                cause = "the API key is missing or wrong: send it as Authorization: Bearer KEY"
                return Refusal(cause, HTTPStatus.UNAUTHORIZED, code="invalid_api_key")
        # A form can post any other type without asking first.
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if method == "POST" and media_type != "application/json":
            return Refusal("Content-Type must be application/json", HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
        return None
