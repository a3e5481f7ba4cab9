"""POST /v1/completions."""

from typing import Annotated

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from candelabra.api.generation import Delta, Token
from candelabra.api.jobs import Job, Planner, prepare
from candelabra.api.openai.body import UNSUPPORTED, Alternatives, Body
from candelabra.api.openai.reply import Reply
from candelabra.api.service import Service
from candelabra.api.transport import Json, parse
from candelabra.errors import RequestError


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: Annotated[int, Meta(ge=0)] | None = 16  # OpenAI's default; null runs to the context's end
    logprobs: Alternatives | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None

    def sources(self) -> list[str | list[int]]:
        """`prompt` is a text, a list of token ids, or a list of either."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        tokens = [item for item in self.prompt if isinstance(item, int)]
        batch = [item for item in self.prompt if not isinstance(item, int)]
        if tokens and batch:
            raise RequestError("`prompt` mixes token ids with whole prompts", "prompt")
        return batch or [tokens]


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def content(self, delta: Delta) -> Json:
        choice = self.job.choices[delta.index]
        content: Json = {"text": delta.text(), "logprobs": None}
        if choice.request.sampling.logprobs is not None:
            tokens = delta.echoed + delta.tokens
            content["logprobs"] = {
                "tokens": [self.job.tokenizer.label(token.id) for token in tokens],
                "token_logprobs": [token.logprobs.chosen if token.logprobs else None for token in tokens],
                "top_logprobs": [self._alternatives(token) for token in tokens],
                "text_offset": [token.offset for token in tokens],
            }
        if self.body.return_token_ids and delta.first:
            content["prompt_token_ids"] = choice.prompt.tokens
        return content

    def _alternatives(self, token: Token) -> dict[str, float] | None:
        """The likeliest tokens and the chosen one. Where two share a label, the likelier keeps it."""
        if token.logprobs is None:
            return None
        alternatives: dict[str, float] = {}
        for alternative, logprob in (*token.logprobs.top, (token.id, token.logprobs.chosen)):
            alternatives.setdefault(self.job.tokenizer.label(alternative), logprob)
        return alternatives


def plan_completion(planner: Planner, fields: Json) -> tuple[CompletionBody, Job]:
    body = parse(fields, CompletionBody, UNSUPPORTED | {"tools": ([],)})
    if body.max_tokens == 0 and not body.echo:
        raise RequestError("`max_tokens` may be 0 only together with `echo`", "max_tokens")
    options = body.options(body.max_tokens, body.logprobs, bool(body.echo))
    return body, planner.raw(body.sources(), body.add_special_tokens is not False, options)


async def completions(service: Service, request: Request, fields: Json) -> Response:
    """Continue a text or a list of tokens."""
    body, job = await prepare(service, request, plan_completion, fields)
    return await CompletionReply(service, body, job).respond(request)
