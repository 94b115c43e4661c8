"""Checks of what a job asks for that need no node, and its charge as Slurm counts it. All pure."""

import re

from msgspec.structs import replace

from gpunode.buffers import places
from gpunode.buffers.models import Copy, Needs
from gpunode.errors import Invalid
from gpunode.units import MIB, parse_size, round_up

_TRES = "bb/lua"


def normalise(needs: Needs) -> Needs:
    """For needs that came field by field. A script's have passed the same checks."""
    if needs.size is None and needs.pool is not None:
        raise Invalid("pool needs a size", field="size")
    created = [new.name for new in needs.create_persistent]
    for name in (*needs.persistent, *created, *needs.destroy_persistent):
        require_name(name)
    require_distinct(needs)
    return replace(
        needs,
        stage_in=_copies(needs.stage_in, "in", needs),
        stage_out=_copies(needs.stage_out, "out", needs),
    )


def require_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_-]{0,48}[A-Za-z0-9])?", name):
        raise Invalid(
            f"{name!r:.80} cannot name a persistent buffer: use up to 50 of A-Z a-z 0-9 _ -, "
            "with a letter first and a letter or digit last"
        )
    return name


def require_distinct(needs: Needs) -> None:
    variables = [places.persistent_variable(name) for name in needs.persistent]
    created = [new.name for new in needs.create_persistent]
    for names in (variables, created):
        if twice := [name for name in names if names.count(name) > 1]:
            raise Invalid(f"{twice[0]} is named twice")
    if both := set(needs.destroy_persistent) & {*needs.persistent, *created}:
        raise Invalid(f"one job cannot both use and destroy the persistent buffer {min(both)}")


def require_declared(copy: Copy, direction: places.Direction, needs: Needs) -> None:
    """The buffer that a copy reads or writes must be one of the job's."""
    declared = dict.fromkeys(map(places.persistent_variable, needs.persistent), "")
    inner = copy.destination if direction == "in" else copy.source
    if inner and not inner.startswith("/"):
        places.resolve(inner, declared | ({places.JOB: ""} if needs.size else {}))
    elif not (declared or needs.size):
        places.resolve(".", {})  # a list with no buffer at all


def endpoints(needs: Needs) -> list[places.S3Object]:
    outer = [copy.source for copy in needs.stage_in]
    outer += [copy.destination for copy in needs.stage_out if copy.destination]
    return [found for path in outer if (found := places.s3_object(path))]


def tres(needs: Needs) -> str:
    """Persistent buffers outlive the job, and are not charged to it."""
    return f"{_TRES}={_mebibytes(needs.size or 0)}"


def translate_to_tres(text: str) -> str:
    """For a list of sizes such as `lua:2G,4M`. Those of other plugins are left out."""
    items = (item.rpartition(":") for item in text.split(",") if item.strip())
    sizes = (size for plugin, _, size in items if plugin.strip().lower() in ("", "lua"))
    return f"{_TRES}={sum(_mebibytes(parse_size(size)) for size in sizes)}"


def _mebibytes(size: int) -> int:
    return round_up(size, MIB) // MIB


def _copies(copies: list[Copy], direction: places.Direction, needs: Needs) -> list[Copy]:
    checked = []
    for index, copy in enumerate(copies):
        try:
            checked.append(places.normalise(copy, direction))
            require_declared(checked[-1], direction, needs)
        except Invalid as error:
            field = f"stage_{direction}[{index}]"
            raise Invalid(f"{field}: {error.detail}", field=field) from None
    return checked
