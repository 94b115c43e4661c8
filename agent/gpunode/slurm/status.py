"""The text of `scontrol show bbstat`."""

from collections.abc import Sequence

from gpunode.models import Buffer
from gpunode.slurm.site import Site
from gpunode.units import format_size

_FIRST_TO_NAME_THE_CALLER = (23, 2)


async def report(site: Site, uid: str = "") -> str:
    """Any user can ask, so only the nodes that hold that user's buffers are contacted."""
    # Before 23.02 the first argument is whatever the caller typed.
    if uid.isdecimal() and site.slurm.cluster().release >= _FIRST_TO_NAME_THE_CALLER:
        return f"{_pools(site)}\n{await _buffers(site, int(uid))}"
    return _pools(site)


def _pools(site: Site) -> str:
    rows = [
        (
            name,
            str(len(pools)),
            format_size(sum(pool.capacity for pool in pools)),
            format_size(sum(pool.free or 0 for pool in pools)),
            format_size(max(pool.capacity for pool in pools)),
        )
        for name, pools in site.records.pools_by_name().items()
    ]
    if not rows:
        return "No pool is known yet; an operator must run `gpunode slurm pools`.\n"
    seen = min(node.seen for node in site.records.pools().values()).astimezone()
    table = _table(("POOL", "NODES", "CAPACITY", "FREE", "LARGEST"), rows)
    return f"Pools as of {seen:%Y-%m-%d %H:%M:%S}\n{table}"


async def _buffers(site: Site, uid: int) -> str:
    own = [attempt for attempt in site.records.attempts() if attempt.uid == uid]
    answers, faults = await site.ask(
        {node for attempt in own for node in attempt.nodes}, lambda _, agent: agent.buffers()
    )
    held = {(node, buffer.id): buffer for node, buffers in answers.items() for buffer in buffers}
    rows = []
    for attempt in own:
        for node in attempt.nodes:
            if buffer := held.get((node, attempt.buffer_id)):
                rows.append((str(attempt.job), node, buffer.id, *_describe(buffer)))
            elif node in faults:
                rows.append(
                    (str(attempt.job), node, attempt.buffer_id, "-", "unknown", "no answer")
                )
    columns = ("JOB", "NODE", "BUFFER", "SIZE", "PHASE", "DETAIL")
    return _table(columns, rows) if rows else "You have no buffers.\n"


def _describe(buffer: Buffer) -> tuple[str, str, str]:
    status, size = buffer.status, buffer.spec.size
    copied = f"{format_size(status.progress.bytes)} copied" if status.progress else ""
    detail = status.error.detail if status.error else copied
    return format_size(size) if size else "-", status.phase, detail


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(columns, *rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (columns, *rows))
    return "".join(f"{line}\n" for line in lines)
