"""POST /v1/completions."""

from starlette.requests import Request
from starlette.responses import Response

from candelabra.api.generation import Delta, Token
from candelabra.api.http.transport import Json
from candelabra.api.jobs import Job, JobBuilder, prepare
from candelabra.api.openai.completion_body import CompletionBody
from candelabra.api.openai.fields import COMPLETIONS
from candelabra.api.openai.reply import OpenAIReply
from candelabra.api.service import Service
from candelabra.api.workers.pausable import yield_point

DEFAULT_MAX_TOKENS = 16  # OpenAI's. Null runs to the context's end.


class CompletionReply(OpenAIReply):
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
        yield_point()
        if token.logprobs is None:
            return None
        alternatives: dict[str, float] = {}
        for alternative, logprob in (*token.logprobs.top, (token.id, token.logprobs.chosen)):
            alternatives.setdefault(self.job.tokenizer.label(alternative), logprob)
        return alternatives


def build_completion_job(builder: JobBuilder, fields: Json) -> tuple[CompletionBody, Job]:
    body = COMPLETIONS.read(fields)
    if "max_tokens" not in fields and not body.token_limits():
        body.max_tokens = DEFAULT_MAX_TOKENS
    return body, builder.raw(body.sources(), body.add_special_tokens is not False, body.options())


async def completions(service: Service, request: Request, fields: Json) -> Response:
    """Continue a text or a list of tokens."""
    body, job = await prepare(service, request, build_completion_job, fields)
    return await CompletionReply(service, body, job).respond(request)
