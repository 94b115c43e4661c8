"""Carries out what was decided, and tells the caches of each write at once."""

import asyncio
import time
from contextlib import suppress

import structlog

from gpunode.kubernetes.api import (
    CLAIM,
    EVENT,
    POD,
    SHARE_POD,
    Cluster,
    KubeError,
    Object,
    tolerating,
)
from gpunode.kubernetes.controller import objects
from gpunode.kubernetes.controller.pacing import Write
from gpunode.kubernetes.controller.placement import OpenClaim, Withdraw
from gpunode.kubernetes.controller.replicas import Change, CreatePod, DeletePod, Relabel, TryPod
from gpunode.kubernetes.controller.views import SharePod
from gpunode.kubernetes.controller.wishes import Wish
from gpunode.kubernetes.controller.world import World

log = structlog.get_logger()

_WRITES_AT_ONCE = 8


class Writer:
    """A write that is refused raises KubeError. One that another write has overtaken does not."""

    def __init__(self, cluster: Cluster, world: World) -> None:
        self._cluster = cluster
        self._world = world
        self._turns = asyncio.Semaphore(_WRITES_AT_ONCE)

    async def make(self, owner: SharePod, write: Write) -> None:
        if isinstance(write, OpenClaim | Withdraw):
            await self._change_claim(write)
        elif owner.wish:
            await self._change_pod(owner, owner.wish, write)

    async def _change_pod(self, owner: SharePod, wish: Wish, change: Change) -> None:
        cluster, pods = self._cluster, self._world.pods
        async with self._turns:
            with pods.writing():
                match change:
                    case CreatePod():
                        pods.note(await cluster.create(POD, objects.pod(owner, wish, change)))
                    case TryPod(new):
                        await self._try(objects.pod(owner, wish, new))
                    case Relabel(pod):
                        with tolerating(404):
                            patch = objects.new_labels(wish, change)
                            pods.note(await cluster.patch(POD, pod.namespace, pod.name, patch))
                    case DeletePod(pod):
                        with tolerating(404, 409):
                            gone = await cluster.delete(POD, pod.namespace, pod.name, uid=pod.uid)
                            pods.note(gone)  # it is marked as leaving, even if it has left

    async def _try(self, pod: Object) -> None:
        try:
            await self._cluster.create(POD, pod, dry_run=True)
        except KubeError as error:
            # Quotas are checked last, and the pods that it replaces will make room.
            if "exceeded quota" not in error.detail:
                raise

    async def _change_claim(self, change: OpenClaim | Withdraw) -> None:
        cluster, claims = self._cluster, self._world.claims
        async with self._turns:
            with claims.writing():
                match change:
                    case OpenClaim():
                        claims.note(await cluster.create(CLAIM, objects.claim(change)))
                    case Withdraw(claim):
                        # The version keeps this from a claim that has just been allocated.
                        with tolerating(404, 409):
                            await cluster.delete(
                                CLAIM, claim.namespace, claim.name, resourceVersion=claim.version
                            )

    async def set_status(self, owner: SharePod, status: Object) -> None:
        patch: list[Object] = [
            {"op": "test", "path": "/metadata/uid", "value": owner.uid},
            {"op": "add", "path": "/status", "value": status},
        ]
        async with self._turns:
            with tolerating(404):
                path = f"{owner.name}/status"
                written = await self._cluster.patch(SHARE_POD, owner.namespace, path, patch)
                self._world.sharepods.note(written)

    async def announce(self, owner: SharePod, kind: str, reason: str, message: str) -> None:
        report = log.warning if kind == "Warning" else log.info
        report(reason, sharepod=f"{owner.namespace}/{owner.name}", detail=message)
        async with self._turns:
            with suppress(KubeError):  # an event is a courtesy
                event = objects.event(owner, kind, reason, message, time.time())
                await self._cluster.create(EVENT, event)
