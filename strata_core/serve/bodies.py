"""Reads a request's JSON, and writes a reply's, whole or as server-sent events."""

import json
from collections.abc import AsyncIterator, Iterable, Mapping

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from strata_core.protocols.request import Reply, Request
from strata_core.serve.errors import ApiError, api_error
from strata_core.serve.job import Job
from strata_core.text.conversation import Json

# A body may hold this much, and more for each token of the context: several times what text takes in escaped JSON.
_BODY_BYTES, _BODY_BYTES_PER_TOKEN = 1 << 20, 32
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


async def read_object(request: HttpRequest, context: int) -> Json:
    # A browser sends the types of HTML forms from any page without asking the server first, but not this one.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "the request must have the header 'Content-Type: application/json'")
    try:
        body = json.loads(await _read(request, _BODY_BYTES + _BODY_BYTES_PER_TOKEN * context))
    except RecursionError:
        raise ApiError(400, "the body's JSON is nested too deeply") from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error!s:.200}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object")
    return body


async def _read(request: HttpRequest, limit: int) -> bytearray:
    too_large = ApiError(413, f"the body is larger than the limit of {limit:,} bytes", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
    except ClientDisconnect:
        raise ApiError(400, "the body was cut short") from None
    return body


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Returns a JSON response. Starlette's own fails on a lone surrogate, which a file name or a request may hold."""
    return Response(json.dumps(body), status, headers, "application/json")


def error_response(error: ApiError, api: type[Request]) -> Response:
    return json_response(error.body(api), error.status, _ERROR_HEADERS.get(error.status))


async def event_stream(job: Job, reply: Reply, api: type[Request]) -> AsyncIterator[bytes]:
    """Yields a job's server-sent events. The status is already sent, so an error is the last event."""
    try:
        yield _events(reply.start())
        async for deltas in job.batches():
            yield _events(event for delta in deltas for event in reply.push(delta)) if deltas else b": working\n\n"
        yield _events(reply.end()) + b"data: [DONE]\n\n" * reply.ends_with_done
    except Exception as error:
        yield _events([reply.failure(api_error(error).body(api))])


def _events(events: Iterable[Json]) -> bytes:
    named = ((f"event: {event['type']}\n" if "type" in event else "", json.dumps(event)) for event in events)
    return "".join(f"{name}data: {data}\n\n" for name, data in named).encode()
