"""/openapi.json, made from the types that check the bodies, and a plain page of it at /docs and /redoc."""

from functools import cache
from pathlib import Path

import jinja2
import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route, compile_path

from candelabra import __version__
from candelabra.api.http.endpoint import Endpoint
from candelabra.api.http.transport import Json, JsonResponse

PAGE = Path(__file__).with_name("docs.html.jinja")
POLICY = "default-src 'none'; style-src 'unsafe-inline'"
ANSWERS = {
    "200": {"description": "The answer; server-sent events if the request says `stream`."},
    "default": {"description": "An error, with its cause in `error.message`."},
}


def document(endpoints: list[Endpoint], open_paths: set[str] | None) -> Json:
    """`open_paths` is None if no route needs a key."""
    shapes = list(dict.fromkeys(shape for endpoint in endpoints for shape in endpoint.bodies))
    references, schemas = msgspec.json.schema_components(shapes, ref_template="#/components/schemas/{name}")
    for schema in schemas.values():
        schema.pop("description", None)  # docstrings speak to developers
    paths: Json = {}
    for endpoint in endpoints:
        operation: Json = {
            "summary": (endpoint.handler.__doc__ or "").partition("\n")[0],
            "responses": ANSWERS,
            "security": [] if open_paths is None or endpoint.path in open_paths else [{"key": []}],
        }
        _, path, parameters = compile_path(endpoint.path)
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in parameters
        ]
        if bodies := [references[shapes.index(shape)] for shape in endpoint.bodies]:
            schema = bodies[0] if len(bodies) == 1 else {"anyOf": bodies}
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths[path] = paths.get(path, {}) | dict.fromkeys(endpoint.methods.lower().split(), operation)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Candelabra", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def openapi_routes(endpoints: list[Endpoint], open_paths: set[str] | None) -> list[Route]:
    """Both are made when first asked for, and in a thread, which is where Starlette runs plain functions."""
    made = cache(lambda: document(endpoints, open_paths))

    def as_json(request: Request) -> Response:
        root = request.scope.get("app_root_path")
        return JsonResponse(made() | ({"servers": [{"url": root}]} if root else {}))

    def as_page(request: Request) -> Response:
        up = "../" if request.scope["raw_path"].endswith(b"/") else ""  # the link is relative, for proxies
        page = jinja2.Template(PAGE.read_text("utf-8"), autoescape=True).render(made(), up=up)
        return HTMLResponse(page, headers={"Content-Security-Policy": POLICY})

    return [Route("/openapi.json", as_json), Route("/docs", as_page), Route("/redoc", as_page)]
