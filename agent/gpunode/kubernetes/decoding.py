"""Reads the API server's JSON, where any user of the cluster may have put anything."""

import re
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

import msgspec

_MAX_DEPTH = 100
_STRING_OR_BRACKET = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|[\[\]{}]')


def decode(content: bytes) -> dict[str, Any]:
    """The API server admits ten times the nesting that Python reads. Such depths become null."""
    try:
        return msgspec.json.decode(content, type=dict[str, Any])
    except RecursionError:
        return msgspec.json.decode(_pruned(content), type=dict[str, Any])


async def lines(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """httpx would also split at U+0085, which the API server leaves unescaped in strings."""
    rest = b""
    async for chunk in chunks:
        *complete, rest = (rest + chunk).split(b"\n")
        for line in complete:
            yield line


def _pruned(content: bytes) -> bytes:
    kept, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(content):
        if token[0] in (b"[", b"{"):
            if depth == _MAX_DEPTH:
                kept.append(content[start : token.start()])
            depth += 1
        elif token[0] in (b"]", b"}"):
            depth -= 1
            if depth == _MAX_DEPTH:
                start = token.end()
    return b"null".join([*kept, content[start:]])
