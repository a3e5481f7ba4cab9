"""Whom a request belongs to. Whatever it leaves behind is found again only by the same owner."""

import hashlib

import msgspec
from starlette.requests import Request

from candelabra.api.http.transport import Json
from candelabra.errors import RequestError


def key_of(request: Request) -> bytes:
    """The digest of the API key that let the request in. A server without keys has one user."""
    key: bytes = request.scope.get("api_key", b"")
    return key


def owner_of(request: Request, fields: Json) -> bytes:
    """The key, subdivided by `cache_salt`: a gateway that has one key gives each of its users a salt."""
    salt = fields.get("cache_salt")
    if salt is not None and not (isinstance(salt, str) and salt):
        raise RequestError("`cache_salt` must be a string that is not empty", "cache_salt")
    return hashlib.sha256(key_of(request) + (salt or "").encode(errors="surrogatepass")).digest()


def priority_of(request: Request, fields: Json) -> int:
    """Among its key's requests. The header wins, as it is how a gateway overrules its clients."""
    given = request.headers.get("x-vllm-priority", fields.get("priority"))
    try:
        return 0 if given is None else msgspec.convert(given, int, strict=False)
    except msgspec.ValidationError:
        raise RequestError("`priority` and X-Vllm-Priority must be integers", "priority") from None
