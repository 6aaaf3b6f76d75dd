"""The HTTP endpoints."""

import asyncio
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from strata_core.serve import metrics
from strata_core.serve.access import Access
from strata_core.serve.errors import ApiError
from strata_core.serve.queries import read_query
from strata_core.serve.replies import Reply
from strata_core.serve.worker import Job, Worker

# A body may hold this much, and more for each token of the context: several times what text takes in escaped JSON.
_BODY_BYTES, _BODY_BYTES_PER_TOKEN = 1 << 20, 32
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def _json(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Returns a JSON response. Starlette's own fails on a lone surrogate, which a file name or a request may hold."""
    return Response(json.dumps(body), status, headers, "application/json")


def _refusal(error: ApiError) -> Response:
    return _json(error.body, error.status, _ERROR_HEADERS.get(error.status))


async def _body(request: Request, limit: int) -> bytes:
    # A browser sends the types of HTML forms from any page without asking the server first, but not this one.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "the request must have the header 'Content-Type: application/json'")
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
    return bytes(body)


@dataclass(frozen=True)
class _Completions:
    """The completion routes, as plain ASGI so that one watch for a disconnect lasts from the queue to the last byte."""

    engine: Worker
    model_name: str
    is_chat: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await _body(Request(scope, receive), _BODY_BYTES + _BODY_BYTES_PER_TOKEN * self.engine.capacity)
            await self._answer(self.engine.submit(read_query(body, self.is_chat)), scope, receive, send)
        except ApiError as error:
            await _refusal(error)(scope, receive, send)

    async def _answer(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self.engine.abandon(job)

        watcher = asyncio.create_task(watch())
        try:
            reply = Reply(job, await job.accepted(), self.model_name)
            if job.query.is_streamed:
                headers = {"Cache-Control": "no-cache"}
                await StreamingResponse(reply.events(), 200, headers, "text/event-stream").stream_response(send)
            else:
                await _json(await reply.whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self.engine.abandon(job)


def build_app(engine: Worker, model_name: str, access: Access) -> ASGIApp:
    card = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "strata"}

    async def models(_: Request) -> Response:
        return _json({"object": "list", "data": [card]})

    async def model(request: Request) -> Response:
        if (name := request.path_params["name"]) != model_name:
            return _refusal(ApiError(404, f"the model is {model_name!r}, not {name!r:.80}", code="model_not_found"))
        return _json(card)

    async def figures(_: Request) -> Response:
        return Response(metrics.metrics_text(engine), media_type=metrics.MEDIA_TYPE)

    routes = [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/completions", _Completions(engine, model_name, False), methods=["POST"]),
        Route("/v1/chat/completions", _Completions(engine, model_name, True), methods=["POST"]),
        Route("/metrics", figures),
    ]

    async def unrouted(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        served = ", ".join(f"{min(route.methods or ())} {route.path_format}" for route in routes)
        message = f"there is no {request.method:.20} {request.scope['path']!r:.80}; the endpoints are {served}"
        return _json(ApiError(error.status_code, message).body, error.status_code, error.headers)

    routed = Starlette(routes=routes, exception_handlers={HTTPException: unrouted})

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            access.check(Headers(scope=scope))
        except ApiError as error:
            await _refusal(error)(scope, receive, send)
        else:
            await routed(scope, receive, send)

    return guarded
