"""POST /v1/chat/completions, for one conversation or a batch."""

from starlette.requests import Request
from starlette.responses import Response

from candelabra.api.generation import Delta, Token
from candelabra.api.http.errors import located
from candelabra.api.http.transport import Json
from candelabra.api.jobs import Job, JobBuilder, prepare
from candelabra.api.openai.chat_body import ChatBatchBody, ChatBody
from candelabra.api.openai.fields import CHAT, CHAT_BATCH
from candelabra.api.openai.reply import OpenAIReply
from candelabra.api.prompt.conversation import Conversation
from candelabra.api.prompt.tokenizer import Tokenizer
from candelabra.api.reply.parsing.call_gate import custom_input
from candelabra.api.reply.parsing.pieces import ParsedCall, blocks
from candelabra.api.service import Service
from candelabra.api.workers.pausable import yield_point


class ChatReply(OpenAIReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    # The official client would count twice any logprobs in a choice's first chunk.
    opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def __init__(self, service: Service, body: ChatBody | ChatBatchBody, job: Job) -> None:
        super().__init__(service, body, job)
        self._announced: set[str] = set()
        self._custom = {
            tool.custom.name for tool in body.tools or () if tool.type == "custom" and tool.custom
        }
        self._echoes = list(map(body.echoed, body.histories()))

    def preamble(self) -> Json:
        return {"prompt_token_ids": self.job.choices[0].prompt.tokens} if self.body.return_token_ids else {}

    def content(self, delta: Delta) -> Json:
        text = (self._echoes[delta.index // self.job.options.n] if delta.first else "") + delta.text()
        calls = [self._call(piece.call, piece.text) for piece in blocks(delta.pieces) if piece.call]
        message: Json = {}
        if not self.body.stream:
            message = {"role": "assistant", "content": None if calls and not text else text}
        elif text:  # some clients take any content for the end of reasoning
            message["content"] = text
        if reasoning := delta.text("reasoning"):
            # The first is DeepSeek's and llama.cpp's name, the second vLLM's, Ollama's and OpenRouter's.
            message["reasoning_content"] = message["reasoning"] = reasoning
        if calls:
            message["tool_calls"] = calls
        scores = [token_score(self.job.tokenizer, token) for token in delta.tokens if token.logprobs]
        return {
            "delta" if self.body.stream else "message": message,
            "logprobs": {"content": scores} if scores else None,
        }

    def _call(self, call: ParsedCall, arguments: str) -> Json:
        place = {"index": call.index} if self.body.stream else {}
        if call.name in self._custom:  # it is never eager, so all of it comes at once
            custom = {"name": call.name, "input": custom_input(arguments)}
            return place | {"id": f"call_{call.id}", "type": "custom", "custom": custom}
        if call.id in self._announced:  # clients join all that they get, names too
            return place | {"function": {"arguments": arguments}}
        self._announced.add(call.id)
        function = {"name": call.name, "arguments": arguments}
        return place | {"id": f"call_{call.id}", "type": "function", "function": function}


def token_score(tokenizer: Tokenizer, token: Token) -> Json:
    """A token's logprob and its alternatives, as chat and Responses give them."""

    def score(token: int, logprob: float) -> Json:
        yield_point()
        return {"token": tokenizer.label(token), "logprob": logprob, "bytes": list(tokenizer.piece(token))}

    assert token.logprobs
    alternatives = [score(*alternative) for alternative in token.logprobs.top]
    return score(token.id, token.logprobs.chosen) | {"top_logprobs": alternatives}


def build_chat_job(builder: JobBuilder, fields: Json) -> tuple[ChatBody, Job]:
    body = CHAT.read(fields)
    return body, builder.chat([body.conversation(body.messages)], body.options())


def build_batch_job(builder: JobBuilder, fields: Json) -> tuple[ChatBatchBody, Job]:
    body = CHAT_BATCH.read(fields)
    total = len(body.messages)

    def conversation(index: int) -> Conversation:
        with located("messages", index, total):
            return body.conversation(body.messages[index])

    return body, builder.chat(map(conversation, range(total)), body.options(), total)


async def chat_completions(service: Service, request: Request, fields: Json) -> Response:
    """Reply to a conversation, in OpenAI's chat dialect."""
    return await ChatReply(service, *await prepare(service, request, build_chat_job, fields)).respond(request)


async def chat_batch(service: Service, request: Request, fields: Json) -> Response:
    """Reply to several conversations, with one choice for each."""
    return await ChatReply(service, *await prepare(service, request, build_batch_job, fields)).respond(
        request
    )
