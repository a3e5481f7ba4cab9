"""A line of the table of routes."""

from collections.abc import Awaitable, Callable

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from candelabra.api.service import Service
from candelabra.api.transport import read_body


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

        return Route(self.path, answer, methods=self.methods.split())
