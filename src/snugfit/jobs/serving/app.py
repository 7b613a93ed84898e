"""The ASGI app: a request's way through the key, the limits and its handler."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import prometheus_client
import pydantic_core
from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import Receive, Scope, Send

from snugfit.jobs.serving.access import Access
from snugfit.jobs.serving.bodies import parse
from snugfit.jobs.serving.errors import HEADERS, Refusal
from snugfit.jobs.serving.model import Call, ServedModel
from snugfit.jobs.serving.routes import ROUTES, Route, openapi

BODY_SECONDS = 30  # so that a stalled upload holds neither its place nor a shutdown for ever
_DRAIN_SECONDS = 2
_IS_READ = "snugfit.body_is_read"  # a key of the ASGI scope
_HUNG_UP = 499  # nginx's status for it, which only the metrics see

Endpoint = Callable[[Request], Awaitable[Response]]


def create_app(model: ServedModel, access: Access) -> Starlette:
    app, routes = _App(model, access), []
    # A route that the model lacks comes last, to refuse what no other has taken.
    for route in sorted(ROUTES, key=lambda route: not route.serves(model.task)):
        for path in route.paths:
            endpoint = app.guarded(
                path, partial(app.answer, route), route.is_public, route.is_openai
            )
            routes.append(routing.Route(path, endpoint, methods=[route.method]))
    routes += [
        routing.Route("/", app.guarded("/", app.page, is_public=True)),
        routing.Route("/metrics", app.guarded("/metrics", app.metrics)),
        routing.Route("/openapi.json", app.guarded("/openapi.json", app.description)),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _no_route})


class _App:
    def __init__(self, model: ServedModel, access: Access) -> None:
        self._model, self._access, self._active = model, access, 0
        self._page = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        self._description = openapi(model.task, bool(access.key))
        model.metrics.active.set_function(lambda: self._active)

    def guarded(
        self, path: str, endpoint: Endpoint, is_public: bool = False, is_openai: bool = False
    ) -> Endpoint:
        """Add the key's check, the error replies and the metrics."""
        metrics = self._model.metrics

        async def respond(request: Request) -> Response:
            started = time.perf_counter()
            try:
                if not is_public:
                    self._access.check(request.headers)
                response = await endpoint(request)
            except ClientDisconnect:
                response = Response(status_code=_HUNG_UP)
            except Exception as error:
                refusal = Refusal.of(error)
                # Or it and its frames, which hold the body, would keep each other alive.
                status, error.__traceback__ = refusal.status, None
                response = _Refused(refusal.body(is_openai), status, HEADERS.get(status))
            metrics.requests.labels(path, response.status_code).inc()
            metrics.seconds.labels(path).observe(time.perf_counter() - started)
            return response

        return respond

    async def answer(self, route: Route, request: Request) -> Response:
        call, options = Call(self._model), self._model.options
        if not route.serves(task := self._model.task):
            raise Refusal(424, f"A model for {task} has no such route. See /openapi.json.")
        if route.body is None:
            return JSONResponse(await route.handler(call))
        if self._active >= options.max_requests:
            raise Refusal(429, f"The server is busy with {self._active:,} requests. Try again.")
        self._active += 1
        try:
            body = parse(route.body, await _read(request, options.max_body_bytes))
            reply = await _while_connected(request, route.handler(call, body))
        finally:
            self._active -= 1
        self._model.metrics.truncated.inc(call.truncated)
        used = {"x-compute-tokens": str(call.tokens), "x-truncated-inputs": str(call.truncated)}
        return _Reply(reply, route.status, used)

    async def page(self, _: Request) -> Response:
        return HTMLResponse(self._page)

    async def metrics(self, _: Request) -> Response:
        text = prometheus_client.generate_latest(self._model.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def description(self, _: Request) -> Response:
        return JSONResponse(self._description)


async def _read(request: Request, limit: int) -> bytes:
    """Read a body, and refuse it as soon as its header or its chunks pass the limit."""
    chunks, size, stated = [], 0, int(request.headers.get("content-length", 0))
    if stated <= limit:
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while size <= limit and not request.scope.get(_IS_READ):
                    if (message := await request.receive())["type"] == "http.disconnect":
                        raise ClientDisconnect
                    chunks.append(message["body"])
                    size += len(message["body"])
                    request.scope[_IS_READ] = not message["more_body"]
        except TimeoutError:
            raise Refusal(408, f"The body did not arrive in {BODY_SECONDS} seconds.") from None
    if max(stated, size) > limit:
        raise Refusal(413, f"The body is over {limit:,} bytes, which --max-body-bytes sets.")
    return b"".join(chunks)


async def _while_connected(request: Request, work: Coroutine[Any, Any, Any]) -> Any:
    """Await the work, but cancel it if the client hangs up, so that its rows leave the queue."""
    tasks = working, _ = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        for task in tasks:
            task.cancel()


class _Reply(JSONResponse):
    def render(self, content: Any) -> bytes:
        """Write floats several times as fast as `json`, which is left to refuse NaN."""
        text = pydantic_core.to_json(content)
        return super().render(content) if b"NaN" in text or b"Infinity" in text else text


class _Refused(JSONResponse):
    """An error reply, which is sent at once and then waits a little for the rest of the body.

    Closing on a client that is still sending would give it a reset in place of the reply.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"status": self.status_code, "headers": self.raw_headers}
        await send({"type": "http.response.start", **start})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        if not scope.get(_IS_READ):
            with suppress(TimeoutError):
                async with asyncio.timeout(_DRAIN_SECONDS):
                    while (await receive()).get("more_body"):
                        pass
        await send({"type": "http.response.body"})


async def _no_route(_: Request, error: Any) -> Response:
    refusal = Refusal(error.status_code, f"{error.detail}. /openapi.json lists the routes.")
    return _Refused(refusal.body(), error.status_code, error.headers)
