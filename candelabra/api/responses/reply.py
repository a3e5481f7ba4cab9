"""A response and its events."""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from typing import Any

from msgspec import Struct, field
from msgspec.structs import asdict

from candelabra.api.common.block_reply import BlockReply
from candelabra.api.common.seal import seal
from candelabra.api.generation import Delta, run
from candelabra.api.http.errors import Overflow, describe, report
from candelabra.api.http.transport import Json, parse
from candelabra.api.jobs import Job
from candelabra.api.reply.parsing.call_gate import custom_input, whole_arguments
from candelabra.api.reply.parsing.pieces import Piece
from candelabra.api.responses.client_tools import call_fields
from candelabra.api.responses.logprobs import TextLogprobs
from candelabra.api.responses.tools import Origin
from candelabra.api.service import EngineInterface
from candelabra.api.tools import INPUT

PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
STREAMS = {"reasoning": "reasoning_text", "text": "output_text"}


class Echoed(Struct):
    """The fields of a request that its response repeats, with their defaults.

    Those with a type are repeated in it, so that a client that sent 12.0 reads 12.
    """

    background: bool = False
    instructions: Any = None
    max_output_tokens: int | None = None
    metadata: Any = {}
    parallel_tool_calls: bool = True
    previous_response_id: Any = None
    reasoning: Any = None
    store: bool = True
    temperature: float | None = None
    text: Any = field(default_factory=lambda: {"format": {"type": "text"}})
    tool_choice: Any = "auto"
    tools: Any = []
    top_logprobs: int = 0
    top_p: float | None = None
    truncation: Any = "disabled"


class Cancelled(Exception):
    """Ends the deltas of a response that was cancelled."""


def new_response(fields: Json, model: str) -> Json:
    given = {name: fields[name] for name in Echoed.__struct_fields__ if fields.get(name) is not None}
    if not isinstance(given.get("reasoning"), dict):  # another server's switch, which no SDK could read back
        given["reasoning"] = None
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "usage": None,
    } | asdict(parse(given, Echoed))


def failed(response: Json, error: Exception) -> Json:
    """The SDKs know only a few codes. Codex needs that of an overflow besides."""
    problem = describe(error)
    code = "invalid_prompt" if problem.status == 400 else "server_error"
    details = {"code": problem.code if isinstance(error, Overflow) else code, "message": problem.message}
    return response | {"status": "failed", "error": details}


def call_item(origin: Origin, text: str) -> Json:
    named = {"name": origin.name} | ({"namespace": origin.namespace} if origin.namespace else {})
    if origin.type == "function":
        return named | {"type": "function_call", "arguments": text}
    if origin.type != "custom":
        return call_fields(origin.type, whole_arguments(text) or {})
    return named | {"type": "custom_tool_call", INPUT: custom_input(text)}


