"""The table of routes, and those that only report on the server."""

import time
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from candelabra.api.openai.chat import chat_completions
from candelabra.api.openai.completions import completions
from candelabra.api.openai.errors import error_response
from candelabra.api.page import page_routes
from candelabra.api.service import Failed, Loading, Service
from candelabra.api.tokens import detokenize, tokenize, tokenizer_info
from candelabra.api.transport import JsonResponse, note_departure
from candelabra.errors import CandelabraError

STARTED = int(time.time())


def create_app(service: Service) -> Starlette:
    return Starlette(
        routes=[
            Route("/v1/chat/completions", partial(chat_completions, service), methods=["POST"]),
            Route("/v1/completions", partial(completions, service), methods=["POST"]),
            Route("/v1/models", partial(models, service)),
            Route("/tokenize", partial(tokenize, service), methods=["POST"]),
            Route("/detokenize", partial(detokenize, service), methods=["POST"]),
            Route("/tokenizer_info", partial(tokenizer_info, service)),
            Route("/health", partial(health, service)),
            *page_routes(service.settings.ui),
        ],
        exception_handlers={
            CandelabraError: error_response,
            HTTPException: error_response,
            ClientDisconnect: client_left,
            Exception: error_response,  # Starlette raises these again afterwards, for the log
        },
    )


async def models(service: Service, request: Request) -> Response:
    capacity = service.engine.capacity
    model = {
        "id": service.settings.name,
        "object": "model",
        "created": STARTED,
        "owned_by": "candelabra",
        "max_model_len": capacity.max_model_len if capacity else None,
    }
    return JsonResponse({"object": "list", "data": [model]})


async def health(service: Service, request: Request) -> Response:
    try:
        service.ready()
    except Failed as failure:
        return JsonResponse({"status": "failed", "cause": str(failure)}, 503)
    except Loading:
        ranks = [
            {"rank": rank, "phase": beat.phase, "loaded": beat.loaded, "total": beat.total}
            for rank, beat in enumerate(service.engine.heartbeats)
        ]
        return JsonResponse({"status": "loading", "ranks": ranks}, 503)
    return JsonResponse({"status": "ready"})


async def client_left(request: Request, error: Exception) -> Response:
    note_departure(request.scope)
    return Response(status_code=499)  # nobody reads it; the number is the one that nginx logs
