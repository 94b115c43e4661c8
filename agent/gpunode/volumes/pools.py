"""The pools: what each can really do and hold, found by looking at the host."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpunode import strict
from gpunode.conditions import Condition
from gpunode.config import PoolConfig
from gpunode.errors import Invalid, Unsupported, explain
from gpunode.host.tasks import in_thread
from gpunode.store.store import Store
from gpunode.units import GIB, MIB, format_size
from gpunode.volumes.backends.kinds import BACKENDS
from gpunode.volumes.models import Pool
from gpunode.volumes.record import VolumeRecord
from gpunode.volumes.usage import Usage


@dataclass(frozen=True)
class _Probed:
    kind: str
    path: Path
    capacity: int
    obstacle: str | None


class Pools:
    def __init__(
        self, default_path: Path, store: Store, records: Mapping[str, VolumeRecord], usage: Usage
    ) -> None:
        self._default_path = default_path
        self._store = store
        self._records = records
        self._usage = usage
        self._probed: dict[str, _Probed] = {}

    async def probe(self, configs: Mapping[str, PoolConfig]) -> None:
        probed = {}
        for name, config in (configs or {"default": PoolConfig()}).items():
            path = config.path or self._default_path
            footprint = sum(map(self._usage.footprint, self._volumes_of(name)))
            probed[name] = await in_thread(_probe, config, path, footprint, self._probed.get(name))
        if probed != self._probed:
            self._probed = probed
            self._store.revision.advance()

    def all(self) -> list[Pool]:
        return [self._describe(name) for name in self._probed]

    def usable(self, name: str | None) -> Pool:
        """None names the only pool, or the default one."""
        if name is None:
            name = next(iter(self._probed)) if len(self._probed) == 1 else "default"
            if name not in self._probed:
                raise Invalid(f"pool is required; choose from {', '.join(self._probed)}")
        if name not in self._probed:
            raise Invalid(f"unknown pool {name!r:.80}; {strict.suggest(name, self._probed)}")
        if obstacle := self._probed[name].obstacle:
            raise Unsupported(f"pool {name} is unusable: {obstacle}")
        return self._describe(name)

    def of(self, record: VolumeRecord) -> Pool:
        probed = self._probed.get(record.spec.pool)
        if probed is None or str(probed.path) != record.pool_path:
            raise Unsupported(f"pool {record.spec.pool} at {record.pool_path} has left the config")
        return self.usable(record.spec.pool)

    def conditions(self) -> list[Condition]:
        found = []
        for name, pool in self._probed.items():
            if pool.obstacle:
                found.append(Condition("pool_unusable", f"pool {name}: {pool.obstacle}"))
            elif (reserved := self._reserved(name)) > pool.capacity:
                sizes = f"{format_size(reserved)} of volumes in {format_size(pool.capacity)}"
                found.append(Condition("pool_overcommitted", f"pool {name} has {sizes}"))
        return found

    def _describe(self, name: str) -> Pool:
        pool = self._probed[name]
        return Pool(
            name=name,
            kind=pool.kind,
            path=str(pool.path),
            capacity=pool.capacity,
            free=max(pool.capacity - self._reserved(name), 0) if self._store.readable else None,
            enforced=BACKENDS[pool.kind].enforced,
            can_grow=pool.obstacle is None,
            can_shrink=pool.obstacle is None,
            minimum_size=BACKENDS[pool.kind].minimum_size,
        )

    def _volumes_of(self, name: str) -> list[VolumeRecord]:
        return [record for record in self._records.values() if record.spec.pool == name]

    def _reserved(self, name: str) -> int:
        return sum(record.reserved for record in self._volumes_of(name))


def default_capacity(free: int, total: int, footprint: int, last: int | None) -> int:
    """Free space plus what the volumes take, less headroom for the store and the system."""
    headroom = min(total // 20, 10 * GIB)
    capacity = max(free + footprint - headroom, 0) // MIB * MIB
    # Free space moves with every log line. Drift well inside the headroom wakes no watcher.
    return last if last is not None and abs(capacity - last) < headroom // 4 else capacity


def _probe(config: PoolConfig, path: Path, footprint: int, last: _Probed | None) -> _Probed:
    kinds = [config.kind] if config.kind else list(BACKENDS)
    try:
        path.mkdir(mode=0o711, parents=True, exist_ok=True)
        status = os.statvfs(path)
    except OSError as error:
        return _Probed(kinds[-1], path, 0, f"cannot use {explain(error)}")
    for kind in kinds:
        if (obstacle := BACKENDS[kind].obstacle(path)) is None:
            break
    if not os.access(path, os.W_OK):
        obstacle = f"{path} is not writable"
    capacity = config.capacity or default_capacity(
        free=status.f_bavail * status.f_frsize,
        total=status.f_blocks * status.f_frsize,
        footprint=footprint,
        last=last.capacity if last else None,
    )
    return _Probed(kind, path, capacity, obstacle)
