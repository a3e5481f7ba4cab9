"""POST /generative_scoring: how likely a label is as the next token, as rerankers and classifiers ask."""

import math
import time
from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from candelabra.api.generation import Delta, TokenUsage, collect, run
from candelabra.api.http import limits
from candelabra.api.http.errors import located
from candelabra.api.http.record import current_record
from candelabra.api.http.transport import Json, JsonResponse, parse, while_connected
from candelabra.api.jobs import Job, JobBuilder, prepare
from candelabra.api.options import Options
from candelabra.api.prompt.prompts import check_tokens
from candelabra.api.reply.sampling import SamplingOptions
from candelabra.api.service import Service


class ScoringBody(Struct, kw_only=True):
    model: str | None = None
    query: str | list[int]
    items: Annotated[list[str | list[int]], Meta(min_length=1)]
    label_token_ids: Annotated[list[int], Meta(min_length=1)]
    apply_softmax: bool | None = None
    item_first: bool | None = None
    add_special_tokens: bool | None = None
    cache_salt: Annotated[str, Meta(min_length=1)] | None = None  # read by owner.py
    priority: int | None = None  # likewise


async def generative_scoring(service: Service, request: Request, fields: Json) -> Response:
    """For a query joined with each item, the probability that the first label comes next."""
    body, job = await prepare(service, request, build_scoring_job, fields)
    choices = await while_connected(request.receive, collect(run(job, service.engine)))
    prompt_tokens = TokenUsage(job).prompt
    return JsonResponse(
        {
            "id": f"generative-scoring-{current_record().id}",
            "object": "list",
            "created": int(time.time()),
            "model": service.model_name(body.model),
            "data": [{"index": c.index, "object": "score", "score": score(c, body)} for c in choices],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": len(choices),
                "total_tokens": prompt_tokens + len(choices),
            },
        }
    )


def build_scoring_job(builder: JobBuilder, fields: Json) -> tuple[ScoringBody, Job]:
    body, vocab = parse(fields, ScoringBody), builder.capacity.vocab
    limits.CHOICES.check(len(body.items), "items")
    limits.LABELS.check(len(body.label_token_ids), "label_token_ids")
    check_tokens(body.label_token_ids, vocab, "label_token_ids")
    with located("query"):
        query = builder.prompt_builder.raw(body.query, body.add_special_tokens is not False).tokens
    check_tokens(query, vocab, "query")

    prompts: list[str | list[int]] = []
    total = 0
    for index, source in enumerate(body.items):
        with located("items", index, len(body.items)):
            item = builder.prompt_builder.raw(source, add_special_tokens=False).tokens
        total += len(query) + len(item)
        limits.TOKENS.check(total, "items")  # before the query is copied for each of them
        prompts.append(item + query if body.item_first else query + item)

    labels = body.label_token_ids[:1] if body.apply_softmax is False else body.label_token_ids
    greedy = SamplingOptions(temperature=0)  # the cheapest way to a token that nobody reads
    options = Options(sampling=greedy, max_tokens=1, logprobs=0, labels=tuple(dict.fromkeys(labels)))
    return body, builder.raw(prompts, False, options, field="items")


def score(choice: Delta, body: ScoringBody) -> float:
    [token] = choice.tokens
    assert token.logprobs
    logprobs = dict(token.logprobs.top)
    first = logprobs[body.label_token_ids[0]]
    if body.apply_softmax is False:
        return math.exp(first)
    best = max(logprobs.values())  # all labels may be too unlikely for a float
    return math.exp(first - best) / sum(math.exp(logprob - best) for logprob in logprobs.values())
