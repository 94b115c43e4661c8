"""Serves the application on its TCP address and its Unix socket."""

import errno
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from gpunode.config import split_address
from gpunode.errors import Conflict, Unavailable, explain
from gpunode.layout import socket_address

_DRAIN_SECONDS = 2


@asynccontextmanager
async def listening(
    app: web.Application, address: str, tls: ssl.SSLContext | None, socket_path: Path
) -> AsyncIterator[str]:
    """Yields the URL, with the real port where `address` asks for port 0."""
    runner = web.AppRunner(
        app, access_log=None, handler_cancellation=True, shutdown_timeout=_DRAIN_SECONDS
    )
    await runner.setup()
    try:
        host, port = split_address(address)
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls).start()
        except OSError as error:
            raise _cannot_listen(address, error) from None
        port = runner.addresses[0][1]
        await web.SockSite(runner, _bind(socket_path)).start()
        yield f"{'https' if tls else 'http'}://{address.rpartition(':')[0]}:{port}"
    finally:
        await runner.cleanup()


def _bind(path: Path) -> socket.socket:
    path.unlink(missing_ok=True)  # the last agent's; the root's lock shows that it is gone
    listener = socket.socket(socket.AF_UNIX)
    with socket_address(path) as address:
        listener.bind(address)
    path.chmod(0o666)  # anyone may connect, and the peer's uid decides what they may do
    return listener


def _cannot_listen(address: str, error: OSError) -> Exception:
    fix = "choose another with --listen or api.listen"
    if error.errno == errno.EADDRINUSE:
        return Conflict(f"{address} is already in use; stop what listens there, or {fix}")
    cause = explain(error)
    return Unavailable(f"cannot listen on {address}: {cause}; {fix}")
