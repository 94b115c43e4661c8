"""Lets one controller work at a time, by a Lease."""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime

import structlog

from gpunode.kubernetes.api import LEASE, Cluster, KubeError, Object, tolerating

log = structlog.get_logger()

_NAME = "gpunode-controller"


class Election:
    """Clocks are never compared: a lease is over once it has been seen unchanged for its term."""

    def __init__(self, cluster: Cluster, namespace: str, seconds: int) -> None:
        self._cluster = cluster
        self._namespace = namespace
        self._seconds = seconds
        self._identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
        self._seen: tuple[object, float] = (None, 0)  # the lease's spec, and since when
        self._complaint: str | None = None

    async def run(self, work: Callable[[], Coroutine[object, object, None]]) -> None:
        while True:
            asked = time.monotonic()
            if not await self._hold():
                await asyncio.sleep(self._seconds / 7)
                continue
            log.info("leading", identity=self._identity)
            try:
                async with asyncio.TaskGroup() as group:
                    working = group.create_task(work())
                    await self._keep(asked)
                    working.cancel()
            except asyncio.CancelledError:
                with suppress(TimeoutError):  # so that the next one need not wait
                    await asyncio.wait_for(self._hold(holder=""), 2)
                raise
            log.warning("no longer leading")

    async def _keep(self, since: float) -> None:
        """Returns well before anyone else could take the lease."""
        term = self._seconds * 2 / 3
        with suppress(TimeoutError):
            async with asyncio.timeout_at(since + term) as deadline:
                while True:
                    await asyncio.sleep(self._seconds / 7)
                    asked = time.monotonic()
                    if await self._hold():
                        deadline.reschedule(asked + term)

    async def _hold(self, holder: str | None = None) -> bool:
        try:
            lease = await self._cluster.find(LEASE, self._namespace, _NAME)
            if lease is None or self._is_available(lease.get("spec", {})):
                with tolerating(409):  # another was quicker
                    await self._write(lease, self._identity if holder is None else holder)
                    self._complaint = None
                    return True
        except KubeError as error:
            if error.detail != self._complaint:
                log.warning("cannot take the lease", cause=error.detail)
            self._complaint = error.detail
        return False

    def _is_available(self, spec: Object) -> bool:
        if spec != self._seen[0]:
            self._seen = spec, time.monotonic()
        is_over: bool = time.monotonic() - self._seen[1] > spec.get("leaseDurationSeconds", 0)
        return is_over or spec.get("holderIdentity") in (None, "", self._identity)

    async def _write(self, lease: Object | None, holder: str) -> None:
        spec = {
            "holderIdentity": holder,
            "leaseDurationSeconds": self._seconds,
            "renewTime": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}",
        }
        if lease:
            await self._cluster.replace(LEASE, lease | {"spec": spec})
        else:
            metadata = {"namespace": self._namespace, "name": _NAME}
            await self._cluster.create(LEASE, {"metadata": metadata, "spec": spec})
