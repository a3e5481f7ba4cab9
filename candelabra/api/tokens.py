"""POST /tokenize and /detokenize, and GET /tokenizer_info, in vLLM's shapes."""

import asyncio

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from candelabra.api.openai.body import parse
from candelabra.api.prompts import check_tokens
from candelabra.api.service import Service
from candelabra.api.tokenizer import Detokenizer
from candelabra.api.transport import JsonResponse, read_body


class TokenizeBody(Struct):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Struct):
    tokens: list[int]


async def tokenize(service: Service, request: Request) -> Response:
    body = parse(await read_body(request), TokenizeBody)
    checkpoint, capacity = service.ready()
    tokens = (await asyncio.to_thread(checkpoint.tokenizer.encode, body.prompt, body.add_special_tokens)).ids
    return JsonResponse({"count": len(tokens), "max_model_len": capacity.max_model_len, "tokens": tokens})


async def detokenize(service: Service, request: Request) -> Response:
    body = parse(await read_body(request), DetokenizeBody)
    checkpoint, capacity = service.ready()
    check_tokens(body.tokens, capacity.vocab, "tokens")
    return JsonResponse({"prompt": "".join(map(Detokenizer(checkpoint.tokenizer, False).feed, body.tokens))})


async def tokenizer_info(service: Service, request: Request) -> Response:
    checkpoint, _ = service.ready()
    template = checkpoint.template.source if checkpoint.template else None
    return JsonResponse(checkpoint.special_tokens | {"chat_template": template})
