"""The hooks that talk to agents. Slurm may kill each at any moment, and run it again."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from gpunode.errors import Error
from gpunode.models import Needs
from gpunode.slurm import stage_in, stage_out
from gpunode.slurm.records import Attempt
from gpunode.slurm.settings import Settings
from gpunode.slurm.site import Site


def run(settings: Settings, name: str, arguments: Sequence[str]) -> None:
    async def hook() -> None:
        async with Site(settings, patient=True) as site:
            await _HOOKS[name](site, *arguments)

    asyncio.run(hook())


async def data_in(site: Site, job: str) -> None:
    if _wants_buffer(attempt := site.records.current(int(job))):
        await stage_in.ahead(site, attempt)


async def pre_run(site: Site, job: str) -> None:
    if _wants_buffer(attempt := site.records.current(int(job))):
        await stage_in.claim(site, attempt)


async def data_out(site: Site, job: str) -> None:
    attempt = site.records.current(int(job))
    if attempt.unsaved:  # Slurm calls this as it signals the job, which may yet write a checkpoint
        site.slurm.job_once_quiet(attempt.job)
    await stage_out.save(site, attempt)


async def job_teardown(site: Site, job: str, hurry: str) -> None:
    """Unsaved results outlive it, for `gpunode slurm save` or `discard`."""
    attempts = site.records.attempts(int(job))
    for attempt in attempts:
        if not attempt.ended:
            if attempt.unsaved and hurry == "true" and _owner_gave_up(site, attempt):
                attempt.unsaved = False
            attempt.ended = True
            site.records.save(attempt)
    for attempt in attempts:
        if not attempt.unsaved:
            await stage_out.free(site, attempt)


def _wants_buffer(attempt: Attempt) -> bool:
    """Slurm takes any comment that starts with #DW for a directive."""
    return attempt.needs != Needs()


def _owner_gave_up(site: Site, attempt: Attempt) -> bool:
    """Whether the hurry came from `scancel --hurry`.

    Slurm also hurries when it restarts from an old state, by when the job may have completed, and
    at a plain scancel of a requeued job whose last run is still being saved.
    """
    with suppress(Error):
        job = site.slurm.job_once_quiet(attempt.job)
        return job.state in ("CANCELLED", "STAGE_OUT") and job.restarts == attempt.restarts
    return False


_HOOKS: dict[str, Callable[..., Awaitable[None]]] = {
    "data_in": data_in,
    "pre_run": pre_run,
    "data_out": data_out,
    "job_teardown": job_teardown,
}