class ResponsesReply(BlockReply):
    """A reply as a response object, or as the events that build it. It can be cancelled from outside."""

    def __init__(self, response: Json, origins: dict[str, Origin], job: Job, engine: EngineInterface) -> None:
        self._halt: asyncio.Future[Exception] = asyncio.Future()
        super().__init__(job, run(job, engine, self._halt))
        self._response, self._origins = response, origins
        self._numbers = itertools.count()
        self._item_id = ""
        self._logprobs = TextLogprobs(job)
        self._only_warms_up = job.options.max_tokens == 0
        self.on_end: Callable[[Json], None] = lambda response: None

    @property
    def running(self) -> bool:
        return bool(self._response["status"] == "in_progress")

    def cancel(self) -> None:
        if self.running:
            self.close_open_block(cut=True)
            self._end({"status": "cancelled"})
            self._halt.set_result(Cancelled())

    async def events(self) -> AsyncGenerator[list[Json], None]:
        try:
            async with aclosing(super().events()) as batches:
                async for batch in batches:
                    yield batch
        except Cancelled:
            yield [self._lifecycle("incomplete")]
        except Exception as error:
            self._end(failed(self._response, error))
            raise
        finally:
            self.cancel()  # if it still runs, its client has left

    def take(self, delta: Delta) -> Iterator[Json]:
        self._logprobs.add(delta)
        return super().take(delta) if self.running else iter(())

    def start(self) -> Iterator[Json]:
        yield self._lifecycle("created")
        yield self._lifecycle("in_progress")

    def open_block(self, piece: Piece) -> Iterator[Json]:
        self._item_id = f"{PREFIXES[piece.kind]}_{uuid.uuid4().hex}"
        self._logprobs.open_block(piece)
        if piece.call and self._origin(piece.call.name).type not in ("function", "custom"):
            return  # such an item has no empty form, so it is added when it is whole
        item = self._item(Piece(piece.kind, "", piece.call), "in_progress")
        yield self._about_item("output_item.added", item=item if piece.call else item | {"content": []})
        if not piece.call:
            yield self._about_part("content_part.added", part=item["content"][0])

    def fill_block(self, piece: Piece) -> Iterator[Json]:
        scores = self._logprobs.take(piece)
        if not piece.call:
            yield self._about_text(piece, "delta", scores, delta=piece.text)
        elif self._origin(piece.call.name).type == "function":
            yield self._about_item("function_call_arguments.delta", item_id=self._item_id, delta=piece.text)

    def close_block(self, block: Piece, cut: bool) -> Iterator[Json]:
        item = self._item(block, "incomplete" if cut else "completed")
        if not block.call:
            yield self._about_text(block, "done", self._logprobs.block, text=block.text)
            yield self._about_part("content_part.done", part=item["content"][0])
        elif INPUT in item:
            yield self._about_item("custom_tool_call_input.delta", item_id=self._item_id, delta=item[INPUT])
            yield self._about_item("custom_tool_call_input.done", item_id=self._item_id, input=item[INPUT])
        elif item["type"] != "function_call":
            yield self._about_item("output_item.added", item=item | {"status": "in_progress"})
        else:
            fields = {"item_id": self._item_id, "name": item["name"], "arguments": block.text}
            yield self._about_item("function_call_arguments.done", **fields)
        yield self._about_item("output_item.done", item=item)
        self._response["output"] = [*self._response["output"], item]

    def finish(self, last: Delta) -> Iterator[Json]:
        if last.finish == "length" and not self._only_warms_up:
            self._end({"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}})
        elif last.finish == "broken_call":  # none of OpenAI's reasons fits
            self._end({"status": "incomplete"})
        else:
            self._end({"status": "completed", "completed_at": int(time.time())})
        yield self._lifecycle(self._response["status"])

    def failure(self, error: Exception) -> Json:
        report(error)
        return self._lifecycle("failed")

    def keep_alive(self) -> Json:
        return self._lifecycle("in_progress")  # Codex's timer does not count comments

    def whole(self) -> Json:
        return dict(self._response)

    def frame(self, data: Json) -> bytes:
        return super().frame(data | {"sequence_number": next(self._numbers)})

    def _end(self, outcome: Json) -> None:
        usage = self.usage
        self._response |= outcome
        self._response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        }
        self.on_end(self.whole())

    def _origin(self, name: str) -> Origin:
        return self._origins.get(name) or Origin(name)

    def _item(self, block: Piece, status: str) -> Json:
        item: Json = {"id": self._item_id, "status": status}
        if block.call:
            return (
                item
                | {"call_id": f"call_{block.call.id}"}
                | call_item(self._origin(block.call.name), block.text)
            )
        part = {"type": STREAMS[block.kind], "text": block.text}
        if block.kind == "text":
            content: list[Json] = [{**part, "annotations": [], "logprobs": self._logprobs.block[:]}]
            return item | {"type": "message", "role": "assistant", "content": content}
        sealed = seal(block.text) if block.text else None
        return item | {"type": "reasoning", "summary": [], "content": [part], "encrypted_content": sealed}

    def _lifecycle(self, step: str) -> Json:
        return {"type": f"response.{step}", "response": self.whole()}

    def _about_item(self, step: str, **fields: object) -> Json:
        return {"type": f"response.{step}", "output_index": len(self._response["output"]), **fields}

    def _about_part(self, step: str, **fields: object) -> Json:
        return self._about_item(step, item_id=self._item_id, content_index=0, **fields)

    def _about_text(self, piece: Piece, step: str, scores: list[Json], **fields: object) -> Json:
        data = self._about_part(f"{STREAMS[piece.kind]}.{step}", **fields)
        return data | {"logprobs": scores} if piece.kind == "text" else data
