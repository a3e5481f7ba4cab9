"""POST /inference/v1/generate: tokens in, tokens out."""

from starlette.requests import Request
from starlette.responses import Response

from candelabra.api.common.body import least
from candelabra.api.common.table import refuse
from candelabra.api.generation import Delta, Token
from candelabra.api.http.errors import located
from candelabra.api.http.transport import Json
from candelabra.api.jobs import Job, JobBuilder, prepare
from candelabra.api.openai.completion_body import CompletionBody
from candelabra.api.openai.generate_body import GENERATE, ChatContext, GenerateBody
from candelabra.api.openai.reply import OpenAIReply
from candelabra.api.prompt.prompts import Prompt, check_tokens
from candelabra.api.service import Service
from candelabra.api.workers.pausable import yield_point

TAIL = 16  # tokens at a prompt's end that hold any opening tag of reasoning, and the newlines after it


class GenerateReply(OpenAIReply):
    """A completion's reply, with token ids in place of its text."""

    id_prefix = whole_object = chunk_object = "generate-tokens"

    def __init__(self, service: Service, body: GenerateBody, job: Job) -> None:
        self._params, self._wants_prompt = body.sampling_params, body.return_token_ids
        completion = CompletionBody(
            prompt=[],
            model=body.model,
            stream=body.stream,
            stream_options=body.stream_options,
            stop_token_ids=self._params.stop_token_ids,
            return_token_ids=True,
        )
        super().__init__(service, completion, job)
        self._head = {
            "request_id": f"{self.id_prefix}-{body.request_id or self._record.id}",
            "output_mode": "tokens",
            "created": self._head["created"],
            "model": self._head["model"],
        }
        self._echoed: list[Token] = []

    def preamble(self) -> Json:
        fields: Json = {"prompt_token_ids": self.job.choices[0].prompt.tokens} if self._wants_prompt else {}
        if (count := self._params.prompt_logprobs) is not None:
            fields["prompt_logprobs"] = [
                {entry["token_id"]: entry for entry in ranked(token, count)} or None for token in self._echoed
            ]
        return fields

    def content(self, delta: Delta) -> Json:
        self._echoed = self._echoed or delta.echoed
        if (count := self._params.logprobs) is None:
            return {"logprobs": None}
        rankings = (ranked(token, count) for token in delta.tokens)
        return {"logprobs": {"content": [ranking[0] | {"top_logprobs": ranking} for ranking in rankings]}}

    def _choice(self, delta: Delta) -> Json:
        choice = super()._choice(delta)
        return choice | {"finish_reason": "stop"} if delta.finish == "tool_calls" else choice


def ranked(token: Token, alternatives: int) -> list[Json]:
    """The token, and then the likeliest others. Its own rank is known only if it is among them."""
    yield_point()
    if token.logprobs is None:
        return []
    top = token.logprobs.top[:alternatives]
    ranks = {token_id: rank for rank, (token_id, _) in enumerate(top, 1)}
    return [
        {
            "token_id": token_id,
            "token": f"token_id:{token_id}",  # what older versions of vLLM have instead
            "logprob": logprob,
            "rank": ranks.get(token_id),
        }
        for token_id, logprob in ({token.id: token.logprobs.chosen} | dict(top)).items()
    ]


async def generate(service: Service, request: Request, fields: Json) -> Response:
    """Continue a list of tokens with more tokens. It takes what the render routes give."""
    body, job = await prepare(service, request, build_generate_job, fields)
    return await GenerateReply(service, body, job).respond(request)


def build_generate_job(builder: JobBuilder, fields: Json) -> tuple[GenerateBody, Job]:
    body = GENERATE.read(fields)
    tokens, options, budget = (
        body.token_ids,
        body.options(),
        least(body.sampling_params.thinking_token_budget),
    )
    check_tokens(tokens, builder.capacity.vocab, "token_ids")
    context = body.chat_context
    if context is None and (options.shape or budget is not None) and is_reasoning(builder, body):
        context = ChatContext(start="reasoning")
    if budget is not None and not body.reasoning_ended:
        check_budget(builder, context)
    if context is None:
        return body, builder.raw([tokens], False, options, field="token_ids")
    prompt = Prompt(
        tokens=tokens,
        start=context.start,
        may_think=context.may_think,
        budget=budget if context.start == "reasoning" else None,
        marks=tuple(sorted(mark for mark in context.marks if 0 < mark < len(tokens))),
    )
    with located("token_ids"):
        return body, builder.chat([context.conversation()], options, rendered=prompt)


def is_reasoning(builder: JobBuilder, body: GenerateBody) -> bool:
    """Whether the prompt ends inside the reasoning, which a grammar must then leave free."""
    if body.reasoning_ended is not None:
        return not body.reasoning_ended
    files = builder.model_files
    tail = b"".join(map(files.tokenizer.piece, body.token_ids[-TAIL:]))
    return tail.rstrip().endswith(files.reply_format.reasoning.open.encode())


def check_budget(builder: JobBuilder, context: ChatContext | None) -> None:
    """The ranks count from the reply's first token, and then force the closing tag's token."""
    files, param = builder.model_files, "sampling_params.thinking_token_budget"
    tags = files.reply_format.reasoning
    if context is None or context.may_think:
        refuse(param, f"unless the prompt ends in {tags.open}, or `reasoning_ended` says where it stands")
    if files.tokenizer.added_token(tags.close) is None:
        refuse(param, f"with a tokenizer in which {tags.close} is not one token")
