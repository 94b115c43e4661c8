"""The volumes of the node: checks each wish, records it and waits for the disk to follow."""

import asyncio
import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from gpunode.conditions import Condition
from gpunode.config import Config
from gpunode.errors import Conflict, Error, NotFound, Unavailable
from gpunode.host.tasks import Alarm
from gpunode.store.store import Store
from gpunode.store.write import Write
from gpunode.volumes import rules
from gpunode.volumes.backends.kinds import BACKENDS, backend_of
from gpunode.volumes.converger import Converger
from gpunode.volumes.models import ResizeRequest, Volume, VolumeRequest, VolumeSpec, VolumeStatus
from gpunode.volumes.pools import Pools
from gpunode.volumes.record import VolumeRecord
from gpunode.volumes.usage import Usage

# Given the current record, returns the one to commit, or raises the refusal.
Decision = Callable[[VolumeRecord | None], VolumeRecord | None]


class _Busy(Conflict):
    """The volume's last change is still under way."""


class Volumes:
    def __init__(self, config: Config, default_pool: Path, store: Store) -> None:
        self._config = config
        self._store = store
        self._agent = rules.Agent(os.geteuid(), os.getegid())
        self._records = store.table("volume", VolumeRecord)
        self._converger = Converger(store, self._records)
        self._usage = Usage(store.revision)
        self._alarm = Alarm()
        self.pools = Pools(default_pool, store, self._records, self._usage)
        self.recovered = asyncio.Event()

    def reconfigure(self, config: Config) -> None:
        self._config = config
        self._alarm.ring()

    async def run(self) -> None:
        try:
            await self._converger.recover()
            while True:
                await self._usage.refresh_due(self._converger.attached_records())
                await self.pools.probe(self._config.pools)
                self.recovered.set()
                await self._alarm.sleep(self._config.volumes.interval)
                self._converger.retry()
        finally:
            self._converger.cancel()

    def all(self) -> list[Volume]:
        self._store.require_readable()
        return [self._describe(self._records[volume_id]) for volume_id in sorted(self._records)]

    def usable_paths(self) -> dict[str, str]:
        """By id, the folder of each volume that a job can use now."""
        return {r.id: str(backend_of(r).data_path) for r in self._converger.attached_records()}

    async def get(self, volume_id: str) -> Volume:
        if self._converger.is_attached(record := self._require(volume_id)):
            await self._usage.refresh(record)
        return self._describe(self._require(volume_id))

    def conditions(self) -> list[Condition]:
        return self.pools.conditions() + self._converger.conditions()

    async def put(
        self, volume_id: str, request: VolumeRequest, write: Write
    ) -> tuple[Volume, bool]:
        """Also returns whether this call created the volume."""
        nonce = uuid.uuid4().hex

        def decide(record: VolumeRecord | None) -> VolumeRecord:
            if record is None:
                write.require_generation(None)
                return self._new_record(volume_id, nonce, request)
            if record.deleting:
                raise _Busy(f"volume {volume_id} is still being deleted")
            spec = self._normalise(request, request.pool or record.spec.pool, record.kind)
            if write.if_match is None:
                rules.require_same(record, spec)
                return record
            rules.require_only_size_changes(record, spec)
            return self._resized(record, spec.size, used)

        used = await self._exact_use(volume_id) if write.if_match is not None else None
        try:
            record = await self._change(volume_id, write, decide)
        except Error:
            await self._discard_unmade(volume_id, nonce)
            raise
        return self._describe_changed(record), bool(record and record.nonce == nonce)

    async def resize(
        self, volume_id: str, direction: rules.Direction, request: ResizeRequest, write: Write
    ) -> Volume:
        def decide(_: VolumeRecord | None) -> VolumeRecord:
            record = self._require(volume_id)
            size_step = BACKENDS[record.kind].size_step
            has_if_match = write.if_match is not None
            target = rules.target_size(
                record.spec.size, direction, request, size_step, has_if_match=has_if_match
            )
            return self._resized(record, target, used)

        used = await self._exact_use(volume_id) if direction == "shrink" else None
        return self._describe_changed(await self._change(volume_id, write, decide))

    async def delete(self, volume_id: str, write: Write) -> Volume | None:
        """Returns the volume if it is still being deleted."""

        def decide(record: VolumeRecord | None) -> VolumeRecord | None:
            if record is None or record.deleting:
                return record
            return replace(record, deleting=True, error=None, generation=record.generation + 1)

        record = await self._change(volume_id, write, decide)
        return self._describe(record) if record and record.deleting and not write.dry_run else None

    async def _change(self, volume_id: str, write: Write, decide: Decision) -> VolumeRecord | None:
        """Commits the decision and waits for its work. Returns the record as it then stands."""
        deadline = time.monotonic() + write.wait
        with suppress(TimeoutError):
            await asyncio.wait_for(self.recovered.wait(), write.wait)
        if not self.recovered.is_set():
            raise Unavailable("the agent is still recovering its volumes; try again")
        while True:
            try:
                wish = await self._commit(volume_id, write, decide)
                break
            except _Busy:
                if not await self._converger.wait_for_attempt(volume_id, deadline):
                    raise
        if wish is None or write.dry_run:
            return wish
        attempt = self._converger.start(volume_id)
        if await self._converger.wait_for_attempt(volume_id, deadline) and (
            error := attempt.result()
        ):
            raise error
        return self._records.get(volume_id)

    async def _commit(self, volume_id: str, write: Write, decide: Decision) -> VolumeRecord | None:
        async with self._store.transaction(write) as transaction:
            if record := self._records.get(volume_id):
                write.require_generation(record.generation)
            if wish := decide(record):
                transaction.put(self._records, volume_id, wish)
        return wish

    async def _discard_unmade(self, volume_id: str, nonce: str) -> None:
        """A caller who is told that the creation failed must be left with nothing."""
        record = self._records.get(volume_id)
        if record and record.nonce == nonce and record.step == "create":
            with suppress(Error):
                await self.delete(volume_id, Write(wait=10))

    def _new_record(self, volume_id: str, nonce: str, request: VolumeRequest) -> VolumeRecord:
        pool = self.pools.usable(request.pool)
        spec = self._normalise(request, pool.name, pool.kind)
        rules.check_create(spec, pool, self._agent)
        return VolumeRecord(
            id=volume_id,
            nonce=nonce,
            kind=pool.kind,
            pool_path=pool.path,
            spec=spec,
            first_spec=spec,
        )

    def _resized(self, record: VolumeRecord, target: int, used: int | None) -> VolumeRecord:
        if target == record.spec.size and not record.deleting:
            return record
        if (phase := self._converger.phase(record)) != "ready":
            raise _Busy(f"volume {record.id} is {phase}; resize it once it is ready", phase=phase)
        rules.check_resize(record, target, self.pools.of(record), used)
        spec = replace(record.spec, size=target)
        return replace(record, spec=spec, error=None, generation=record.generation + 1)

    def _normalise(self, request: VolumeRequest, pool: str, kind: str) -> VolumeSpec:
        size_step = BACKENDS[kind].size_step
        return rules.normalise(request, pool, size_step, self._agent.uid, self._agent.gid)

    def _require(self, volume_id: str) -> VolumeRecord:
        self._store.require_readable()
        if (record := self._records.get(volume_id)) is None:
            raise NotFound(f"there is no volume {volume_id}")
        return record

    async def _exact_use(self, volume_id: str) -> int | None:
        record = self._records.get(volume_id)
        is_there = record and self._converger.is_attached(record)
        return await self._usage.exact(record) if record and is_there else None

    def _describe_changed(self, record: VolumeRecord | None) -> Volume:
        if record is None:
            raise Conflict("the volume was deleted while this request waited")
        return self._describe(record)

    def _describe(self, record: VolumeRecord) -> Volume:
        backend = backend_of(record)
        status = VolumeStatus(
            phase=self._converger.phase(record),
            path=str(backend.data_path),
            size=record.size or None,
            used=self._usage.used(record),
            enforced=backend.enforced,
            error=self._converger.failure(record),
        )
        return Volume(id=record.id, generation=record.generation, spec=record.spec, status=status)
