"""The pools: what each can really do and hold, and how much of it is given out."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpunode import strict
from gpunode.conditions import Condition
from gpunode.config import Config, PoolConfig
from gpunode.errors import Invalid, Unavailable, Unsupported
from gpunode.host.tasks import in_thread
from gpunode.units import MIB, format_size
from gpunode.volumes import pool_probe
from gpunode.volumes.backends.kinds import BACKENDS, candidates
from gpunode.volumes.folder import hidden_name
from gpunode.volumes.models import Pool
from gpunode.volumes.pool_probe import Site
from gpunode.volumes.record import VolumeRecord
from gpunode.volumes.records import Records
from gpunode.volumes.usage import Usage

_PROBE_DEADLINE_SECONDS = 5


@dataclass(frozen=True)
class _State:
    path: str
    backend: str
    capacity: int
    obstacle: str | None
    warnings: tuple[Condition, ...]


def configured_pools(config: Config, default_path: Path) -> dict[str, tuple[PoolConfig, Path]]:
    pools = config.pools or {"default": PoolConfig()}
    return {name: (pool, pool.path or default_path) for name, pool in pools.items()}


class Pools:
    """A volume belongs to the pool at its path, so renaming a pool loses nothing."""

    def __init__(self, records: Records, usage: Usage) -> None:
        self._records = records
        self._store = records.store
        self._usage = usage
        # Where each pool's disk was mounted, by the pool's path.
        self._mount_points = self._store.table("pool", str, watched=False)
        self._probes: dict[Path, asyncio.Task[Site]] = {}
        self._states: dict[str, _State] = {}
        self._sums: tuple[int, Counter[str]] = (0, Counter())

    async def probe(self, pools: Mapping[str, tuple[PoolConfig, Path]]) -> None:
        before = list(self._records.values())
        found = await asyncio.gather(*(self._look(*pool) for pool in pools.values()))
        sites = dict(zip(pools, found, strict=True))
        # A volume that came, went or changed meanwhile may be on the disk and not in the records.
        records = {record.nonce: record for record in [*before, *self._records.values()]}
        states = {}
        for name, (config, path) in pools.items():
            site, together = sites[name], _on_same_disk(name, pools, sites)
            promised = sum(pool.capacity or 0 for pool, _ in together) if config.capacity else 0
            own = [record for record in records.values() if record.pool_path == str(path)]
            states[name] = _State(
                path=str(path),
                backend=site.backend,
                capacity=self._capacity(name, pools, sites, before),
                obstacle=site.obstacle,
                warnings=self._warnings(name, promised, site, own),
            )
        if states != self._states:
            self._states = states
            self._store.revision.advance()
        await self._remember({str(path): sites[name] for name, (_, path) in pools.items()})

    def all(self) -> list[Pool]:
        return [self._describe(name) for name in self._states]

    def choose(self, name: str | None) -> str:
        """None names the only pool, or the default one."""
        if name is None:
            name = next(iter(self._states)) if len(self._states) == 1 else "default"
            if name not in self._states:
                raise Invalid(f"pool is required; choose from {', '.join(self._states)}")
        if name not in self._states:
            raise Invalid(f"unknown pool {name!r:.80}; {strict.suggest(name, self._states)}")
        return name

    def usable(self, name: str) -> tuple[Pool, str]:
        """The pool, and the back end of its new volumes."""
        if obstacle := self._states[name].obstacle:
            raise Unsupported(f"pool {name} is unusable: {obstacle}")
        return self._describe(name), self._states[name].backend

    def name_of(self, record: VolumeRecord) -> str:
        """Today's name, which is the one that tokens are limited by."""
        names = (name for name, state in self._states.items() if state.path == record.pool_path)
        return next(names, record.spec.pool)

    def of(self, record: VolumeRecord) -> Pool:
        for name, state in self._states.items():
            if state.path == record.pool_path:
                return self.usable(name)[0]
        raise Unsupported(f"pool {record.spec.pool} at {record.pool_path} has left the config")

    def conditions(self) -> list[Condition]:
        found = []
        for name, state in self._states.items():
            if state.obstacle:
                found.append(Condition("pool_unusable", f"pool {name}: {state.obstacle}"))
            elif (reserved := self._reserved(state)) > state.capacity:
                sizes = f"{format_size(reserved)} of volumes in {format_size(state.capacity)}"
                found.append(Condition("pool_overcommitted", f"pool {name} has {sizes}"))
            found += state.warnings
        paths = {state.path for state in self._states.values()}
        left = {r.spec.pool for r in self._records.values() if paths and r.pool_path not in paths}
        return found + [
            Condition("pool_removed", f"pool {name} has left the config; its volumes cannot resize")
            for name in sorted(left)
        ]

    async def _look(self, config: PoolConfig, path: Path) -> Site:
        """A probe that hangs on a dead disk is waited for again, and not joined by another."""
        if path not in self._probes or self._probes[path].done():
            # Behind a store that cannot be read there may be volumes.
            has_volumes = not self._store.readable or any(
                record.pool_path == str(path) for record in self._records.values()
            )
            last_mount = self._mount_points.get(str(path))
            self._probes[path] = asyncio.create_task(
                in_thread(
                    pool_probe.probe, config, path, has_volumes=has_volumes, last_mount=last_mount
                )
            )
        if (await asyncio.wait([self._probes[path]], timeout=_PROBE_DEADLINE_SECONDS))[0]:
            return self._probes.pop(path).result()
        return Site(backend=candidates(config)[0], obstacle=f"{path} does not answer")

    def _capacity(
        self,
        name: str,
        pools: Mapping[str, tuple[PoolConfig, Path]],
        sites: Mapping[str, Site],
        before: list[VolumeRecord],
    ) -> int:
        (config, path), disk = pools[name], sites[name].disk
        if disk is None:
            return 0
        if BACKENDS[sites[name].backend].takes_whole_pool:
            return disk.total // MIB * MIB
        if config.capacity:
            return config.capacity
        together = _on_same_disk(name, pools, sites)
        paths = {str(path) for _, path in together}
        records = [record for record in self._records.values() if record.pool_path in paths]
        last = self._states.get(name)
        last_capacity = (
            last.capacity if last and last.path == str(path) and not last.obstacle else None
        )
        is_settled = records == [r for r in before if r.pool_path in paths] and not any(
            record.step for record in records
        )
        if last_capacity is not None and not is_settled:
            return last_capacity  # free space and the records are of different moments
        return pool_probe.default_capacity(
            disk,
            footprint=sum(map(self._footprint, records)),
            promised=sum(pool.capacity or 0 for pool, _ in together),
            sharers=sum(pool.capacity is None for pool, _ in together),
            last=last_capacity,
        )

    def _footprint(self, record: VolumeRecord) -> int:
        if BACKENDS[record.backend].preallocates:
            return min(record.size, record.spec.size)
        use = self._usage.of(record)
        return min(use.used, record.size) if use else 0

    def _warnings(
        self, name: str, promised: int, site: Site, records: list[VolumeRecord]
    ) -> tuple[Condition, ...]:
        found = []
        if site.disk and promised > site.disk.total:
            detail = (
                f"pool {name} is on a disk of {format_size(site.disk.total)}, "
                f"and the capacities stated for that disk come to {format_size(promised)}"
            )
            found.append(Condition("pool_exceeds_disk", detail))
        strangers = sorted(site.entries.difference(*((r.id, hidden_name(r)) for r in records)))
        if strangers and self._store.readable and not site.obstacle:
            detail = (
                f"pool {name} holds {len(strangers)} entries with no record, such as "
                f"{strangers[0]!r}; they are left alone, and `gpunode repair` adopts lost volumes"
            )
            found.append(Condition("unrecorded_data", detail))
        return tuple(found)

    async def _remember(self, sites: Mapping[str, Site]) -> None:
        with suppress(Unavailable):  # the store has a condition of its own
            async with self._store.transaction() as transaction:
                for path in self._mount_points.keys() - sites.keys():
                    transaction.delete(self._mount_points, path)
                for path, site in sites.items():
                    if site.disk:
                        transaction.put(self._mount_points, path, site.disk.mount_point)

    def _describe(self, name: str) -> Pool:
        state = self._states[name]
        backend = BACKENDS[state.backend]
        return Pool(
            name=name,
            kind=backend.kind,
            filesystem=backend.filesystem,
            path=state.path,
            capacity=state.capacity,
            free=max(state.capacity - self._reserved(state), 0) if self._store.readable else None,
            enforced=backend.enforced,
            can_grow=not state.obstacle and backend.resizing("grow") != "never",
            can_shrink=not state.obstacle and backend.resizing("shrink") != "never",
            minimum_size=backend.minimum_size,
            size_step=max(state.capacity, 1) if backend.takes_whole_pool else backend.size_step,
        )

    def _reserved(self, state: _State) -> int:
        """Summed once for each revision, since every answer and condition asks for it."""
        if self._sums[0] != self._store.revision.value:
            sums: Counter[str] = Counter()
            for record in self._records.values():
                sums[record.pool_path] += record.reserved
            self._sums = self._store.revision.value, sums
        return self._sums[1][state.path]


def _on_same_disk(
    name: str, pools: Mapping[str, tuple[PoolConfig, Path]], sites: Mapping[str, Site]
) -> list[tuple[PoolConfig, Path]]:
    devices = {pool: site.disk.device for pool, site in sites.items() if site.disk}
    return [pools[pool] for pool, device in devices.items() if device == devices.get(name)]
