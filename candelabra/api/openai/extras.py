"""The routes that vLLM adds to OpenAI's, in its shapes. Most show a request's tokens without running it."""

import uuid

import msgspec
from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from candelabra.api.common.body import CommonBody
from candelabra.api.http.transport import Json, JsonResponse, parse
from candelabra.api.jobs import Job, JobBuilder, prepare
from candelabra.api.openai.chat import build_chat_job, chat_completions
from candelabra.api.openai.completions import build_completion_job, completions
from candelabra.api.openai.fields import CHAT
from candelabra.api.prompt.prompts import check_tokens
from candelabra.api.prompt.tokenizer import Detokenizer
from candelabra.api.service import Service
from candelabra.api.workers.pausable import yield_point


class TokenizeBody(Struct):
    prompt: str
    add_special_tokens: bool | None = None


class DetokenizeBody(Struct):
    tokens: list[int]


async def invocations(service: Service, request: Request, fields: Json) -> Response:
    """SageMaker's route: a chat request if it has `messages`, and otherwise a completion."""
    return await (chat_completions if "messages" in fields else completions)(service, request, fields)


async def render_chat(service: Service, request: Request, fields: Json) -> Response:
    """The tokens and the sampling options of a chat request."""
    return JsonResponse(rendered(service, *await prepare(service, request, build_chat_job, fields))[0])


async def render_completions(service: Service, request: Request, fields: Json) -> Response:
    """The tokens and the sampling options of each prompt of a completion request."""
    return JsonResponse(rendered(service, *await prepare(service, request, build_completion_job, fields)))


def rendered(service: Service, body: CommonBody, job: Job) -> list[Json]:
    options = job.options
    asked = {"n": options.n, "seed": options.seed, "stop": options.stop_strings}
    return [
        {
            "request_id": uuid.uuid4().hex,
            "model": service.model_name(body.model),
            "token_ids": request.prompt,
            "sampling_params": msgspec.to_builtins(request.sampling)
            | asked
            | {"max_tokens": request.max_tokens, "stop_token_ids": sorted(request.stop_tokens)},
            "stream": bool(body.stream),
        }
        for request in (choice.request for choice in job.choices[:: options.n])
    ]


async def tokenize(service: Service, request: Request, fields: Json) -> Response:
    """The tokens of a `prompt`, or of `messages` under the chat template."""

    def work(builder: JobBuilder, fields: Json) -> Json:
        if "messages" in fields:
            chat = CHAT.read(fields)
            tokens = builder.prompt_builder.chat(chat.conversation(chat.messages)).tokens
        else:
            raw = parse(fields, TokenizeBody)
            tokens = builder.prompt_builder.raw(raw.prompt, raw.add_special_tokens is not False).tokens
        spell = builder.model_files.tokenizer.spelling
        return {
            "count": len(tokens),
            "max_model_len": builder.capacity.max_model_len,
            "tokens": tokens,
            "token_strs": list(map(spell, tokens)) if fields.get("return_token_strs") else None,
        }

    return JsonResponse(await prepare(service, request, work, fields))


async def detokenize(service: Service, request: Request, fields: Json) -> Response:
    """The text of some tokens, special ones included."""

    def work(builder: JobBuilder, fields: Json) -> str:
        tokens = parse(fields, DetokenizeBody).tokens
        check_tokens(tokens, builder.capacity.vocab, "tokens")
        detokenizer, pieces = Detokenizer(builder.model_files.tokenizer, skip_special=False), []
        for token in tokens:
            yield_point()
            pieces.append(detokenizer.feed(token))
        return "".join(pieces)

    return JsonResponse({"prompt": await prepare(service, request, work, fields)})


async def tokenizer_info(service: Service, request: Request) -> Response:
    """The tokenizer's named special tokens, and the chat template."""
    model_files, _ = service.ready()
    template = model_files.template.source if model_files.template else None
    return JsonResponse(model_files.special_tokens | {"chat_template": template})
