"""A copy of some of the cluster's objects, kept current by a watch."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import structlog

from gpunode.kubernetes.api import Cluster, Kind, KubeError, Object

log = structlog.get_logger()

T = TypeVar("T")
Key = tuple[str, str]

_FIRST_PAUSE_SECONDS = 1.0
_MAX_PAUSE_SECONDS = 5.0


class Cache(Generic[T]):
    """It keeps what `digest` makes of each object. While not `is_current`, do not act on it."""

    def __init__(
        self,
        cluster: Cluster,
        kind: Kind,
        digest: Callable[[Object], T],
        on_change: Callable[[], None],
        namespace: str | None = None,
        **selectors: str,
    ) -> None:
        self._cluster = cluster
        self._kind = kind
        self._digest = digest
        self._on_change = on_change
        self._namespace = namespace
        self._selectors = selectors
        self._entries: dict[Key, tuple[int, T]] = {}  # each with its version
        self._seen = 0
        self._doubted = asyncio.Event()
        self.is_current = False

    def values(self) -> list[T]:
        return [value for _, value in self._entries.values()]

    def note(self, written: Object) -> None:
        """Takes the answer to our own write, so that no decision is made as if it were not done."""
        if _version(written) > self._seen:
            self._take(written, is_gone=False)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """After a write whose outcome is unknown, nothing is decided before a new list."""
        try:
            yield
        except KubeError as error:
            if error.status is None or error.status == 409 or error.status >= 500:
                self.is_current = False
                self._doubted.set()
            raise

    async def run(self) -> None:
        while True:
            self._doubted.clear()
            async with asyncio.TaskGroup() as group:
                following = group.create_task(self._follow())
                await self._doubted.wait()
                following.cancel()

    async def _follow(self) -> None:
        complaint, pause = None, _FIRST_PAUSE_SECONDS
        while True:
            listed = None
            try:
                await self._list()
                listed = time.monotonic()
                while True:
                    earliest = time.monotonic() + _FIRST_PAUSE_SECONDS
                    await self._watch()
                    await asyncio.sleep(earliest - time.monotonic())  # a proxy may end each at once
            except KubeError as error:
                self.is_current = False
                if listed and time.monotonic() - listed > _MAX_PAUSE_SECONDS:  # it had recovered
                    complaint, pause = None, _FIRST_PAUSE_SECONDS
                if error.status != 410 and error.detail != complaint:  # 410: the watch expired
                    log.warning("cannot watch", kind=self._kind.name, cause=error.detail)
                complaint = error.detail
                await asyncio.sleep(pause * random.uniform(0.5, 1.5))
                pause = min(pause * 2, _MAX_PAUSE_SECONDS)

    async def _list(self) -> None:
        entries: dict[Key, tuple[int, T]] = {}
        async for page in self._cluster.pages(self._kind, self._namespace, **self._selectors):
            version = _version(page)
            entries |= {_key(item): (_version(item), self._digest(item)) for item in page["items"]}
        # What we wrote while the list was on its way is newer than it. A cluster that was
        # restored from a backup has gone back in time, though, and then nothing of ours holds.
        if version >= self._seen:
            entries |= {key: entry for key, entry in self._entries.items() if entry[0] > version}
        self._entries, self._seen = entries, version
        self.is_current = not self._doubted.is_set()
        self._on_change()

    async def _watch(self) -> None:
        events = self._cluster.watch(
            self._kind, self._namespace, str(self._seen), **self._selectors
        )
        async for change, item in events:
            self._seen = _version(item)
            if change != "BOOKMARK":
                self._take(item, change == "DELETED")
                self._on_change()

    def _take(self, item: Object, is_gone: bool) -> None:
        key, version = _key(item), _version(item)
        if version < self._entries.get(key, (0, None))[0]:
            return
        if is_gone:
            self._entries.pop(key, None)
        else:
            self._entries[key] = version, self._digest(item)


def _key(item: Object) -> Key:
    return item["metadata"].get("namespace", ""), item["metadata"]["name"]


def _version(item: Object) -> int:
    """Within one kind these rise: etcd has always made them so, and from 1.35 the API says so."""
    return int(item["metadata"]["resourceVersion"])
