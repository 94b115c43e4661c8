"""The two sockets in the kubelet's folder. It finds one by watching, and is told of the other."""

import asyncio
import socket
import time
from contextlib import suppress
from pathlib import Path

import structlog
from grpclib.server import Server

from gpunode.errors import Invalid, explain
from gpunode.kubernetes import names
from gpunode.kubernetes.plugin.complaints import Complaint
from gpunode.kubernetes.plugin.services import Driver, Registration
from gpunode.layout import socket_address

log = structlog.get_logger()

_CHECK_SECONDS = 1
_PATIENCE_SECONDS = 30


class _Listener:
    def __init__(self, path: Path, service: Driver | Registration) -> None:
        self._path = path
        self._service = service
        self._server: Server | None = None
        self._inode: int | None = None

    def is_missing(self) -> bool:
        """One that a successor has replaced is not: during an update it must not be taken back."""
        return not self._path.exists()

    async def open(self) -> None:
        self.close()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listening, socket_address(self._path) as address:
            listening.bind(address)
            self._path.chmod(0o600)
            listening.listen()
            self._inode = self._path.stat().st_ino
            server = Server([self._service])
            await server.start(sock=listening.dup())
            self._server = server

    def close(self) -> None:
        with suppress(OSError):
            if self._path.stat().st_ino == self._inode:
                self._path.unlink()
        if self._server:
            self._server.close()
        self._server = self._inode = None


class Sockets:
    def __init__(self, kubelet_dir: Path, driver: Driver) -> None:
        endpoint = kubelet_dir.absolute() / "plugins" / names.DRIVER / "dra.sock"
        self._registration = Registration(endpoint)
        entry = kubelet_dir / "plugins_registry" / f"{names.DRIVER}-reg.sock"
        # In this order, as the kubelet dials the first as soon as it has seen the second.
        self._listeners = [_Listener(endpoint, driver), _Listener(entry, self._registration)]
        self._kubelet_dir = kubelet_dir
        self._opened = 0.0

    async def open(self) -> None:
        try:
            for listener in self._listeners:
                await listener.open()
        except OSError as error:
            raise Invalid(
                f"cannot listen for the kubelet: {explain(error)}; check --kubelet-dir"
            ) from None
        self._opened, self._registration.was_refused = time.monotonic(), False

    async def keep(self) -> None:
        """A new socket makes the kubelet register the plugin again."""
        complaint, has_warned = Complaint("cannot serve the kubelet"), False
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            has_waited = time.monotonic() - self._opened > _PATIENCE_SECONDS
            if has_waited and not (self._registration.was_heard or has_warned):
                advice = "the kubelet has not called, so GPU pods cannot start; check --kubelet-dir"
                log.warning(advice, folder=str(self._kubelet_dir))
                has_warned = True
            is_missing = any(listener.is_missing() for listener in self._listeners)
            if is_missing or complaint.cause or (self._registration.was_refused and has_waited):
                with complaint.attempt():
                    await self.open()

    def close(self) -> None:
        for listener in reversed(self._listeners):
            listener.close()
