"""Serves each card's rota to the limiters, on a socket that speaks of nothing else.

native/limiter/agent.h describes the messages. Nothing that a client sends is trusted.
"""

import asyncio
import resource
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from gpunode.host.sockets import listen_for_anyone
from gpunode.shares.record import WHOLE, ShareRecord
from gpunode.shares.rota import Rota

_MESSAGE = struct.Struct("=IIq")
_TICK_SECONDS = 0.25  # a limiter that waits and hears nothing for a second goes on without us
_MAX_PER_SHARE = 1024
_MAX_STRANGERS = 128  # connections that have not named their share yet


class _Word(IntEnum):
    WANT = 1
    DRAINING = 2
    DONE = 3
    DONE_AND_WANT = 4
    PRESENT = 5
    GRANT = 6
    CONTENDED = 7


@dataclass(eq=False)
class _Client:
    connection: socket.socket
    token: str = ""
    gpus: tuple[str, ...] = ()


class TurnServer:
    def __init__(self, folder: Path, share_of: Callable[[str], ShareRecord | None]) -> None:
        """`share_of` finds a share by its token."""
        self._folder = folder
        self._share_of = share_of
        self._rotas: dict[str, Rota[_Client]] = {}
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._clients: set[_Client] = set()
        self._strangers: dict[_Client, None] = {}  # oldest first
        self._someone_waits = asyncio.Event()

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        with self._listen() as listener:
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._accept(listener))
                    group.create_task(self._reassure())
            finally:
                for client in [*self._clients, *self._strangers]:
                    self._drop(client)

    def forget(self, token: str) -> None:
        """For a deleted share. What is left of its processes runs on, held to its last limit."""
        for client in [client for client in self._clients if client.token == token]:
            self._drop(client)
        for rota in self._rotas.values():
            rota.forget(token)

    def _listen(self) -> socket.socket:
        self._folder.mkdir(parents=True, exist_ok=True)
        kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
        return listen_for_anyone(self._folder / "socket", kind, backlog=1024)

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                connection, _ = await self._loop.sock_accept(listener)
            except OSError:  # out of descriptors; the limiters carry on by themselves meanwhile
                await asyncio.sleep(_TICK_SECONDS)
                continue
            if len(self._strangers) >= _MAX_STRANGERS:
                self._drop(next(iter(self._strangers)))
            self._strangers[client := _Client(connection)] = None
            self._loop.add_reader(connection, self._receive, client)
            await asyncio.sleep(0)

    async def _reassure(self) -> None:
        while await self._someone_waits.wait():
            await asyncio.sleep(_TICK_SECONDS)
            waiting = {client for rota in self._rotas.values() for client in rota.waiting()}
            for client in waiting:
                self._send(client, _Word.PRESENT)
            if not waiting:
                self._someone_waits.clear()

    def _receive(self, client: _Client) -> None:
        try:
            data = client.connection.recv(64)
            if client.token:
                self._hear(client, *_MESSAGE.unpack(data))
            else:
                self._admit(client, data.decode())
        except BlockingIOError:
            pass
        except (OSError, ValueError, LookupError, struct.error):  # it has gone, or talks nonsense
            self._drop(client)

    def _admit(self, client: _Client, token: str) -> None:
        share, namesakes = self._share_of(token), sum(c.token == token for c in self._clients)
        # Descriptors are left for the API. A limiter that is turned away keeps its limit by itself.
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 - len(self._clients)
        if share is None or namesakes >= _MAX_PER_SHARE or room <= 0:
            raise LookupError
        client.token, client.gpus = token, tuple(share.gpus)
        del self._strangers[client]
        self._clients.add(client)
        for uuid in client.gpus:
            self._rotas.setdefault(uuid, Rota(self._terms_of))
        self._send(client, _Word.PRESENT)

    def _hear(self, client: _Client, word: int, card: int, nanoseconds: int) -> None:
        rota, now = self._rotas[client.gpus[card]], self._loop.time()
        if word == _Word.DRAINING:
            rota.draining(client, now)
        # Wanting comes first: a share that stays active keeps its credit.
        if word in (_Word.WANT, _Word.DONE_AND_WANT):
            rota.want(client, client.token)
        if word in (_Word.DONE, _Word.DONE_AND_WANT):
            rota.done(client, nanoseconds / 1e9, now)
        self._advance(client.gpus[card])

    def _advance(self, uuid: str) -> None:
        rota = self._rotas[uuid]
        for client, order in rota.advance(self._loop.time()):
            self._send(client, _Word[order.upper()], client.gpus.index(uuid))
        if timer := self._timers.pop(uuid, None):
            timer.cancel()
        if rota.deadline is not None:
            self._timers[uuid] = self._loop.call_at(rota.deadline, self._advance, uuid)
            self._someone_waits.set()

    def _send(self, client: _Client, word: _Word, card: int = 0) -> None:
        with suppress(OSError):  # one that does not read loses its turn by the deadline
            client.connection.send(_MESSAGE.pack(word, card, 0), socket.MSG_NOSIGNAL)

    def _drop(self, client: _Client) -> None:
        self._loop.remove_reader(client.connection)
        client.connection.close()
        self._clients.discard(client)
        self._strangers.pop(client, None)
        for uuid in client.gpus:
            self._rotas[uuid].leave(client, self._loop.time())
            self._advance(uuid)

    def _terms_of(self, token: str) -> tuple[int, int]:
        share = self._share_of(token)
        return (share.terms.request, share.terms.limit) if share else (0, WHOLE)
