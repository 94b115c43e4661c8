"""Looks at the cluster, decides, writes, and looks again."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpunode.host.tasks import Alarm
from gpunode.kubernetes.api import Cluster, KubeError
from gpunode.kubernetes.controller import placement, replicas, status
from gpunode.kubernetes.controller.placement import OpenClaim, Withdraw
from gpunode.kubernetes.controller.replicas import Change, CreatePod, DeletePod
from gpunode.kubernetes.controller.views import Claim, Pod, SharePod
from gpunode.kubernetes.controller.wishes import Wish
from gpunode.kubernetes.controller.world import World
from gpunode.kubernetes.controller.writer import Writer

_BATCH = 25  # of one SharePod's changes in a round, so that a large one holds up no other
_ROUND_PAUSE_SECONDS = 0.02
_STATUS_PAUSE_SECONDS = 0.5
_IDLE_SECONDS = 2  # some decisions turn on time alone
_MAX_BACKOFF_SECONDS = 60


@dataclass
class _Memory:
    """Of one SharePod. Losing it costs only patience."""

    wish: Wish | None = None
    refusal: str | None = None
    backoff: float = 0
    retry_at: float = 0
    status_at: float = 0


class Controller:
    def __init__(self, cluster: Cluster, namespace: str) -> None:
        self._alarm = Alarm()
        self._world = World(cluster, namespace, self._alarm.ring)
        self._writer = Writer(cluster, self._world)
        self._memories: dict[str, _Memory] = {}
        self._last_turns: dict[str, float] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._world.run())
            while True:
                if self._world.is_current:
                    await self._round()
                await asyncio.sleep(_ROUND_PAUSE_SECONDS)
                await self._alarm.sleep(_IDLE_SECONDS)

    async def _round(self) -> None:
        world, now = self._world, time.time()
        owners = {owner.uid: owner for owner in world.sharepods.values() if not owner.is_leaving}
        pods = [pod for pod in world.pods.values() if pod.owner in owners]
        claims = world.claims.values()
        self._memories = {uid: self._memory(owner) for uid, owner in owners.items()}
        self._last_turns = {
            p.uid: self._last_turns[p.uid] for p in pods if p.uid in self._last_turns
        }

        pods_of: dict[str | None, list[Pod]] = defaultdict(list)
        for pod in pods:
            pods_of[pod.owner].append(pod)
        claims_in: dict[str, dict[str, Claim]] = defaultdict(dict)
        for claim in claims:
            claims_in[claim.namespace][claim.name] = claim
        owner_of = {pod.uid: pod.owner for pod in pods}
        claim_changes: dict[str | None, list[OpenClaim | Withdraw]] = defaultdict(list)
        for change in placement.plan(pods, claims, world.cards(), self._last_turns, now):
            pod_uid = change.pod.uid if isinstance(change, OpenClaim) else str(change.claim.owner)
            claim_changes[owner_of[pod_uid]].append(change)

        usage = world.usage()
        async with asyncio.TaskGroup() as group:
            for uid, owner in owners.items():
                memory, own, named = self._memories[uid], pods_of[uid], claims_in[owner.namespace]
                if now >= memory.retry_at:
                    group.create_task(self._change(owner, own, named, claim_changes[uid], now))
                described = status.describe(owner, own, named, usage, memory.refusal, now)
                if described != owner.status:
                    group.create_task(self._report(owner, described, now))

    async def _change(
        self,
        owner: SharePod,
        pods: Sequence[Pod],
        claims: Mapping[str, Claim],
        claim_changes: Sequence[OpenClaim | Withdraw],
        now: float,
    ) -> None:
        memory = self._memories[owner.uid]
        changes = replicas.plan(owner, owner.wish, pods, claims, now) if owner.wish else []
        if memory.refusal:  # one new pod is enough to learn whether it still stands
            creations = [change for change in changes if isinstance(change, CreatePod)]
            changes = [c for c in changes if not isinstance(c, CreatePod)] + creations[:1]
        changes, claim_changes = changes[:_BATCH], claim_changes[:_BATCH]
        self._last_turns |= {c.pod.uid: now for c in claim_changes if isinstance(c, OpenClaim)}
        failures = await _attempt(
            [self._writer.change_claim(change) for change in claim_changes]
            + [self._writer.change_pod(owner, owner.wish, c) for c in changes if owner.wish]
        )
        done = [
            c
            for c, failed in zip(changes, failures[len(claim_changes) :], strict=True)
            if not failed
        ]
        await _attempt(self._writer.announce(owner, "Normal", *news) for news in _news(done))
        if failure := next(filter(None, failures), None):
            memory.backoff = min(memory.backoff * 2 or 0.5, _MAX_BACKOFF_SECONDS)
            memory.retry_at = time.time() + memory.backoff
            if failure.status:  # an outage is not this SharePod's fault
                memory.refusal = failure.detail
            else:
                memory.backoff = 0
        else:
            memory.backoff, memory.refusal = 0, None

    async def _report(self, owner: SharePod, described: dict[str, object], now: float) -> None:
        memory = self._memories[owner.uid]
        if (pause := memory.status_at + _STATUS_PAUSE_SECONDS - now) > 0:
            asyncio.get_running_loop().call_later(pause, self._alarm.ring)
            return
        memory.status_at = now
        if (failure := status.failure(described)) and failure != status.failure(owner.status):
            await self._writer.announce(owner, "Warning", *failure)
        await _attempt([self._writer.set_status(owner, described)])

    def _memory(self, owner: SharePod) -> _Memory:
        """A changed wish gets a fresh start."""
        known = self._memories.get(owner.uid)
        return known if known and known.wish == owner.wish else _Memory(owner.wish)


async def _attempt(writes: Iterable[Awaitable[None]]) -> list[KubeError | None]:
    async def attempt(write: Awaitable[None]) -> KubeError | None:
        try:
            await write
        except KubeError as error:
            return error
        return None

    return await asyncio.gather(*map(attempt, writes))


def _news(changes: Sequence[Change]) -> list[tuple[str, str]]:
    """One event for each kind of change in a round, and not one for each pod."""
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for change in changes:
        if isinstance(change, CreatePod):
            names["Created", "as spare" if change.is_spare else "as replica"].append(change.name)
        elif isinstance(change, DeletePod):
            names["Deleted", f"as {change.why}"].append(change.pod.name)
        elif change.is_spare != change.pod.is_spare:
            news = ("Demoted", "to spare") if change.is_spare else ("Promoted", "to replica")
            names[news].append(change.pod.name)
    return [(verb, f"{verb} {how}: {', '.join(pods)}") for (verb, how), pods in names.items()]
