"""POST /v1/chat/completions."""

import asyncio
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from candelabra.api.generation import Delta, Job
from candelabra.api.openai.body import Alternatives, Body, parse
from candelabra.api.openai.reply import Reply
from candelabra.api.prompts import Prompter
from candelabra.api.service import Service
from candelabra.api.template import Message
from candelabra.api.transport import Json, read_body
from candelabra.errors import RequestError

MaxTokens = Annotated[int, Meta(ge=1)]


class Part(Struct):
    type: str
    text: str | None = None

    def as_text(self) -> str:
        if self.type != "text":
            raise RequestError(f"content of type `{self.type}` is not supported: send only text", "messages")
        if self.text is None:
            raise RequestError("a text part needs its `text`", "messages")
        return self.text


class Function(Struct):
    name: str
    arguments: str | Json = ""


class Call(Struct):
    function: Function
    id: str = ""

    def for_template(self) -> Json:
        arguments = self.function.arguments
        if isinstance(arguments, str):  # the wire has JSON text; templates expect the object
            try:
                arguments = msgspec.json.decode(arguments or "{}", type=Json)
            except (msgspec.DecodeError, RecursionError):
                raise RequestError("a tool call's `arguments` must be a JSON object", "messages") from None
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Message:
        content = self.content or ""
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "".join(part.as_text() for part in content),
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.for_template() for call in self.tool_calls or ()] or None,
            "tool_call_id": self.tool_call_id,
        }
        return {key: value for key, value in message.items() if value is not None}


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    max_tokens: MaxTokens | None = None
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    # The official client would count twice any logprobs in a choice's first chunk.
    opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def preamble(self) -> Json:
        return {"prompt_token_ids": self.job.choices[0].prompt.tokens} if self.body.return_token_ids else {}

    def content(self, delta: Delta) -> Json:
        message = {} if self.body.stream else {"role": "assistant"}
        if delta.text or not self.body.stream:  # some clients take any content for the end of reasoning
            message["content"] = delta.text
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        scores = [
            self._score(token.id, token.logprobs.chosen)
            | {"top_logprobs": [self._score(*alternative) for alternative in token.logprobs.top]}
            for token in delta.tokens
            if token.logprobs
        ]
        return {
            "delta" if self.body.stream else "message": message,
            "logprobs": {"content": scores} if scores else None,
        }

    def _score(self, token: int, logprob: float) -> Json:
        return {
            "token": self.tokenizer.label(token),
            "logprob": logprob,
            "bytes": list(self.tokenizer.piece(token)),
        }


async def chat_completions(service: Service, request: Request) -> Response:
    fields = await read_body(request)
    checkpoint, capacity = service.ready()

    def prepare() -> tuple[ChatBody, Job]:
        body = parse(fields, ChatBody)
        if body.top_logprobs and not body.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        messages = [message.for_template() for message in body.messages]
        prompt = Prompter(checkpoint, capacity).chat(messages, body.chat_template_kwargs or {})
        max_tokens = body.max_completion_tokens or body.max_tokens
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        return body, body.job([prompt], checkpoint, capacity, max_tokens, logprobs)

    body, job = await asyncio.to_thread(prepare)
    return await ChatReply(service, checkpoint.tokenizer, body, job).respond(request)
