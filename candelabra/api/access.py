"""Demand an API key."""

import hashlib
import hmac
from collections.abc import Collection

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from candelabra.api.errors import error_response


def digest(key: bytes) -> bytes:
    """Keys are compared as digests, so that the time taken does not even tell their length."""
    return hashlib.sha256(key).digest()


class KeyCheck:
    def __init__(self, app: ASGIApp, keys: Collection[str], open_paths: Collection[str]) -> None:
        self._app, self._open_paths = app, open_paths
        self._keys = [digest(key.encode(errors="surrogateescape")) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in self._open_paths:
            request = Request(scope)
            if not self._admits(request):
                message = "a valid API key is needed, in `Authorization: Bearer KEY` or in `x-api-key`"
                app = await error_response(
                    request, HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
                )
        await app(scope, receive, send)

    def _admits(self, request: Request) -> bool:
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        given = bearer.strip(" ") if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
        offers = [digest(key.encode("latin-1")) for key in given if key]  # back to the bytes that were sent
        return sum(hmac.compare_digest(offer, key) for offer in offers for key in self._keys) > 0
