"""A line of the table of routes."""

from collections.abc import Awaitable, Callable

from msgspec import Struct
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from candelabra.api.http import limits
from candelabra.api.http.body import read_body
from candelabra.api.service import Draining, Service


class Endpoint(Struct, frozen=True):
    """A handler takes the service and the request, and then the body's fields if it has `bodies`.

    The first line of its docstring goes into the OpenAPI document.
    """

    methods: str
    path: str
    handler: Callable[..., Awaitable[Response]]
    bodies: tuple[type[Struct], ...] = ()

    def route(self, service: Service) -> Route:
        async def answer(request: Request) -> Response:
            fields = [await read_body(request)] if self.bodies else []
            return await self.handler(service, request, *fields)

        middleware = [Middleware(Counted, service)] if self.bodies else []
        return Route(self.path, answer, methods=self.methods.split(), middleware=middleware)


class Counted:
    """Counts a request until its last byte has gone, or refuses it before its body is read."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._service.draining:
            raise Draining("the server is shutting down, and takes no new requests")
        limits.REQUESTS.check(self._service.open_requests + 1)
        self._service.open_requests += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._service.open_requests -= 1
