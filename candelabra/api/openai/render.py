"""Show a request as the body for /inference/v1/generate that has the same reply, without running it."""

import uuid

from starlette.requests import Request
from starlette.responses import Response

from candelabra.api.http.transport import Json, JsonResponse
from candelabra.api.jobs import Choice, Job, prepare
from candelabra.api.openai.chat import build_chat_job
from candelabra.api.openai.chat_body import ChatBody
from candelabra.api.openai.completion_body import CompletionBody
from candelabra.api.openai.completions import build_completion_job
from candelabra.api.openai.generate_body import CHAT_FIELDS, ChatContext
from candelabra.api.reply.grammar_builder import Shape
from candelabra.api.reply.sampling import SamplingOptions
from candelabra.api.service import Service


async def render_chat(service: Service, request: Request, fields: Json) -> Response:
    """The tokens and the sampling options of a chat request."""
    body, job = await prepare(service, request, build_chat_job, fields)
    prompt, images = job.choices[0].prompt, job.choices[0].request.images
    more: Json = {
        "chat_context": ChatContext(
            start=prompt.start or "text",
            may_think=prompt.may_think,
            marks=list(prompt.marks),
            **{name: fields.get(name) for name in CHAT_FIELDS},
        )
    }
    if images:  # so that nobody runs their placeholders as if they were text
        places = [{"offset": image.start, "length": image.end - image.start} for image, _ in images]
        more["features"] = {"mm_placeholders": {"image": places}}
    return JsonResponse(rendered(service, body, job, job.choices[0]) | more)


async def render_completions(service: Service, request: Request, fields: Json) -> Response:
    """The tokens and the sampling options of each prompt of a completion request."""
    body, job = await prepare(service, request, build_completion_job, fields)
    more = {"reasoning_ended": True}  # a completion's grammar holds from its first token
    choices = job.choices[:: job.options.n]
    return JsonResponse([rendered(service, body, job, choice) | more for choice in choices])


def rendered(service: Service, body: ChatBody | CompletionBody, job: Job, choice: Choice) -> Json:
    options, request = job.options, choice.request
    sampling = {name: getattr(request.sampling, name) for name in SamplingOptions.__struct_fields__}
    sampling |= {
        "n": options.n,
        "seed": options.seed,
        "max_tokens": 0 if options.max_tokens == 0 else request.max_tokens,  # the engine's least is 1
        "min_tokens": options.min_tokens,
        "stop": options.stop_strings,
        "stop_token_ids": sorted(request.stop_tokens),
        "ignore_eos": options.ignore_eos,
        "skip_special_tokens": options.skip_special_tokens,
        "logit_bias": options.logit_bias,
        "logprobs": options.logprobs,
        "prompt_logprobs": options.logprobs if request.score_prompt and not body.stream else None,
        "thinking_token_budget": choice.prompt.budget,
    }
    return {
        "request_id": uuid.uuid4().hex,
        "model": service.model_name(body.model),
        "token_ids": request.prompt,
        "sampling_params": sampling | (shape_fields(options.shape) if options.shape else {}),
        "stream": bool(body.stream),
        "stream_options": body.stream_options,
        "cache_salt": body.cache_salt,
        "priority": request.priority,
    }


def shape_fields(shape: Shape) -> Json:
    fields: Json = {"structured_outputs": {"json" if shape.kind == "schema" else shape.kind: shape.value}}
    if shape.strict:  # vLLM's form has no word for it
        fields["response_format"] = {"type": "json_schema", "schema": shape.value, "strict": True}
    return fields
