"""Does the work that each buffer's phase stands for. Start-up and normal work both come here."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import cast

import structlog
from msgspec.structs import replace

from gpunode.buffers import lifecycle, places, policy
from gpunode.buffers.models import BufferFailure, Progress
from gpunode.buffers.record import BufferRecord
from gpunode.buffers.records import Records
from gpunode.buffers.storage import Storage
from gpunode.buffers.transfer import runner
from gpunode.buffers.transfer.order import Order
from gpunode.buffers.turns import Turns
from gpunode.config import Config
from gpunode.errors import Error, Unavailable, as_error
from gpunode.layout import Layout
from gpunode.volumes.rules import PoolFull

log = structlog.get_logger()

Outcome = Callable[[BufferRecord], BufferRecord | None]


class _StepFailed(Exception):
    def __init__(self, step: str, error: Error) -> None:
        missing = cast(list[str], error.facts.get("missing", []))
        self.error = error
        self.failure = BufferFailure(
            step=step, code=error.code, detail=error.detail, missing=missing
        )


class Worker:
    """At most one task works on each buffer, so its steps never interleave."""

    def __init__(self, config: Config, layout: Layout, records: Records, storage: Storage) -> None:
        self.config = config
        self._layout = layout
        self._records = records
        self._storage = storage
        self._working: set[str] = set()
        self._interruptible: dict[str, asyncio.Task[None]] = {}
        self._turns = Turns(records.store.revision, lambda: self.config.buffers.transfers)
        self.progress: dict[str, Progress] = {}

    def follow_records(self, group: asyncio.TaskGroup) -> None:
        for record in self._records.values():
            if record.phase == "teardown" and (step := self._interruptible.pop(record.id, None)):
                step.cancel()
            if record.phase in lifecycle.NEXT and record.id not in self._working:
                self._working.add(record.id)
                group.create_task(self._work(record.id))

    async def _work(self, buffer_id: str) -> None:
        while (record := self._records.get(buffer_id)) and record.phase in lifecycle.NEXT:
            if outcome := await self._attempt(record):
                await self._commit(record, outcome)
            self.progress.pop(buffer_id, None)
            if record.phase == "teardown" and (left := self._records.get(buffer_id)) and left.error:
                await asyncio.sleep(self.config.volumes.interval)
        self._working.remove(buffer_id)

    async def _attempt(self, record: BufferRecord) -> Outcome | None:
        """Returns None if a deletion cut it short."""
        step = asyncio.create_task(self._take_step(record))
        if record.phase != "teardown":
            self._interruptible[record.id] = step
        try:
            await step
        except asyncio.CancelledError:
            if (own := asyncio.current_task()) and own.cancelling():
                raise
            return None
        except _StepFailed as failed:
            failure = failed.failure
            # The queue sees a full pool too. On a full disk it would admit the buffer for ever.
            if isinstance(failed.error, PoolFull):
                return lifecycle.lose_room
            if failure != record.error:
                log.warning(
                    "buffer failed", buffer=record.id, step=failure.step, cause=failure.detail
                )
            return lambda current: lifecycle.fail(current, failure, self.progress.get(record.id))
        finally:
            self._interruptible.pop(record.id, None)
        return lambda current: lifecycle.finish(current, self.progress.get(record.id))

    async def _take_step(self, record: BufferRecord) -> None:
        match record.phase:
            case "staging-in":
                async with self._step("setup"):
                    await self._storage.set_up(record)
                    await self._storage.link(record)
                    if record.spec.create_persistent or record.spec.destroy_persistent:
                        await self._commit(record, lambda current: replace(current, is_set_up=True))
                await self._transfer(record, "in")
            case "post-run":
                async with self._step("post-run"):
                    await self._storage.sync(record)
            case "staging-out":
                await self._transfer(record, "out")
            case "teardown":
                async with self._step("teardown"):
                    await self._storage.tear_down(record)

    async def _transfer(self, record: BufferRecord, direction: places.Direction) -> None:
        spec = record.spec
        if not (copies := spec.stage_in if direction == "in" else spec.stage_out):
            return

        def report(progress: Progress) -> None:
            self.progress[record.id] = progress
            self._records.store.revision.note_telemetry()

        async with self._turns.turn(spec.uid, direction), self._step(f"stage-{direction}"):
            report(Progress())
            await self._storage.link(record)  # or a disk that is gone would look like no results
            order = Order(
                direction=direction,
                uid=spec.uid,
                gid=spec.gid,
                copies=copies,
                env=places.environment(self._layout, record.id, spec),
                endpoints=policy.endpoints(record.user, self.config.buffers),
                room=self._storage.counted_room(record) if direction == "in" else None,
                lock=str(self._storage.transfer_lock(record)),
            )
            await runner.run(order, report)

    @asynccontextmanager
    async def _step(self, name: str) -> AsyncIterator[None]:
        key = name.replace("-", "_")
        seconds = getattr(self.config.buffers.deadlines, key)
        try:
            async with asyncio.timeout(seconds) as deadline:
                yield
        except (Error, OSError) as cause:
            late = Unavailable(f"it took more than buffers.deadlines.{key}, {seconds:g} s")
            raise _StepFailed(name, late if deadline.expired() else as_error(cause)) from None

    async def _commit(self, record: BufferRecord, outcome: Outcome) -> None:
        """Waits for a store that cannot be written, so that finished work is not done again."""
        store = self._records.store
        while True:
            with suppress(Unavailable):
                async with store.transaction() as transaction:
                    current = self._records.require(record.id)
                    if current.phase == record.phase:  # or it was deleted meanwhile
                        if following := outcome(current):
                            self._records.put(transaction, following)
                        else:
                            self._records.remove(transaction, current.id)
                return
            await store.revision.wait_past(store.revision.value)
