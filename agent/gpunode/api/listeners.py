"""Listens on the TCP address and the Unix socket, with aiohttp's low-level server."""

import asyncio
import errno
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gpunode.api import problems
from gpunode.config import split_address
from gpunode.errors import Conflict, Invalid, Unavailable, explain
from gpunode.layout import socket_address

_DRAIN_SECONDS = 2


class _Connection(web.RequestHandler):
    """aiohttp answers bad HTTP in plain text, and logs its bytes, which may be a token."""

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        response = problems.respond(Invalid(f"this is not valid HTTP ({type(exc).__name__})"))
        response.force_close()
        return response


class _Server(web.Server):
    def __call__(self) -> web.RequestHandler:
        loop = asyncio.get_running_loop()
        return _Connection(self, loop=loop, access_log=None, auto_decompress=False)  # type: ignore[arg-type]


@asynccontextmanager
async def listening(
    serve: Callable[[web.BaseRequest], Awaitable[web.Response]],
    address: str,
    tls: ssl.SSLContext | None,
    socket_path: Path,
) -> AsyncIterator[str]:
    """Yields the URL, with the real port where `address` asks for port 0."""
    runner = web.ServerRunner(
        _Server(serve, handler_cancellation=True), shutdown_timeout=_DRAIN_SECONDS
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
