"""What may be created and resized. Pure functions, which raise their refusals."""

from dataclasses import dataclass
from typing import Literal

from gpunode.errors import Conflict, Invalid, NoCapacity, Unsupported
from gpunode.units import format_size, round_up
from gpunode.volumes.models import Pool, ResizeRequest, VolumeRequest, VolumeSpec
from gpunode.volumes.record import VolumeRecord

Direction = Literal["grow", "shrink"]


@dataclass(frozen=True)
class Agent:
    """Who the agent runs as."""

    uid: int
    gid: int


def normalise(request: VolumeRequest, pool: str, step: int, uid: int, gid: int) -> VolumeSpec:
    return VolumeSpec(
        size=round_up(request.size, step),
        pool=pool,
        shared=request.shared,
        uid=uid if request.uid is None else request.uid,
        gid=gid if request.gid is None else request.gid,
    )


def check_create(spec: VolumeSpec, pool: Pool, agent: Agent) -> None:
    if agent.uid != 0 and (spec.uid, spec.gid) != (agent.uid, agent.gid):
        raise Unsupported(
            f"the agent runs without privileges as {agent.uid}:{agent.gid}, "
            f"so it cannot give a volume to {spec.uid}:{spec.gid}"
        )
    _require_minimum(spec.size, pool)
    _require_room(spec.size, pool)


def require_same(record: VolumeRecord, spec: VolumeSpec) -> None:
    """For a PUT without If-Match on a volume that exists."""
    if spec not in (record.spec, record.first_spec):
        raise Conflict(
            f"volume {record.id} exists with {_differences(record.spec, spec)}; "
            "grow or shrink it, or choose another id",
            generation=record.generation,
        )


def require_only_size_changes(record: VolumeRecord, spec: VolumeSpec) -> None:
    """For a PUT with If-Match."""
    if fixed := _differences(record.spec, spec, ignore=("size",)):
        raise Conflict(f"only a volume's size can change, and {record.id} has {fixed}")


def target_size(
    size: int, direction: Direction, request: ResizeRequest, step: int, *, has_if_match: bool
) -> int:
    if request.to is not None and request.by is None:
        target = round_up(request.to, step)
    elif request.by is not None and request.to is None:
        if not has_if_match:
            raise Invalid(
                "`by` needs If-Match, or a retry would resize twice; send it, or use `to`"
            )
        target = round_up(size + (request.by if direction == "grow" else -request.by), step)
        if target <= 0:
            raise Invalid(
                f"shrinking {format_size(size)} by {format_size(request.by)} leaves nothing; "
                "delete the volume instead",
                size=size,
                by=request.by,
            )
        if target == size:
            raise Invalid(f"this pool resizes in steps of {format_size(step)}", step=step)
    else:
        raise Invalid("give either `to` or `by`")
    if target != size and (target > size) != (direction == "grow"):
        raise Invalid(
            f"cannot {direction} from {format_size(size)} to {format_size(target)}",
            size=size,
            to=target,
        )
    return target


def check_resize(record: VolumeRecord, target: int, pool: Pool, used: int | None) -> None:
    is_growth = target > record.spec.size
    if record.spec.shared:
        raise Unsupported(f"volume {record.id} is shared, and a shared volume does not resize")
    if not (pool.can_grow if is_growth else pool.can_shrink):
        verb = "grow" if is_growth else "shrink"
        raise Unsupported(f"pool {pool.name} ({pool.kind}) cannot {verb} its volumes")
    if is_growth:
        _require_room(target - record.reserved, pool)
    else:
        _require_minimum(target, pool)
        require_above_use(record.id, target, used or 0)


def require_above_use(volume_id: str, target: int, used: int) -> None:
    if target <= used:
        raise NoCapacity(
            f"volume {volume_id} holds {format_size(used)}, "
            f"so it cannot shrink to {format_size(target)}",
            used=used,
            wanted=target,
        )


def _require_minimum(size: int, pool: Pool) -> None:
    if size < pool.minimum_size:
        raise Invalid(
            f"a volume in pool {pool.name} ({pool.kind}) needs at least "
            f"{format_size(pool.minimum_size)}, not {format_size(size)}",
            minimum=pool.minimum_size,
            wanted=size,
        )


def _require_room(wanted: int, pool: Pool) -> None:
    free = pool.free or 0
    if wanted > free:
        raise NoCapacity(
            f"pool {pool.name} has {format_size(free)} free, and this needs {format_size(wanted)}",
            free=free,
            wanted=wanted,
        )


def _differences(current: VolumeSpec, wanted: VolumeSpec, ignore: tuple[str, ...] = ()) -> str:
    return ", ".join(
        f"{name} {getattr(current, name)} (not {getattr(wanted, name)})"
        for name in current.__struct_fields__
        if name not in ignore and getattr(current, name) != getattr(wanted, name)
    )
