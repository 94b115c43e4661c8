"""Releases the shares whose claims went without an Unprepare.

Only a list that the API server has answered in full counts: a 404 may also come from a proxy,
and an outage says nothing.
"""

import asyncio
import time
from collections.abc import Callable
from weakref import WeakValueDictionary

import structlog

from gpunode.client import ApiError, Client
from gpunode.kubernetes.api import CLAIM, Cluster, Object
from gpunode.kubernetes.plugin import grants, offers
from gpunode.kubernetes.plugin.complaints import Complaint
from gpunode.kubernetes.plugin.node import Node
from gpunode.models import Share

log = structlog.get_logger()

_SWEEP_SECONDS = 60
_RETRY_SECONDS = 2


class Sweeper:
    def __init__(
        self, cluster: Cluster, node: Node, client: Client, on_change: Callable[[], None]
    ) -> None:
        self._cluster = cluster
        self._node = node
        self._client = client
        self._on_change = on_change
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        # Each uid's namespace and name, or None once it is gone. It spares a list of all claims.
        self._addresses: dict[str, tuple[str, str] | None] = {}
        self.abandoned: set[str] = set()  # shares without a claim that processes still use

    def lock(self, uid: str) -> asyncio.Lock:
        """Whoever grants or releases a claim's shares holds it."""
        return self._locks.setdefault(uid, asyncio.Lock())

    def remember(self, metadata: Object) -> None:
        self._addresses[metadata["uid"]] = metadata["namespace"], metadata["name"]

    async def run(self) -> None:
        complaint, due = Complaint("cannot look for shares whose claims are gone"), 0.0
        while True:
            with complaint.attempt():
                if time.monotonic() >= due:
                    await self._node.reference()  # in another cluster, every claim would seem gone
                    await self.sweep(lambda _: True)
                    due = time.monotonic() + _SWEEP_SECONDS
                elif self.abandoned:
                    await self.sweep(lambda share: share.id in self.abandoned)
            await asyncio.sleep(_RETRY_SECONDS)

    async def sweep(self, is_suspect: Callable[[Share], bool]) -> bool:
        """Returns whether a suspect has lost its claim and is still in use."""
        # The shares are read first: a claim is older than its shares, so a later list has it.
        shares = await self._client.shares()
        self.abandoned.intersection_update(share.id for share in shares)
        for uid in self._addresses.keys() - offers.by_claim(shares).keys():
            del self._addresses[uid]
        suspects = offers.by_claim([share for share in shares if is_suspect(share)])
        in_use = set()
        for uid, address in (await self._locate(set(suspects))).items():
            async with self.lock(uid):
                entitled = await self._entitled(uid, *address) if address else set()
                self.abandoned -= entitled
                for share in suspects[uid]:
                    if share.id not in entitled and not await self.release(share):
                        in_use.add(share.id)
        if fresh := in_use - self.abandoned:
            log.warning("shares without a claim stay until their processes end", ids=sorted(fresh))
            self.abandoned |= fresh
        self._on_change()
        return bool(in_use)

    async def release(self, share: Share, *, force: bool = False) -> bool:
        """Returns False while processes use it."""
        try:
            await self._client.delete_share(share.id, force=force)
        except ApiError as error:
            if error.code != "in_use":
                raise
            return False
        self.abandoned.discard(share.id)
        log.info("released", share=share.id)
        return True

    async def _locate(self, uids: set[str]) -> dict[str, tuple[str, str] | None]:
        found = {uid: self._addresses.get(uid) for uid in uids}
        if not uids <= self._addresses.keys():
            async for page in self._cluster.pages(CLAIM):
                for metadata in (item["metadata"] for item in page["items"]):
                    if metadata["uid"] in uids:
                        found[metadata["uid"]] = metadata["namespace"], metadata["name"]
            self._addresses |= found
        return found

    async def _entitled(self, uid: str, namespace: str, name: str) -> set[str]:
        pages = self._cluster.pages(CLAIM, namespace, fieldSelector=f"metadata.name={name}")
        claims = [claim async for page in pages for claim in page["items"]]
        same = [claim for claim in claims if claim["metadata"]["uid"] == uid]
        return grants.share_ids(same[0]) if same else set()
