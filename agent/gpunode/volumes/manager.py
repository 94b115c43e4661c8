"""The volumes of the node: what callers may ask of them, and the loops that look after them."""

import asyncio
import os
import uuid
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from gpunode import strict
from gpunode.conditions import Condition
from gpunode.config import Config
from gpunode.errors import Conflict, Error
from gpunode.host.tasks import Alarm, in_thread
from gpunode.store.store import Store
from gpunode.store.write import Write
from gpunode.volumes import rules, steps
from gpunode.volumes.auto_grow import AutoGrower
from gpunode.volumes.backends.kinds import BACKENDS, backend_of
from gpunode.volumes.changes import Busy, Changes
from gpunode.volumes.converger import Converger
from gpunode.volumes.models import ResizeRequest, Volume, VolumeRequest, VolumeSpec, VolumeStatus
from gpunode.volumes.pools import Pools, configured_pools
from gpunode.volumes.record import VolumeRecord
from gpunode.volumes.records import Records
from gpunode.volumes.usage import Usage

_FIRST_SURVEY_SECONDS = 2  # a pool's default capacity counts what its folders hold


class Volumes:
    def __init__(self, config: Config, default_pool: Path, store: Store) -> None:
        self._config = config
        self._default_pool = default_pool
        self._agent = rules.Agent(os.geteuid(), os.getegid())
        self._reconfigured = Alarm()
        self.recovered = asyncio.Event()
        self._records = Records(store)
        self._converger = Converger(self._records)
        self._changes = Changes(self._records, self._converger, self.recovered)
        self._usage = Usage(self._converger, store.revision)
        self.pools = Pools(self._records, self._usage)
        self._grower = AutoGrower(
            self._converger, self._usage, self.pools, store.revision, self._grow
        )

    def reconfigure(self, config: Config) -> None:
        self._config = config
        self._reconfigured.ring()

    async def run(self) -> None:
        try:
            await self._converger.recover()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._usage.survey_all(), _FIRST_SURVEY_SECONDS)
            await self.pools.probe(configured_pools(self._config, self._default_pool))
            self.recovered.set()
            async with asyncio.TaskGroup() as group:
                for loop in (self._watch_pools(), self._watch_volumes(), self._grower.run()):
                    group.create_task(loop)
        finally:
            self._converger.cancel()

    def all(self) -> list[Volume]:
        return [self._describe(record) for record in self._records.in_order()]

    def usable_paths(self) -> dict[str, str]:
        """By id, the folder of each volume that a job can use now."""
        return dict(self._converger.paths)

    def is_usable(self, volume_id: str) -> bool:
        return volume_id in self._converger.paths

    def exists(self, volume_id: str) -> bool:
        return self._records.get(volume_id) is not None

    def find(self, volume_id: str) -> Volume | None:
        record = self._records.get(volume_id)
        return self._describe(record) if record else None

    def ids(self, prefix: str) -> set[str]:
        return {record.id for record in self._records.values() if record.id.startswith(prefix)}

    def records(self) -> Collection[VolumeRecord]:
        return self._records.values()

    def require_can_give(self, uid: int, gid: int) -> None:
        rules.require_can_give(uid, gid, self._agent)

    async def get(self, volume_id: str) -> Volume:
        if self._converger.is_attached(record := self._records.require(volume_id)):
            await self._usage.refresh(record)
        return self._describe(self._records.require(volume_id))

    def conditions(self) -> list[Condition]:
        return [
            *self.pools.conditions(),
            *self._converger.conditions(),
            *self._usage.conditions,
            *self._grower.conditions(),
        ]

    async def put(
        self, volume_id: str, request: VolumeRequest, write: Write
    ) -> tuple[Volume, bool]:
        """Also returns whether this call created the volume."""
        nonce = uuid.uuid4().hex
        used = None if write.if_match is None else await self._exact_use(volume_id)

        def decide(record: VolumeRecord | None) -> VolumeRecord:
            if record is None:
                write.require_generation(None)
                return self._new_record(volume_id, nonce, request, write)
            write.require_permission(
                "create" if write.if_match is None else "resize", self.pools.name_of(record)
            )
            if record.deleting:
                raise Busy(f"volume {volume_id} is still being deleted")
            pool = request.pool or self.pools.name_of(record)
            if pool == self.pools.name_of(record):
                pool = record.spec.pool  # it may have been renamed since
            spec = rules.normalise(request, pool, record.size_step, self._agent)
            if write.if_match is None:
                rules.require_same(record, spec)
                return record
            rules.require_changeable(record, spec)
            rules.check_auto_grow(spec, BACKENDS[record.backend].resizing("grow"))
            return self._respecified(record, spec, used)

        try:
            record = await self._changes.make(volume_id, write, decide)
        except Error:
            await self._discard_unmade(volume_id, nonce)
            record = self._records.get(volume_id)
            if record is None or record.nonce != nonce or record.deleting:
                raise
            # The store has failed since it took the wish, so the wish stands.
        self._grower.alarm.ring()
        return await self._answer(record, write), bool(record and record.nonce == nonce)

    async def resize(
        self, volume_id: str, direction: rules.Direction, request: ResizeRequest, write: Write
    ) -> Volume:
        used = await self._exact_use(volume_id) if direction == "shrink" else None

        def decide(_: VolumeRecord | None) -> VolumeRecord:
            record = self._records.require(volume_id)
            write.require_permission("resize", self.pools.name_of(record))
            rules.require_resizable(record, direction, BACKENDS[record.backend].resizing(direction))
            has_if_match = write.if_match is not None
            size = rules.target_size(
                record.spec.size, direction, request, record.size_step, has_if_match=has_if_match
            )
            return self._respecified(record, replace(record.spec, size=size), used)

        return await self._answer(await self._changes.make(volume_id, write, decide), write)

    async def delete(self, volume_id: str, write: Write, *, forget: bool = False) -> Volume | None:
        """Returns the volume if it is still being deleted. `forget` leaves a failed one's disk."""
        users: list[str] = []
        if (known := self._records.get(volume_id)) and not known.deleting and not forget:
            write.require_permission("delete", self.pools.name_of(known))
            try:
                users = await in_thread(steps.users, known)
            except OSError:
                pass  # without /proc, only the kernel's own refusal protects it
            except steps.LabelLost:
                self._converger.reattach(volume_id)  # that fails, so that it can be forgotten
                raise

        def decide(record: VolumeRecord | None) -> VolumeRecord | None:
            write.require_permission("delete", self.pools.name_of(record) if record else None)
            if record is None or (record.deleting and not forget):
                return record
            rules.require_unheld(record, users, "is not deleted")
            if not forget:
                return replace(record, deleting=True, error=None, generation=record.generation + 1)
            if (
                self._converger.is_working_on(volume_id)
                or self._converger.phase(record) != "failed"
            ):
                raise Busy(f"only a failed volume can be forgotten, and {volume_id} is not")
            return None

        record = await self._changes.make(volume_id, write, decide)
        return self._describe(record) if record and record.deleting and not write.dry_run else None

    async def claim(self, volume_id: str, name: str, write: Write) -> tuple[Volume, bool]:
        """Also returns whether the claim is new."""
        strict.require_id(name, "claim name")
        is_new = False

        def decide(_: VolumeRecord | None) -> VolumeRecord:
            nonlocal is_new
            record = self._records.require(volume_id)
            write.require_permission("claim", self.pools.name_of(record))
            if not (is_new := name not in record.claims):
                return record
            rules.check_claim(record)
            if (phase := self._converger.phase(record)) != "ready" and not self._stays_mounted(
                record
            ):
                raise Busy(f"volume {volume_id} is {phase}; claim it once it is ready", phase=phase)
            return replace(record, claims=sorted([*record.claims, name]))

        claimed = await self._changes.make(volume_id, write, decide, owns_work=False)
        return await self._answer(claimed, write), is_new

    async def unclaim(self, volume_id: str, name: str, write: Write) -> None:
        def decide(record: VolumeRecord | None) -> VolumeRecord | None:
            write.require_permission("claim", self.pools.name_of(record) if record else None)
            return record and replace(record, claims=[c for c in record.claims if c != name])

        await self._changes.make(volume_id, write, decide, owns_work=False)

    async def _watch_pools(self) -> None:
        while True:
            await self._reconfigured.sleep(self._config.volumes.interval)
            await self.pools.probe(configured_pools(self._config, self._default_pool))
            self._converger.retry()

    async def _watch_volumes(self) -> None:
        while True:
            await asyncio.sleep(self._config.volumes.interval)
            await self._usage.survey_all()

    async def _grow(self, record: VolumeRecord, size: int) -> None:
        write = Write(if_match=record.generation, wait=0.1)  # a slow one must not hold up the rest
        await self.resize(record.id, "grow", ResizeRequest(to=size), write)

    async def _discard_unmade(self, volume_id: str, nonce: str) -> None:
        """A caller who is told that the creation failed must be left with nothing."""
        record = self._records.get(volume_id)
        if record and record.nonce == nonce and record.step == "create":
            for forget in (False, True):  # the second is for a disk that has just gone
                with suppress(Error, OSError):
                    await self.delete(volume_id, Write(wait=10), forget=forget)

    def _new_record(
        self, volume_id: str, nonce: str, request: VolumeRequest, write: Write
    ) -> VolumeRecord:
        name = self.pools.choose(request.pool)
        write.require_permission("create", name)
        if request.auto_grow:
            write.require_permission("resize", name)
        pool, backend = self.pools.usable(name)
        spec = rules.normalise(request, name, pool.size_step, self._agent)
        rules.check_auto_grow(spec, BACKENDS[backend].resizing("grow"))
        rules.check_create(spec, pool, self._agent)
        return VolumeRecord(
            id=volume_id,
            nonce=nonce,
            backend=backend,
            pool_path=pool.path,
            size_step=pool.size_step,
            generation=self._records.first_generation(volume_id),
            spec=spec,
            first_spec=spec,
        )

    def _respecified(
        self, record: VolumeRecord, spec: VolumeSpec, used: int | None
    ) -> VolumeRecord:
        if spec == record.spec and not record.deleting:
            return record
        if (phase := self._converger.phase(record)) != "ready":
            raise Busy(f"volume {record.id} is {phase}; change it once it is ready", phase=phase)
        if spec.size != record.spec.size:
            resizing = BACKENDS[record.backend].resizing(
                "grow" if spec.size > record.size else "shrink"
            )
            rules.check_resize(record, spec.size, self.pools.of(record), resizing, used)
        return replace(record, spec=spec, error=None, generation=record.generation + 1)

    def _stays_mounted(self, record: VolumeRecord) -> bool:
        """Whether a job may start on a volume that is being resized."""
        direction: rules.Direction = "grow" if record.step == "grow" else "shrink"
        is_online = BACKENDS[record.backend].resizing(direction) == "online"
        return is_online and self._converger.phase(record) in ("growing", "shrinking")

    async def _exact_use(self, volume_id: str) -> int | None:
        record = self._records.get(volume_id)
        return (
            await self._usage.exact(record)
            if record and self._converger.is_attached(record)
            else None
        )

    async def _answer(self, record: VolumeRecord | None, write: Write) -> Volume:
        if record is None:
            raise Conflict("the volume was deleted while this request waited")
        if self._converger.is_attached(record) and self._usage.of(record) is None and write.wait:
            await self._usage.refresh(record)
        return self._describe(record)

    def _describe(self, record: VolumeRecord) -> Volume:
        use = self._usage.of(record)
        status = VolumeStatus(
            phase=self._converger.phase(record),
            path=self._converger.paths.get(record.id) or str(backend_of(record).data_path),
            size=record.size or None,
            used=use.used if use else None,
            enforced=BACKENDS[record.backend].enforced,
            claims=record.claims,
            error=self._converger.failure(record),
        )
        spec = replace(record.spec, pool=self.pools.name_of(record))
        return Volume(id=record.id, generation=record.generation, spec=spec, status=status)
