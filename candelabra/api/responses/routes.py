"""POST /v1/responses, and the routes of stored responses."""

import asyncio

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from candelabra.api.backlog import Backlog
from candelabra.api.http.errors import Overflow, report
from candelabra.api.http.owner import key_of, owner_of
from candelabra.api.http.record import current_record
from candelabra.api.http.transport import Json, JsonResponse, event
from candelabra.api.jobs import Job, JobBuilder, prepare
from candelabra.api.responses.body import ResponsesBody
from candelabra.api.responses.fields import RESPONSES
from candelabra.api.responses.reply import ResponsesReply, failed, new_response
from candelabra.api.responses.store import ResponseStore
from candelabra.api.responses.tools import Origin, flatten
from candelabra.api.service import Service
from candelabra.errors import RequestError


class Responses:
    """The routes, which share one store."""

    def __init__(self, backlog: Backlog) -> None:
        self._store = ResponseStore(backlog)
        self._background: set[asyncio.Task[None]] = set()  # the loop itself holds tasks only weakly

    async def create(self, service: Service, request: Request, fields: Json) -> Response:
        """Reply to a conversation, in OpenAI's Responses dialect."""
        response = new_response(fields, service.model_name(fields.get("model")))
        try:
            body, origins, history, job = await prepare(service, request, self._build_job, fields)
        except Overflow as overflow:
            if not fields.get("stream"):
                raise
            report(overflow)
            return overflow_stream(response, overflow)
        reply = ResponsesReply(response, origins, job, service.engine)
        if history is not None:
            self._store.add(reply, history, key_of(request), owner_of(request, fields), bool(body.background))
        if not body.background:
            return await reply.respond(request, bool(body.stream))
        self._background.add(task := asyncio.create_task(unattended(reply)))
        task.add_done_callback(self._background.remove)
        current_record().background = task
        return JsonResponse(reply.whole())

    async def retrieve(self, service: Service, request: Request) -> Response:
        """A stored response."""
        if request.query_params.get("stream") == "true":
            raise RequestError("a stored response cannot be streamed", "stream", "unsupported_parameter")
        read = self._store.get if request.method == "HEAD" else self._store.fetch
        return Response(read(request.path_params["id"], key_of(request)), media_type=JsonResponse.media_type)

    async def cancel(self, service: Service, request: Request) -> Response:
        """End a stored response that is still running."""
        self._store.cancel(request.path_params["id"], key_of(request))
        return await self.retrieve(service, request)

    def _build_job(
        self, builder: JobBuilder, fields: Json
    ) -> tuple[ResponsesBody, dict[str, Origin], bytes | None, Job]:
        body = RESPONSES.read(fields)
        previous = body.previous_response_id
        items = self._store.history(previous, builder.owner) if previous else []
        items += self._store.resolve(body.items(), builder.owner)
        tools = flatten(body.tools or [])
        job = builder.chat([body.conversation(items, [tool for tool, _ in tools])], body.options())
        history = None if body.store is False else msgspec.json.encode(items)
        return body, {tool.name: origin for tool, origin in tools}, history, job


async def unattended(reply: ResponsesReply) -> None:
    try:
        await reply.complete()
    except Exception as error:  # the stored response tells its client
        report(error)


def overflow_stream(response: Json, overflow: Overflow) -> Response:
    """Codex compacts its history only on hearing of an overflow in this form."""
    events = [
        {"type": "response.created", "response": response, "sequence_number": 0},
        {"type": "response.failed", "response": failed(response, overflow), "sequence_number": 1},
    ]
    return Response(b"".join(event(data, named=True) for data in events), media_type="text/event-stream")
