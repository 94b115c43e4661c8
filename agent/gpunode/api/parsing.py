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


async def parse(
    request: web.BaseRequest, route: Route, path: dict[str, str], caller: Caller, node: LocalNode
) -> Call:
    meant_for = request.headers.get("Gpunode-Node", node.id)
    if meant_for != node.id:
        raise Conflict(f"this is node {node.id}, not {meant_for:.80}", node=node.id)
    if "id" in path:
        strict.require_id(path["id"], "id")
    if len(set(request.query)) < len(request.query):
        raise Invalid("the query names a key twice")
    raw_query = dict(request.query)
    query = strict.convert(raw_query, route.query, from_text=True) if raw_query else route.query()
    body = strict.convert(await _read_json(request), route.body) if route.body else None
    if route.body is None and request.body_exists and await _read_json(request) not in ({}, None):
        raise Invalid("this route takes no body; options such as dry_run go in the query")
    write = Write(
        caller=caller.name,
        fenced=caller.uid is None,
        epoch=_number(request, "Gpunode-Epoch", r"([0-9]{1,18})", "a whole number"),
        if_match=_number(request, "If-Match", r'"?([0-9]{1,18})"?', 'one ETag, such as "3"'),
        dry_run=getattr(query, "dry_run", False),
        wait=getattr(query, "wait", 0.0),
        limits=caller.limits,
    )
    return Call(node, caller, path, query, body, write)


def _require_small(length: int | None) -> None:
    if length is not None and length > MAX_BODY:
        raise TooLarge(f"a request's body may have at most {MAX_BODY} bytes", limit=MAX_BODY)


async def _read_json(request: web.BaseRequest) -> object:
    _require_small(request.content_length)
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    data = bytearray()
    try:
        async for chunk in request.content.iter_any():
            data += chunk
            _require_small(len(data))
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8) or b"{}")
    except (ValueError, RecursionError, web.RequestPayloadError) as error:
        raise Invalid(f"the body is not valid JSON: {error}") from None


def _number(request: web.BaseRequest, header: str, pattern: str, expected: str) -> int | None:
    if (text := request.headers.get(header)) is None:
        return None
    if match := re.fullmatch(pattern, text):
        return int(match[1])
    raise Invalid(f"{header} must be {expected}, not {text!r:.40}")
