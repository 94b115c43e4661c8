"""Looks at one pool's place on the host. It blocks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpunode.config import PoolConfig
from gpunode.errors import explain
from gpunode.host import mounts
from gpunode.host.files import write_if_changed
from gpunode.units import GIB, MIB
from gpunode.volumes.backends.base import POOL_MARKER
from gpunode.volumes.backends.kinds import BACKENDS, candidates

_MARKER_TEXT = b"gpunode keeps volumes here. Without this file it takes the disk for unmounted.\n"


@dataclass(frozen=True, kw_only=True)
class Disk:
    device: int
    mount_point: str
    total: int  # as df shows it; on btrfs, used and free add up to less as it fills
    free: int


@dataclass(frozen=True, kw_only=True)
class Site:
    """Without a `disk`, nothing is known of the pool, and `obstacle` says why."""

    backend: str
    obstacle: str | None = None
    disk: Disk | None = None
    entries: frozenset[str] = frozenset()


def probe(config: PoolConfig, path: Path, *, has_volumes: bool, last_mount: str | None) -> Site:
    names = candidates(config)
    try:
        if not BACKENDS[names[0]].takes_whole_pool:
            if absence := _claim_folder(path, has_volumes, last_mount):
                return Site(backend=names[0], obstacle=absence)
        elif not BACKENDS[names[0]].is_present(path):
            return Site(backend=names[0], obstacle=BACKENDS[names[0]].obstacle(path))
        site = _choose_backend(names, path)
        if mounts.is_read_only(path) or not os.access(path, os.W_OK):
            site = replace(site, obstacle=f"{path} is read-only")
        entries = frozenset(os.listdir(path)) - {POOL_MARKER, "lost+found"}
        return replace(site, disk=_measure(path), entries=entries)
    except OSError as error:
        return Site(backend=names[0], obstacle=f"cannot use {explain(error)}")


def default_capacity(
    disk: Disk, footprint: int, promised: int, sharers: int, last: int | None
) -> int:
    """Free space plus what volumes take, less headroom for the store and the system.

    Of that, `promised` goes to pools with a stated capacity, and `sharers` divide the rest.
    """
    headroom = min(disk.total // 20, 10 * GIB)
    capacity = max(disk.free + footprint - headroom - promised, 0) // sharers // MIB * MIB
    # Free space moves with every log line. Drift well inside the headroom wakes no watcher.
    return (
        last if last is not None and abs(capacity - last) < headroom // 4 // sharers else capacity
    )


def _claim_folder(path: Path, has_volumes: bool, last_mount: str | None) -> str | None:
    """Makes a new pool's folder, unless that would put it on the bare mount point of its disk."""
    if (path / POOL_MARKER).exists():
        return None
    if bare := mounts.unmounted_above(path):
        return f"nothing is mounted at {bare}, which /etc/fstab lists"
    if has_volumes or last_mount not in (None, str(mounts.holding(path).target)):
        return f"its disk is not mounted at {last_mount or path}: {path / POOL_MARKER} is missing"
    path.mkdir(mode=0o711, parents=True, exist_ok=True)
    write_if_changed(path / POOL_MARKER, _MARKER_TEXT)
    return None


def _choose_backend(names: Sequence[str], path: Path) -> Site:
    obstacles = []
    for name in names:
        if (obstacle := BACKENDS[name].obstacle(path)) is None:
            return Site(backend=name)
        obstacles.append(obstacle)
    return Site(backend=names[0], obstacle=obstacles[0])


def _measure(path: Path) -> Disk:
    status = os.statvfs(path)
    return Disk(
        device=path.stat().st_dev,
        mount_point=str(mounts.holding(path).target),
        total=status.f_blocks * status.f_frsize,
        free=status.f_bavail * status.f_frsize,
    )
