"""Saves a job's results, and frees its buffers once nothing in them is wanted."""

from collections.abc import Mapping

from gpunode.client import Client
from gpunode.errors import Error
from gpunode.models import Buffer
from gpunode.slurm.records import Attempt
from gpunode.slurm.site import Site, find_buffer, summarise

_FREE_SECONDS = 60  # longer than Slurm's default KillWait


async def save(site: Site, attempt: Attempt) -> None:
    async def copy_out(_: str, agent: Client) -> Buffer:
        await agent.stage_out_buffer(attempt.buffer_id)
        if buffer := await agent.wait_for_buffer(attempt.buffer_id):
            return buffer
        raise Error("the buffer was deleted during its stage-out")

    buffers, faults = await site.ask(attempt.nodes, copy_out)
    if faults := faults or unsaved(buffers):
        kept = f"; the data is kept as {attempt.buffer_id}" if attempt.unsaved else ""
        raise Error(summarise(faults) + kept)
    attempt.unsaved = False
    site.records.save(attempt)


async def look(site: Site, attempt: Attempt) -> dict[str, Buffer]:
    """The attempt's buffer on each node that still has it."""
    found = await site.each(attempt.nodes, lambda _, agent: find_buffer(agent, attempt.buffer_id))
    return {node: buffer for node, buffer in found.items() if buffer}


async def free(site: Site, attempt: Attempt) -> None:
    """Whatever the buffers hold. The record goes last, so that a failure is tried again."""

    async def delete(_: str, agent: Client) -> None:
        if left := await agent.delete_buffer(attempt.buffer_id, hurry=True, wait=_FREE_SECONDS):
            cause = f": {left.status.error.detail}" if left.status.error else ""
            raise Error(f"the buffer is still being deleted{cause}")

    await site.each(attempt.nodes, delete)
    site.records.forget(attempt)


def unsaved(buffers: Mapping[str, Buffer]) -> dict[str, str]:
    """Why each node's results are not safe. A source need exist on only one of the nodes."""
    errors = {node: buffer.status.error for node, buffer in buffers.items()}
    # Of the nodes that have saved all that they had.
    missing = [
        set(error.missing if error else ())
        for node, error in errors.items()
        if (error and error.missing) or buffers[node].status.phase == "staged-out"
    ]
    # With %N or a list, another node may never have looked for the same name.
    sources = {tuple(copy.source for copy in it.spec.stage_out) for it in buffers.values()}
    is_listed = any(copy.type == "list" for it in buffers.values() for copy in it.spec.stage_out)

    def is_elsewhere(source: str, node: str) -> bool:
        if len(sources) > 1 and node in source:
            return False
        return any(not lacks if is_listed else source not in lacks for lacks in missing)

    faults = {}
    for node, buffer in buffers.items():
        error = errors[node]
        if error is None:
            if buffer.status.phase not in ("staged-out", "teardown"):
                faults[node] = f"the buffer is still {buffer.status.phase}"
        elif not (error.missing and all(is_elsewhere(source, node) for source in error.missing)):
            faults[node] = f"{error.step} failed: {error.detail}"
    return faults
