"""Tells watchers and caches that the node's state has changed."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

# Health must move the revision without waiting for a disk. So no change is saved: each start of
# the agent counts within a range of its own, and the revision still never goes back.
_PER_START = 10**9


class Revision:
    def __init__(self, earlier_starts: int = 0) -> None:
        self.value = earlier_starts * _PER_START + 1
        # Moves with telemetry too. Whatever was rendered at this stamp is still current.
        self.stamp = 0
        self._advanced = asyncio.Event()
        self._closed = False

    def advance(self) -> None:
        self.value += 1
        self.stamp += 1
        self._advanced.set()
        self._advanced = asyncio.Event()

    def note_telemetry(self) -> None:
        self.stamp += 1

    async def wait_past(self, revision: int, timeout: float | None = None) -> None:
        await self.wait_until(lambda: self.value > revision, timeout)

    async def wait_until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        """For a condition that changes only with the revision."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not condition() and not self._closed:
                    await self._advanced.wait()

    def close(self) -> None:
        """Releases every watcher, now and from now on."""
        self._closed = True
        self._advanced.set()


class Rendering:
    """Bytes that are rendered once for each stamp, however many ask for them."""

    def __init__(self, revision: Revision, render: Callable[[], bytes]) -> None:
        self._revision = revision
        self._render = render
        self._stamp: int | None = None
        self._content = b""

    def get(self) -> bytes:
        if self._stamp != self._revision.stamp:
            self._content, self._stamp = self._render(), self._revision.stamp
        return self._content
