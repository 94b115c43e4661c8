"""Bounds the transfers that run at once."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from gpunode.buffers.places import Direction
from gpunode.store.revision import Revision


@dataclass(frozen=True, eq=False)
class _Transfer:
    uid: int
    direction: Direction


class Turns:
    """Stage-outs go first, as they free space. No user gets the last turn as well as the rest."""

    def __init__(self, revision: Revision, bound: Callable[[], int]) -> None:
        self._revision = revision
        self._bound = bound
        self._waiting: list[_Transfer] = []
        self._running: list[_Transfer] = []

    @asynccontextmanager
    async def turn(self, uid: int, direction: Direction) -> AsyncIterator[None]:
        self._waiting.append(transfer := _Transfer(uid, direction))
        try:
            await self._revision.wait_until(lambda: self._next() is transfer)
            self._waiting.remove(transfer)
            self._running.append(transfer)
            self._revision.advance()
            yield
        finally:
            (self._running if transfer in self._running else self._waiting).remove(transfer)
            self._revision.advance()

    def _next(self) -> _Transfer | None:
        if len(self._running) >= (bound := self._bound()):
            return None
        uids = [transfer.uid for transfer in self._running]
        eligible = (t for t in self._waiting if uids.count(t.uid) < max(bound - 1, 1))
        return min(eligible, key=lambda t: (t.direction == "in", uids.count(t.uid)), default=None)
