"""Looks at one pool's place on the host. It blocks."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gpunode.config import PoolConfig
from gpunode.errors import explain
from gpunode.host import mounts, programs
from gpunode.host.files import write_if_changed
from gpunode.units import GIB, MIB
from gpunode.volumes.backends.base import POOL_MARKER, Backend
from gpunode.volumes.backends.image import Image
from gpunode.volumes.backends.kinds import BACKENDS, candidates
from gpunode.volumes.folder import pool_entries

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
    is_untried: bool = False  # a dry run could not tell whether the back end works


def probe(
    config: PoolConfig,
    path: Path,
    *,
    has_volumes: bool,
    last_mount: str | None,
    dry_run: bool = False,
) -> Site:
    """A dry run makes nothing, and judges a new pool by the folder in which it would be made."""
    names = candidates(config)
    try:
        if not BACKENDS[names[0]].takes_whole_pool:
            if absence := _absence(path, has_volumes, last_mount):
                return Site(backend=names[0], obstacle=absence)
            if dry_run:
                path = nearest_existing(path)
            elif not (path / POOL_MARKER).exists():
                path.mkdir(mode=0o711, parents=True, exist_ok=True)
                write_if_changed(path / POOL_MARKER, _MARKER_TEXT)
        elif not BACKENDS[names[0]].is_present(path):
            return Site(backend=names[0], obstacle=BACKENDS[names[0]].obstacle(path))
        site = _choose_backend(names, path, dry_run)
        if not is_writable(path):
            site = replace(site, obstacle=f"{path} is read-only")
        entries = frozenset(pool_entries(path) - {POOL_MARKER})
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


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if place.exists())


def is_writable(folder: Path) -> bool:
    return not mounts.is_read_only(folder) and os.access(folder, os.W_OK)


def _absence(path: Path, has_volumes: bool, last_mount: str | None) -> str | None:
    """A new pool's folder must not be made on the bare mount point of its disk."""
    if (path / POOL_MARKER).exists():
        return None
    if bare := mounts.unmounted_above(path):
        return f"nothing is mounted at {bare}, which /etc/fstab lists"
    if has_volumes or last_mount not in (None, str(mounts.holding(path).target)):
        return f"its disk is not mounted at {last_mount or path}: {path / POOL_MARKER} is missing"
    return None


def _choose_backend(names: Sequence[str], path: Path, dry_run: bool) -> Site:
    obstacles = []
    for name in names:
        if dry_run and _asking_changes_the_host(BACKENDS[name]):
            return Site(backend=name, is_untried=True)
        if (obstacle := BACKENDS[name].obstacle(path)) is None:
            return Site(backend=name)
        obstacles.append(obstacle)
    return Site(backend=names[0], obstacle=obstacles[0])


def _asking_changes_the_host(backend: type[Backend]) -> bool:
    """Once it has its tools, an image back end adds a loop device and loads its module at need."""
    if not issubclass(backend, Image) or os.geteuid() != 0:
        return False
    has_spare = any(not (loop / "loop").exists() for loop in Path("/sys/block").glob("loop*"))
    return all(map(programs.find, backend.packages)) and not (backend.is_loaded() and has_spare)


def _measure(path: Path) -> Disk:
    status = os.statvfs(path)
    return Disk(
        device=path.stat().st_dev,
        mount_point=str(mounts.holding(path).target),
        total=status.f_blocks * status.f_frsize,
        free=status.f_bavail * status.f_frsize,
    )
