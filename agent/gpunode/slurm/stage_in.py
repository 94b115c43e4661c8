"""Gets a job's buffer filled on its nodes: ahead of the allocation, and for certain after it."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

from gpunode.client import ApiError, Client
from gpunode.errors import Error
from gpunode.models import Buffer
from gpunode.slurm import scripts
from gpunode.slurm.commands import Job
from gpunode.slurm.records import Attempt
from gpunode.slurm.site import Site, find_buffer

_READY = ("staged-in", "running")
_NEVER = datetime.max.replace(tzinfo=UTC)


async def ahead(site: Site, attempt: Attempt) -> None:
    """On the nodes that the job names. It waits for copies, but never for space.

    A job that waited here, holding space on one node, could block the job that holds it on another.
    """
    job = site.slurm.job(attempt.job)
    attempt.nodes = [node for node in site.slurm.hostnames(job.named_nodes) if node in site.nodes]
    site.records.save(attempt)
    start = job.start or datetime.now(UTC)

    async def stage(node: str, agent: Client) -> None:
        buffer = await find_buffer(agent, attempt.buffer_id)
        buffer = buffer or await _create(agent, node, attempt, job, start)
        if buffer.status.phase != "pending":
            _require_sound(await agent.wait_for_buffer(buffer.id))

    await site.each(attempt.nodes, stage)


async def claim(site: Site, attempt: Attempt) -> None:
    """On the job's allocation. Returns once the buffer is `running` on every node."""
    job = site.slurm.job(attempt.job)
    nodes = site.slurm.hostnames(job.nodes)
    if not nodes:
        raise Error(f"squeue shows no nodes for job {job.id}")
    unused = [node for node in attempt.nodes if node not in nodes]
    await site.ask(unused, lambda _, agent: agent.delete_buffer(attempt.buffer_id, wait=0))
    attempt.nodes, attempt.restarts = nodes, job.restarts
    attempt.allocated = start = attempt.allocated or datetime.now(UTC)
    site.records.save(attempt)

    async def advance(node: str, agent: Client) -> bool:
        buffer = await find_buffer(agent, attempt.buffer_id)
        buffer = buffer or await _create(agent, node, attempt, job, start)
        _require_sound(buffer)
        if buffer.spec.expected_start != start:
            with suppress(ApiError):  # it has just changed, and the next round sees how
                await agent.reschedule_buffer(
                    buffer, expected_start=start, time_limit=job.time_limit
                )
        elif buffer.status.phase == "pending":
            await _make_room(site, agent, attempt, buffer)
        return buffer.status.phase in _READY

    pause = 0.1
    while not (all((await site.each(nodes, advance)).values()) and await _begin(site, attempt)):
        await asyncio.sleep(pause)
        pause = min(pause * 1.3, 2)
    attempt.unsaved = bool(attempt.needs.stage_out)
    site.records.save(attempt)


async def _create(agent: Client, node: str, attempt: Attempt, job: Job, start: datetime) -> Buffer:
    return await agent.create_buffer(
        attempt.buffer_id,
        uid=attempt.uid,
        gid=attempt.gid,
        needs=scripts.expand(attempt.needs, attempt.symbols | {"N": node}),
        expected_start=start,
        time_limit=job.time_limit,
    )


async def _make_room(site: Site, agent: Client, attempt: Attempt, waiting: Buffer) -> None:
    """Deletes one buffer that only holds copies for a job that was allocated later, or not yet.

    That job may need these very nodes before it frees anything. Its own `claim` stages it again.
    """
    buffers = await agent.buffers()
    if any(other.status.phase == "teardown" and not other.status.error for other in buffers):
        return
    later = [
        (other.status.phase == "pending", allocated, other.spec.expected_start or _NEVER, other.id)
        for other in buffers
        if _competes(other, waiting)
        and (owner := site.records.find(other.id))
        and (allocated := owner.allocated or _NEVER) > (attempt.allocated or _NEVER)
    ]
    if later:
        with suppress(ApiError):  # without `hurry`, the agent refuses if that job has just begun
            await agent.delete_buffer(max(later)[-1])


def _competes(other: Buffer, waiting: Buffer) -> bool:
    is_ahead = (other.spec.expected_start or _NEVER) <= (waiting.spec.expected_start or _NEVER)
    return (
        other.status.phase in ("pending", "staging-in", "staged-in")
        and (other.spec.pool == waiting.spec.pool or other.spec.uid == waiting.spec.uid)
        and (other.status.phase != "pending" or is_ahead)
    )


async def _begin(site: Site, attempt: Attempt) -> bool:
    """On all nodes or on none: an earlier job may have just taken the room on one."""

    async def begin(_: str, agent: Client) -> bool:
        try:
            await agent.begin_buffer(attempt.buffer_id)
        except ApiError:
            buffer = await find_buffer(agent, attempt.buffer_id)
            if buffer and buffer.status.phase != "teardown":
                raise
            return False
        return True

    begun = [node for node, has in (await site.each(attempt.nodes, begin)).items() if has]
    if len(begun) == len(attempt.nodes):
        return True
    await site.each(begun, lambda _, agent: agent.revoke_buffer(attempt.buffer_id))
    return False


def _require_sound(buffer: Buffer | None) -> None:
    if buffer and buffer.status.phase == "failed" and (error := buffer.status.error):
        raise Error(f"{error.step} failed: {error.detail}")
