"""A route as data: one description for the server, the access checks and /openapi.json."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from gpunode.api.access import Access, Caller
from gpunode.node.node import LocalNode
from gpunode.store.write import Write

T = TypeVar("T")

Wait = Annotated[float, Meta(ge=0, le=600, description="Seconds to wait, at most.")]


class NoQuery(Struct):
    pass


class WriteQuery(Struct):
    wait: Wait = 10.0
    dry_run: Annotated[bool, Meta(description="Check, and change nothing.")] = False


class Items(Struct, Generic[T]):
    items: list[T]


@dataclass(frozen=True)
class Call:
    """A request that has passed every check. `query` and `body` have the route's types."""

    node: LocalNode
    caller: Caller
    path: dict[str, str]
    query: Any
    body: Any
    write: Write


Handler = Callable[[Call], Awaitable[web.Response]]


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    access: Access
    handler: Handler
    answers: dict[int, Any]  # by status: a model, a media type, or None for no body
    body: type[Struct] | None
    query: type[Struct]

    @property
    def is_write(self) -> bool:
        return issubclass(self.query, WriteQuery)


class Routes(list[Route]):
    def add(
        self,
        method: str,
        path: str,
        access: Access,
        answers: dict[int, Any],
        *,
        body: type[Struct] | None = None,
        query: type[Struct] | None = None,
    ) -> Callable[[Handler], Handler]:
        """The handler's name and docstring describe the route in /openapi.json."""
        query = query or (NoQuery if method == "GET" else WriteQuery)

        def register(handler: Handler) -> Handler:
            self.append(Route(method, path, access, handler, answers, body, query))
            return handler

        return register


def answer(model: object, status: int = 200) -> web.Response:
    """`model` may be JSON that is rendered already. A resource's generation becomes the ETag."""
    body = model if isinstance(model, bytes) else msgspec.json.encode(model)
    response = web.Response(status=status, body=body, content_type="application/json")
    if generation := getattr(model, "generation", None):
        response.headers["ETag"] = f'"{generation}"'
    return response


def no_content() -> web.Response:
    return web.Response(status=204)
