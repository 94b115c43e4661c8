"""What Slurm has forgotten: it gives up on a failed teardown, and keeps no failed stage-out."""

from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from gpunode.errors import Error, InUse, NotFound
from gpunode.models import Buffer, Needs
from gpunode.slurm import stage_out
from gpunode.slurm.commands import Job
from gpunode.slurm.records import Attempt, NodePools, job_of
from gpunode.slurm.site import Site, summarise


class Leftover(Struct, frozen=True):
    buffer: str
    job: int
    uid: int
    nodes: list[str]
    outcome: Literal["freed", "would-free", "kept", "failed"]
    detail: str = ""


async def survey_pools(site: Site) -> dict[str, str]:
    """Records the pools for the hooks that may not use the network. Returns the nodes' faults."""
    answers, faults = await site.ask(site.nodes, lambda _, agent: agent.pools())
    silent = {node: last for node, last in site.records.pools().items() if node in faults}
    now = datetime.now(UTC)
    site.records.save_pools(silent | {node: NodePools(now, it) for node, it in answers.items()})
    return faults


async def reconcile(site: Site, *, dry_run: bool = False) -> list[Leftover]:
    """It starts no stage-out: a late one could overwrite the results of a later run."""
    # In this order, a job that starts meanwhile is never taken for one that has gone.
    cluster = site.slurm.cluster().name
    held, silent = await site.ask(site.nodes, lambda _, agent: agent.buffers())
    known = {attempt.buffer_id for attempt in site.records.attempts()}
    jobs = site.slurm.jobs()
    # Read again, because a job may have run while squeue answered.
    attempts = [attempt for attempt in site.records.attempts() if attempt.buffer_id in known]

    orphans: dict[str, Attempt] = {}
    for node, buffers in held.items():
        for buffer in buffers:
            job = job_of(buffer.id, cluster)
            if job is not None and buffer.id not in known and job not in jobs:
                orphan = orphans.setdefault(buffer.id, _adopt(buffer, job))
                orphan.nodes.append(node)
                orphan.unsaved |= _may_hold_results(buffer)
    over = [
        attempt
        for attempt in (*attempts, *orphans.values())
        if job_of(attempt.buffer_id, cluster)
        and (attempt.ended or _has_no_hook_to_come(jobs.get(attempt.job)))
    ]
    for attempt in over:
        if not (dry_run or attempt.ended or attempt.job in jobs):
            attempt.ended = True
            site.records.save(attempt)
    return [await _settle(site, attempt, silent, dry_run) for attempt in over]


def find_kept(site: Site, buffer_id: str) -> Attempt:
    attempt = next((it for it in site.records.attempts() if it.buffer_id == buffer_id), None)
    if attempt is None:
        raise NotFound(f"{buffer_id!r} is not kept; `gpunode slurm reconcile` lists those that are")
    # Slurm may have lost a hook, and then never ends the attempt.
    job = None if attempt.ended else site.slurm.jobs().get(attempt.job)
    if job and (job.is_completing or not job.is_over):
        raise InUse(f"job {job.id} is {job.state}, and still has {buffer_id}")
    return attempt


def _has_no_hook_to_come(job: Job | None) -> bool:
    """scancel kills a job's hooks, at times even the teardown, which nothing then repeats."""
    return job is None or (job.is_over and job.buffer_state == "teardown")


async def _settle(site: Site, attempt: Attempt, silent: dict[str, str], dry_run: bool) -> Leftover:
    facts = attempt.buffer_id, attempt.job, attempt.uid, attempt.nodes
    try:
        if faults := {node: silent[node] for node in attempt.nodes if node in silent}:
            raise Error(summarise(faults))
        if attempt.unsaved:
            faults = stage_out.unsaved(await stage_out.look(site, attempt))
        if not (dry_run or faults):
            attempt.ended, attempt.unsaved = True, False
            site.records.save(attempt)
            await stage_out.free(site, attempt)
    except Error as error:
        return Leftover(*facts, "failed", error.detail)
    if faults:
        return Leftover(*facts, "kept", summarise(faults))
    return Leftover(*facts, "would-free" if dry_run else "freed")


def _adopt(buffer: Buffer, job: int) -> Attempt:
    spec = buffer.spec
    needs = Needs(size=spec.size, pool=spec.pool, stage_out=spec.stage_out)
    return Attempt(buffer_id=buffer.id, job=job, uid=spec.uid, gid=spec.gid, needs=needs)


def _may_hold_results(buffer: Buffer) -> bool:
    status = buffer.status
    step = status.error.step if status.error else status.phase
    never_ran = step in ("pending", "setup", "stage-in", "staging-in", "staged-in")
    return bool(buffer.spec.stage_out) and not never_ran
