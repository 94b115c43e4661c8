"""The buffers of the node: what callers may ask of them, and the loop that admits them."""

import asyncio
import pwd
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import UTC, datetime

from msgspec.structs import replace

from gpunode.buffers import lifecycle, needs, places, policy, specs
from gpunode.buffers.models import Buffer, BufferRequest, BufferSpec, BufferStatus
from gpunode.buffers.record import JOB_VOLUME, BufferRecord, Phase, User
from gpunode.buffers.records import Records
from gpunode.buffers.room import Room
from gpunode.buffers.storage import Storage
from gpunode.buffers.worker import Worker
from gpunode.conditions import Condition
from gpunode.config import Config
from gpunode.errors import Conflict, Error, Unavailable
from gpunode.host.tasks import in_thread
from gpunode.layout import Layout
from gpunode.store.store import Store
from gpunode.store.write import Write
from gpunode.volumes.manager import Volumes

STAGING_IN: Collection[Phase] = ("pending", "staging-in")
STAGING_OUT: Collection[Phase] = ("post-run", "staging-out")

_RECOVERY_WAIT_SECONDS = 10


class Buffers:
    def __init__(self, config: Config, layout: Layout, store: Store, volumes: Volumes) -> None:
        self._layout = layout
        self._store = store
        self._volumes = volumes
        self._records = Records(store)
        self._storage = Storage(layout, self._records, volumes)
        self._worker = Worker(config, layout, self._records, self._storage)
        self._estimates: tuple[int, dict[str, datetime]] = (0, {})  # with their revision
        self._lost: set[str] = set()  # volumes whose buffers a broken store took with it
        self.recovered = asyncio.Event()

    def reconfigure(self, config: Config) -> None:
        self._worker.config = config
        self._store.revision.advance()

    async def run(self) -> None:
        await self._volumes.recovered.wait()
        self._lost = self._volumes.ids(JOB_VOLUME) - {r.volume_id for r in self._records.values()}
        for record in list(self._records.values()):
            with suppress(Error, OSError):  # its next step says why
                await self._storage.link(record)
        self.recovered.set()
        async with asyncio.TaskGroup() as group:
            while True:
                seen = self._store.revision.value
                await self._admit()
                self._worker.follow_records(group)
                await self._store.revision.wait_past(seen)

    def all(self) -> list[Buffer]:
        return [self._describe(record) for record in self._records.in_order()]

    def get(self, buffer_id: str) -> Buffer:
        return self._describe(self._records.require(buffer_id))

    def conditions(self) -> list[Condition]:
        records, found = self._records.values(), []
        for record in records:
            if record.error and (record.phase == "teardown" or lifecycle.holds_results(record)):
                code = "buffer_stuck" if record.phase == "teardown" else "buffer_unsaved"
                found.append(Condition(code, f"buffer {record.id}: {record.error.detail}"))
        if self.recovered.is_set() and (pending := self._pending()):
            obstacles = filter(None, map(self._room().obstacle, pending))
            found += [Condition("buffer_too_large", obstacle) for obstacle in obstacles]
            found += [
                Condition("buffer_abandoned", f"buffer {r.id} failed to stage in, and holds room")
                for r in records
                if r.phase == "failed" and not lifecycle.holds_results(r)
            ]
        return found + [
            Condition(
                "buffer_lost", f"volume {name} has no buffer; save what it holds, and delete it"
            )
            for name in sorted(filter(self._volumes.exists, self._lost))
        ]

    async def put(
        self, buffer_id: str, request: BufferRequest, write: Write
    ) -> tuple[Buffer, bool]:
        """Also returns whether this call created the buffer."""
        deadline = time.monotonic() + write.wait
        asked = await in_thread(specs.from_request, request)
        user = await in_thread(_look_up, asked.uid)
        await self._require_recovered()
        await self._wait_while(buffer_id, ["teardown"], deadline)
        async with self._store.transaction(write) as transaction:
            known = self._records.get(buffer_id)
            write.require_generation(known.generation if known else None)
            record = (
                self._changed(known, asked, write) if known else self._new(buffer_id, asked, user)
            )
            self._records.put(transaction, record)
        return await self._answer(record, write, STAGING_IN, deadline), known is None

    async def stage_in(self, buffer_id: str, write: Write) -> Buffer:
        return await self._move(buffer_id, write, lifecycle.stage_in, STAGING_IN)

    async def begin(self, buffer_id: str, write: Write) -> Buffer:
        record = self._records.require(buffer_id)
        await self._require_recovered()
        if record.phase in ("staged-in", "running") and not write.dry_run:
            await self._storage.link(record)  # no job starts on a volume that is not there
        return await self._move(buffer_id, write, lambda current: lifecycle.begin(current, _now()))

    async def revoke(self, buffer_id: str, write: Write) -> Buffer:
        return await self._move(buffer_id, write, lifecycle.revoke)

    async def stage_out(self, buffer_id: str, write: Write) -> Buffer:
        return await self._move(buffer_id, write, lifecycle.stage_out, STAGING_OUT)

    async def delete(self, buffer_id: str, write: Write, *, hurry: bool) -> Buffer | None:
        """Returns the buffer if the caller waited, and it is still being torn down."""
        deadline = time.monotonic() + write.wait
        async with self._store.transaction(write) as transaction:
            if record := self._records.get(buffer_id):
                write.require_generation(record.generation)
                self._records.put(transaction, lifecycle.delete(record, hurry=hurry))
        if record is None or write.dry_run or not write.wait:
            return None
        await self._wait_while(buffer_id, ["teardown"], deadline)
        left = self._records.get(buffer_id)
        return self._describe(left) if left and left.nonce == record.nonce else None

    async def _move(
        self,
        buffer_id: str,
        write: Write,
        event: Callable[[BufferRecord], BufferRecord],
        working: Collection[Phase] = (),
    ) -> Buffer:
        deadline = time.monotonic() + write.wait
        async with self._store.transaction(write) as transaction:
            record = self._records.require(buffer_id)
            write.require_generation(record.generation)
            self._records.put(transaction, record := event(record))
        return await self._answer(record, write, working, deadline)

    def _new(self, buffer_id: str, asked: BufferSpec, user: User) -> BufferRecord:
        """The second step of validation: against this node."""
        config = self._worker.config.buffers
        policy.check(asked, user, config)
        self._volumes.require_can_give(asked.uid, asked.gid)
        record = BufferRecord(
            id=buffer_id,
            nonce=uuid.uuid4().hex,
            generation=self._records.first_generation(buffer_id),
            spec=self._fit(asked),
            request_digest=specs.digest(asked),
            user=user,
            created=_now(),
        )
        self._storage.check_persistent(record.spec)
        room = self._room(record)
        room.require_possible(record)
        return lifecycle.admit(record, record.created) if record in room.admitted() else record

    def _changed(self, record: BufferRecord, asked: BufferSpec, write: Write) -> BufferRecord:
        if record.phase == "teardown":
            raise Conflict(f"buffer {record.id} is still being deleted", phase=record.phase)
        may_change = write.if_match is not None
        if not may_change and specs.digest(asked) == record.request_digest:
            return record
        spec = self._fit(asked)
        if fixed := specs.differences(record.spec, spec, may_change=may_change):
            raise Conflict(
                f"buffer {record.id} exists with another {' and '.join(fixed)}; only "
                "expected_start, time_limit and stage_out can change, with If-Match",
                generation=record.generation,
            )
        if spec.stage_out != record.spec.stage_out:
            lifecycle.require_stage_out_ahead(record)
            policy.check_endpoints(spec, record.user, self._worker.config.buffers)
        return replace(record, spec=spec, generation=record.generation + (spec != record.spec))

    def _fit(self, asked: BufferSpec) -> BufferSpec:
        pools = self._volumes.pools
        return specs.fit(asked, lambda name: pools.usable(pools.choose(name))[0])

    async def _admit(self) -> None:
        if self._pending():
            with suppress(Unavailable):  # the store has a condition of its own
                async with self._store.transaction() as transaction:
                    for record in self._room().admitted():
                        self._records.put(transaction, lifecycle.admit(record, _now()))

    def _pending(self) -> list[BufferRecord]:
        return [record for record in self._records.values() if record.phase == "pending"]

    def _room(self, *new: BufferRecord) -> Room:
        return Room([*self._records.values(), *new], self._volumes, self._worker.config.buffers)

    async def _require_recovered(self) -> None:
        try:
            await asyncio.wait_for(self.recovered.wait(), _RECOVERY_WAIT_SECONDS)
        except TimeoutError:
            raise Unavailable("the agent is still recovering its volumes; try again") from None

    async def _wait_while(self, buffer_id: str, phases: Collection[Phase], deadline: float) -> None:
        def has_moved_on() -> bool:
            record = self._records.get(buffer_id)
            return record is None or record.phase not in phases

        await self._store.revision.wait_until(has_moved_on, deadline - time.monotonic())

    async def _answer(
        self, record: BufferRecord, write: Write, working: Collection[Phase], deadline: float
    ) -> Buffer:
        if write.dry_run:
            is_new = self._records.get(record.id) is None
            return self._describe(record, self._room(record).estimates(_now()) if is_new else None)
        await self._wait_while(record.id, working, deadline)
        if (current := self._records.get(record.id)) is None or current.nonce != record.nonce:
            raise Conflict("the buffer was deleted while this request waited")
        return self._describe(current)

    def _estimated(self) -> dict[str, datetime]:
        if self._estimates[0] != self._store.revision.value:
            self._estimates = self._store.revision.value, self._room().estimates(_now())
        return self._estimates[1]

    def _describe(
        self, record: BufferRecord, estimates: dict[str, datetime] | None = None
    ) -> Buffer:
        env = places.environment(self._layout, record.id, record.spec)
        start = record.admitted
        if record.phase == "pending":
            start = (estimates or self._estimated()).get(record.id)
            start = start and max(start, _now())  # a job ahead may have overrun its limit
        status = BufferStatus(
            phase=record.phase,
            path=env.get(places.JOB),
            volume=record.volume_id,
            env=env,
            progress=self._worker.progress.get(record.id, record.progress),
            estimated_start=start,
            tres=needs.tres(record.spec),
            error=record.error,
        )
        return Buffer(id=record.id, generation=record.generation, spec=record.spec, status=status)


def _now() -> datetime:
    return datetime.now(UTC)


def _look_up(uid: int) -> User:
    """Blocks, for as long as a directory server takes."""
    try:
        return User(uid, pwd.getpwuid(uid).pw_name)
    except KeyError:
        return User(uid, None)
