"""Turns a request into a spec, and says which specs count as the same. All pure."""

import hashlib
from collections.abc import Callable
from datetime import UTC, datetime

import msgspec
from msgspec.structs import asdict, replace

from gpunode.buffers import directives, needs
from gpunode.buffers.models import LAST_MOMENT, BufferRequest, BufferSpec, Needs
from gpunode.errors import Invalid
from gpunode.strict import differing
from gpunode.units import round_up
from gpunode.volumes.models import Pool

_CHANGEABLE = ("expected_start", "time_limit", "stage_out")


def from_request(request: BufferRequest) -> BufferSpec:
    """The first step of validation, which needs no node."""
    given = Needs(**{name: getattr(request, name) for name in Needs.__struct_fields__})
    if request.script is None:
        if request.het_component is not None:
            raise Invalid("het_component needs a script", field="het_component")
        wanted = needs.normalise(given)
    elif given != Needs():
        raise Invalid("give either a script, or the fields that it stands for", field="script")
    else:
        wanted = directives.parse(request.script, request.het_component or 0)
    if wanted == Needs():
        if request.script is None:
            raise Invalid("a buffer needs a size, or a script")
        part = "" if request.het_component is None else f" for component {request.het_component}"
        raise Invalid(f"the script has no #DW or #BB directive{part} above its first command")
    return BufferSpec(
        **asdict(wanted),
        uid=request.uid,
        gid=request.gid,
        expected_start=_moment(request.expected_start),
        time_limit=request.time_limit,
    )


def fit(spec: BufferSpec, find_pool: Callable[[str | None], Pool]) -> BufferSpec:
    """Names each pool, and rounds each size up to one that it can make."""

    def fitted(size: int, name: str | None) -> dict[str, object]:
        pool = find_pool(name)
        return {"size": round_up(max(size, pool.minimum_size), pool.size_step), "pool": pool.name}

    created = [replace(new, **fitted(new.size, new.pool)) for new in spec.create_persistent]
    own = fitted(spec.size, spec.pool) if spec.size else {}
    return replace(spec, create_persistent=created, **own)


def _moment(given: datetime | float | None) -> datetime | None:
    if given is None:
        return None
    seconds = given.timestamp() if isinstance(given, datetime) else given
    if not 0 <= seconds < LAST_MOMENT:
        raise Invalid(
            "expected_start must be from 1970 to 2241; leave it out where it is not known",
            field="expected_start",
        )
    return datetime.fromtimestamp(seconds, UTC)


def digest(spec: BufferSpec) -> str:
    return hashlib.sha256(msgspec.json.encode(spec)).hexdigest()


def differences(current: BufferSpec, wanted: BufferSpec, *, may_change: bool) -> list[str]:
    return [name for name in differing(current, wanted) if not (may_change and name in _CHANGEABLE)]
