"""The HTTP application. Every request takes one path: identify, parse, handle, count, log."""

import asyncio
import functools
import time

import msgspec
import structlog
from aiohttp import web

from gpunode.api import driver, gpus, node, openapi, parsing, problems, volumes
from gpunode.api.access import Access, Caller, Credentials
from gpunode.api.route import Call, Route, Routes, answer
from gpunode.config import MetricsConfig
from gpunode.errors import Error, MethodNotAllowed, NotFound
from gpunode.metrics import exporter
from gpunode.node.node import VERSION, LocalNode

log = structlog.get_logger()


class Api:
    def __init__(self, local: LocalNode, credentials: Credentials, metrics: MetricsConfig) -> None:
        self._node = local
        self._exporter = exporter.Exporter(local)
        self._routes = Routes([*node.routes, *gpus.routes, *driver.routes, *volumes.routes])
        self._routes.add("GET", "/metrics", Access.PUBLIC, {200: "text/plain"})(self.get_metrics)
        self._routes.add("GET", "/openapi.json", Access.PUBLIC, {200: "application/json"})(
            self.get_openapi
        )
        self.reconfigure(credentials, metrics)

    def reconfigure(self, credentials: Credentials, metrics: MetricsConfig) -> None:
        self._credentials = credentials
        self._metrics = metrics

    def application(self) -> web.Application:
        app = web.Application()
        by_path: dict[str, dict[str, Route]] = {"/{unknown:(?s:.*)}": {}}
        for route in self._routes:
            by_path.setdefault(route.path, {})[route.method] = route
        for path, methods in reversed(by_path.items()):
            serve = functools.partial(self._serve, methods)
            app.router.add_route("*", path, serve, expect_handler=_invite_small_body)
        return app

    async def get_metrics(self, call: Call) -> web.Response:
        """Prometheus metrics. With `metrics.public = false` they need a reader."""
        if not self._metrics.public:
            call.caller.require(Access.READER)
        headers = {"Content-Type": exporter.CONTENT_TYPE}
        return web.Response(body=self._exporter.scrape(), headers=headers)

    async def get_openapi(self, call: Call) -> web.Response:
        """This document."""
        return answer(self._openapi)

    @functools.cached_property
    def _openapi(self) -> bytes:
        return msgspec.json.encode(openapi.document(self._routes, VERSION))

    async def _serve(self, methods: dict[str, Route], request: web.Request) -> web.Response:
        started = time.monotonic()
        route = methods.get("GET" if request.method == "HEAD" else request.method)
        if route is None:
            response = _no_such_route(request, methods)
        elif route.is_write:
            # A caller who hangs up must not cut a write short, nor keep it out of the log.
            response = await asyncio.shield(self._handle(route, request))
        else:
            response = await self._handle(route, request)
        name = f"{route.method} {route.path}" if route else "unknown"
        self._exporter.requests.record(name, response.status, time.monotonic() - started)
        return response

    async def _handle(self, route: Route, request: web.Request) -> web.Response:
        caller, call, failure = Caller("unknown", Access.PUBLIC), None, None
        try:
            caller = self._credentials.identify(request)
            caller.require(route.access)
            parsing.require_small_body(request.content_length)
            call = await parsing.parse(request, route, caller, self._node)
            response = await route.handler(call)
        except Error as error:
            failure, response = error, problems.respond(error)
        except Exception:
            log.exception("request failed", method=route.method, route=route.path)
            failure = Error("the agent hit a bug; its log has the details")
            response = problems.respond(failure)
        if route.is_write:
            _log_write(request, caller, call, response.status, failure)
        return response


def _log_write(
    request: web.Request, caller: Caller, call: Call | None, status: int, failure: Error | None
) -> None:
    """Only what was parsed is logged: a raw query or header might hold a token."""
    facts = {
        "caller": caller.name,
        "peer": request.remote or None,
        "request": f"{request.method} {request.path:.200}",
        "body": call and msgspec.to_builtins(call.body),
        "epoch": call and call.write.epoch,
        "dry_run": (call and call.write.dry_run) or None,
        "status": status,
        "code": failure and failure.code,
        "detail": failure and failure.detail,
    }
    log.info("write", **{name: fact for name, fact in facts.items() if fact is not None})


def _no_such_route(request: web.Request, methods: dict[str, Route]) -> web.Response:
    if not methods:
        return problems.respond(
            NotFound(f"there is no route {request.path:.200}; see /openapi.json")
        )
    allowed = ", ".join(methods)
    response = problems.respond(MethodNotAllowed(f"this route takes {allowed}"))
    response.headers["Allow"] = allowed
    return response


async def _invite_small_body(request: web.Request) -> None:
    """A body that will be refused is not asked for."""
    if (request.content_length or 0) <= parsing.MAX_BODY and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
