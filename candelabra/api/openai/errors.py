"""Any failure, in the shape that OpenAI's clients read."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from candelabra.api.service import Failed, Loading
from candelabra.api.transport import Json, JsonResponse
from candelabra.errors import CandelabraError, RequestError


def describe(error: Exception) -> tuple[int, Json]:
    """The status and the body."""
    status, message, param, code = 500, str(error), None, None
    match error:
        case RequestError():
            status, param, code = 400, error.param, error.code
        case HTTPException():
            status, message = error.status_code, error.detail
        case Loading():
            status, code = 503, "model_loading"
        case Failed():
            status, code = 503, "engine_failed"
        case _ if not isinstance(error, CandelabraError):
            message = "an internal error occurred; the server's log has the details"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


async def error_response(request: Request, error: Exception) -> Response:
    status, body = describe(error)
    response = JsonResponse(body, status)
    if isinstance(error, Loading):
        response.headers["Retry-After"] = "2"
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response
