"""Reads a request's path, query, headers and body into a route's types, or refuses it."""

import codecs
import re

import msgspec
from aiohttp import web

from gpunode import strict
from gpunode.api.access import Caller
from gpunode.api.route import Call, Route
from gpunode.errors import Conflict, Invalid, TooLarge
from gpunode.node.node import LocalNode
from gpunode.store.write import Write
from gpunode.units import MIB

MAX_BODY = MIB


async def parse(request: web.Request, route: Route, caller: Caller, node: LocalNode) -> Call:
    meant_for = request.headers.get("Gpunode-Node", node.id)
    if meant_for != node.id:
        raise Conflict(f"this is node {node.id}, not {meant_for:.80}", node=node.id)
    if "id" in request.match_info:
        strict.require_id(request.match_info["id"], "id")
    if len(set(request.query)) < len(request.query):
        raise Invalid("the query names a key twice")
    query = strict.convert(dict(request.query), route.query, from_text=True)
    body = route.body and strict.convert(await _read_json(request), route.body)
    write = Write(
        caller=caller.name,
        fenced=not caller.on_socket,
        epoch=_number(request, "Gpunode-Epoch", r"([0-9]{1,18})", "a whole number"),
        if_match=_number(request, "If-Match", r'"?([0-9]{1,18})"?', 'one ETag, such as "3"'),
        dry_run=getattr(query, "dry_run", False),
        wait=getattr(query, "wait", 0.0),
    )
    return Call(node, caller, dict(request.match_info), query, body, write)


def require_small_body(length: int | None) -> None:
    if length is not None and length > MAX_BODY:
        raise TooLarge(f"a request's body may have at most {MAX_BODY} bytes", limit=MAX_BODY)


async def _read_json(request: web.Request) -> object:
    data = bytearray()
    try:
        async for chunk in request.content.iter_any():
            data += chunk
            require_small_body(len(data))
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8) or b"{}")
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        raise Invalid(f"the body is not valid JSON: {error}") from None


def _number(request: web.Request, header: str, pattern: str, expected: str) -> int | None:
    if (text := request.headers.get(header)) is None:
        return None
    if match := re.fullmatch(pattern, text):
        return int(match[1])
    raise Invalid(f"{header} must be {expected}, not {text!r:.40}")
