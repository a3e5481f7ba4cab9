"""Serve the chat page."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

STATIC = Path(__file__).parent / "static"

# Types are stated because the system's own table can be wrong, and a browser then refuses the file.
FILES = {
    "/": ("index.html", "text/html"),
    "/static/chat.css": ("chat.css", "text/css"),
    "/static/chat.js": ("chat.js", "text/javascript"),
    "/static/server.js": ("server.js", "text/javascript"),
    "/static/icon.svg": ("icon.svg", "image/svg+xml"),
}
POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes(enabled: bool) -> list[Route]:
    if not enabled:
        return [Route("/", no_page)]
    return [file_route(path, name, media_type) for path, (name, media_type) in FILES.items()]


def file_route(path: str, name: str, media_type: str) -> Route:
    async def send_file(request: Request) -> Response:
        return FileResponse(STATIC / name, headers=HEADERS, media_type=media_type)

    return Route(path, send_file)


async def no_page(request: Request) -> Response:
    return PlainTextResponse(
        "Candelabra's API is under /v1. For a chat page here, start it with --ui-server.\n"
    )
