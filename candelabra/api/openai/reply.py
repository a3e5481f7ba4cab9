"""Answer a job, as a stream of chunks or as their sum. Chat and completions differ only in their choices."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from candelabra.api.generation import Delta, TokenUsage, collect, run, with_progress
from candelabra.api.http.errors import openai_error, report
from candelabra.api.http.record import current_record
from candelabra.api.http.transport import EventStream, Json, JsonResponse, event, while_connected
from candelabra.api.jobs import Job
from candelabra.api.openai.body import StreamOptions
from candelabra.api.openai.chat_body import ChatFields
from candelabra.api.openai.completion_body import CompletionBody
from candelabra.api.service import Service
from candelabra.runtime.tracker import PromptProgress, choice_timings


class OpenAIReply(ABC):
    """Runs a job and writes its deltas in OpenAI's shapes. A subclass gives the fields of a choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    opening: Json | None = None  # a chunk of its own at the start of each streamed choice

    def __init__(self, service: Service, body: ChatFields | CompletionBody, job: Job) -> None:
        self.body, self.job = body, job
        self._deltas = run(job, service.engine)
        self._usage = TokenUsage(job)
        self._record = current_record()
        always = StreamOptions(include_usage=True, continuous_usage_stats=True)
        self._stream_options = always if service.settings.always_usage else body.stream_options
        self._head = {
            "id": f"{self.id_prefix}-{self._record.id}",  # as in vLLM
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": service.model_name(body.model),
        }

    @abstractmethod
    def content(self, delta: Delta) -> Json:
        """The endpoint's own fields of a choice."""

    def preamble(self) -> Json:
        """The endpoint's own fields of the whole reply, or of its first chunk."""
        return {}

    async def respond(self, request: Request) -> Response:
        if self.body.stream:
            return EventStream(self._events(), keep_alive=lambda: b": keep-alive\n\n")
        choices = await while_connected(request.receive, collect(self._deltas))
        if self.job.options.logprobs is None:
            return self._whole(choices)
        tokens = sum(len(choice.echoed) + len(choice.tokens) for choice in choices)
        return await while_connected(request.receive, self.job.spell(partial(self._whole, choices), tokens))

    def _whole(self, choices: list[Delta]) -> Response:
        fields = {"choices": list(map(self._choice, choices)), "usage": self._totals()}
        return JsonResponse(self._head | self.preamble() | fields | self._timings())

    async def _events(self) -> AsyncGenerator[bytes, None]:
        head, options = self._head | self.preamble(), self._stream_options or StreamOptions()

        def chunk(choice: Json) -> bytes:
            usage = {"usage": self._totals()} if options.continuous_usage_stats else {}
            return event(head | {"choices": [choice]} | usage | self._timings())

        tracker = self._record.tracker
        deltas = with_progress(self._deltas, tracker) if self.body.return_progress else self._deltas
        try:
            async with aclosing(deltas):
                async for delta in deltas:
                    if isinstance(delta, PromptProgress):
                        empty = {"index": 0, **self.content(Delta(index=0)), "finish_reason": None}
                        yield event(self._head | {"choices": [empty], "prompt_progress": delta._asdict()})
                        continue
                    if delta.first and self.opening:
                        yield chunk({"index": delta.index, **self.opening})
                        head = self._head
                    write = partial(self._choice, delta)
                    yield chunk(await self.job.spell(write, len(delta.echoed)) if delta.echoed else write())
                    head = self._head
            if options.include_usage:
                yield event(head | {"choices": [], "usage": self._totals()} | self._timings())
        except Exception as error:  # the status line has gone, so only an event can tell
            yield event(openai_error(report(error)))
        yield b"data: [DONE]\n\n"

    def _choice(self, delta: Delta) -> Json:
        self._usage.add(delta)
        # `length` is the only reason that tells OpenAI's clients not to trust what they have received.
        finish = "length" if delta.finish == "broken_call" else delta.finish
        choice = {"index": delta.index, **self.content(delta), "finish_reason": finish}
        if delta.finish:  # as in vLLM, the model's own end of turn is not named
            asked = isinstance(delta.stop, str) or delta.stop in (self.body.stop_token_ids or ())
            choice["stop_reason"] = delta.stop if asked else None
        if self.body.return_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
        return choice

    def _timings(self) -> Json:
        if not self.body.timings_per_token:
            return {}
        return {"timings": choice_timings(*self._record.tracker.choices[0])}

    def _totals(self) -> Json:
        return {
            "prompt_tokens": self._usage.prompt,
            "completion_tokens": self._usage.completion,
            "total_tokens": self._usage.prompt + self._usage.completion,
            "prompt_tokens_details": {"cached_tokens": self._usage.cached},
            "completion_tokens_details": {"reasoning_tokens": self._usage.reasoning},
            # Not among the details above, which cost trackers take for shares of the reply's tokens.
            "drafts": {
                "accepted": self._usage.accepted,
                "rejected": self._usage.drafted - self._usage.accepted,
            },
        }
