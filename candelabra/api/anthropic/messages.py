"""POST /v1/messages and /v1/messages/count_tokens."""

import uuid
from collections.abc import Iterator

from starlette.requests import Request
from starlette.responses import Response

from candelabra.api.anthropic.body import MessagesBody
from candelabra.api.anthropic.fields import MESSAGES
from candelabra.api.common.block_reply import BlockReply
from candelabra.api.common.seal import seal
from candelabra.api.generation import Delta, run
from candelabra.api.http.errors import anthropic_error, describe, report
from candelabra.api.http.transport import Json, JsonResponse
from candelabra.api.jobs import Job, JobBuilder, prepare
from candelabra.api.reply.parsing.call_gate import whole_arguments
from candelabra.api.reply.parsing.pieces import Piece
from candelabra.api.service import Service
from candelabra.errors import RequestError

SIGNATURE = "unsigned"  # clients want one, and only hand it back
EAGER_CALLS = "fine-grained-tool-streaming"  # the beta that makes `eager_input_streaming` the default
STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "broken_call": "max_tokens",
}
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    """A reply as Anthropic's message, or as the events that build it."""

    def __init__(self, service: Service, body: MessagesBody, job: Job) -> None:
        super().__init__(job, run(job, service.engine))
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": service.model_name(body.model),
        }
        self._omits_thinking = body.omits_thinking
        self._may_fill_context = job.choices[0].may_fill_context
        self._content: list[Json] = []
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def open_block(self, piece: Piece) -> Iterator[Json]:
        yield self._about_block("start", content_block=content_block(Piece(piece.kind, "", piece.call)))

    def fill_block(self, piece: Piece) -> Iterator[Json]:
        kind, field = DELTAS[piece.kind]
        if not (piece.kind == "reasoning" and self._omits_thinking):
            yield self._about_block("delta", delta={"type": kind, field: piece.text})

    def close_block(self, block: Piece, cut: bool) -> Iterator[Json]:
        content = content_block(block)
        if block.kind == "reasoning":
            if self._omits_thinking:
                content |= {"thinking": "", "signature": seal(block.text)}
            yield self._about_block(
                "delta", delta={"type": "signature_delta", "signature": content["signature"]}
            )
        yield self._about_block("stop")
        self._content.append(content)

    def finish(self, last: Delta) -> Iterator[Json]:
        if isinstance(last.stop, str):
            self._ending = {"stop_reason": "stop_sequence", "stop_sequence": last.stop}
        elif last.finish == "length" and self._may_fill_context:
            self._ending["stop_reason"] = "model_context_window_exceeded"
        else:
            self._ending["stop_reason"] = STOP_REASONS[last.finish or "stop"]
        yield {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, error: Exception) -> Json:
        return anthropic_error(report(error))

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def whole(self) -> Json:
        return self._head | {"content": self._content[:], **self._ending, "usage": self._usage()}

    def _about_block(self, step: str, **fields: Json) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._content), **fields}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.usage.prompt - self.usage.cached,
            "cache_read_input_tokens": self.usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.completion,
        }


def content_block(block: Piece) -> Json:
    if block.call:
        return {
            "type": "tool_use",
            "id": f"toolu_{block.call.id}",
            "name": block.call.name,
            "input": whole_arguments(block.text) or {},
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE if block.text else ""}
    return {"type": "text", "text": block.text}


async def messages(service: Service, request: Request, fields: Json) -> Response:
    """Reply to a conversation, in Anthropic's dialect."""

    def build_job(builder: JobBuilder, fields: Json) -> tuple[MessagesBody, Job]:
        # Anthropic's clients complete the JSON of half a call, so they get one only if they ask for that.
        eager = any(EAGER_CALLS in betas for betas in request.headers.getlist("anthropic-beta"))
        body = MESSAGES.read(fields)
        return body, builder.chat([body.conversation(eager)], body.options())

    try:
        body, job = await prepare(service, request, build_job, fields)
    except RequestError as error:
        if error.param != "thread":
            raise
        return thread_not_found(error)
    return await MessagesReply(service, body, job).respond(request, bool(body.stream))


def thread_not_found(error: RequestError) -> Response:
    """The SDK's tool runner sends only its new messages, until this code makes it send them all."""
    body = anthropic_error(describe(error))
    body["error"]["details"] = {"error_code": "thread_not_found"}
    return JsonResponse(body, 400)


async def count_tokens(service: Service, request: Request, fields: Json) -> Response:
    """The length of a Messages request's prompt."""

    def count(builder: JobBuilder, fields: Json) -> int:
        body = MESSAGES.read(fields)
        return len(builder.chat_tokens(body.conversation(), body.options()))

    return JsonResponse({"input_tokens": await prepare(service, request, count, fields)})
