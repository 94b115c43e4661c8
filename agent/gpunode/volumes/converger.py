"""Brings each volume's disk to its record. Start-up, retries and normal work all come here."""

import asyncio
import time
from contextlib import suppress

import structlog
from msgspec.structs import replace

from gpunode.conditions import Condition
from gpunode.errors import Error, InUse, as_error
from gpunode.host.tasks import in_thread
from gpunode.volumes import steps
from gpunode.volumes.backends.kinds import backend_of
from gpunode.volumes.models import Failure
from gpunode.volumes.record import VolumeRecord
from gpunode.volumes.records import Records

log = structlog.get_logger()

_PHASES = {
    "create": "creating",
    "attach": "recovering",
    "grow": "growing",
    "shrink": "shrinking",
    "delete": "deleting",
    None: "ready",
}
_ATTACHED_AT_ONCE = 8
_RECOVERY_PATIENCE_SECONDS = 60  # one dead disk must not keep the node from being ready

# Ends with the error that stopped it or that the disk refused with, or with None.
Attempt = asyncio.Task[Error | None]


class Converger:
    """At most one attempt runs for each volume, so its steps never interleave."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._revision = records.store.revision
        self._attempts: dict[str, Attempt] = {}
        self._attaching: dict[str, asyncio.Semaphore] = {}  # by pool, so a dead disk stalls its own
        self._labelled: dict[str, VolumeRecord] = {}
        self._unlabelled: dict[str, str] = {}  # why a label is behind its record
        self._faults: dict[str, Failure] = {}  # volumes that are stuck, and will be tried again
        self.paths: dict[str, str] = {}  # of the volumes that are attached

    def start(self, volume_id: str) -> Attempt:
        if volume_id not in self._attempts:
            self._attempts[volume_id] = asyncio.create_task(self._attempt(volume_id))
        return self._attempts[volume_id]

    def is_working_on(self, volume_id: str) -> bool:
        return volume_id in self._attempts

    async def wait_for_attempt(self, volume_id: str, deadline: float) -> bool:
        """Whether one was running and ended in time."""
        if (attempt := self._attempts.get(volume_id)) is None:
            return False
        # Never quite zero, so that an attempt with nothing to do can end.
        await asyncio.wait([attempt], timeout=max(deadline - time.monotonic(), 0.001))
        return attempt.done()

    async def recover(self) -> None:
        """Waits for the mounts, but not for a resize or deletion that has far to go."""
        records = list(self._records.values())
        for record in records:
            self.start(record.id)
        with suppress(TimeoutError):
            async with asyncio.timeout(_RECOVERY_PATIENCE_SECONDS):
                for record in records:
                    while self.phase(record) == "recovering" and record.id in self._attempts:
                        await self._revision.wait_past(self._revision.value)

    def retry(self) -> None:
        for record in self._records.values():
            if record.id in self._faults or self._needs_label(record):
                self.start(record.id)

    def reattach(self, volume_id: str) -> None:
        """For a volume whose folder has vanished, as when someone unmounted it."""
        if volume_id not in self._attempts and volume_id in self.paths:
            del self.paths[volume_id]
            self._revision.advance()
            self.start(volume_id)

    def cancel(self) -> None:
        for attempt in self._attempts.values():
            attempt.cancel()

    def is_attached(self, record: VolumeRecord) -> bool:
        return record.id in self.paths and not record.deleting

    def attached_records(self) -> list[VolumeRecord]:
        return list(filter(self.is_attached, self._records.values()))

    def phase(self, record: VolumeRecord) -> str:
        return "failed" if record.id in self._faults else _PHASES[self._next_step(record)]

    def failure(self, record: VolumeRecord) -> Failure | None:
        return self._faults.get(record.id, record.error)

    def conditions(self) -> list[Condition]:
        return [
            Condition("volume_failed", f"cannot {fault.step} volume {volume_id}: {fault.detail}")
            for volume_id, fault in self._faults.items()
        ] + [
            Condition("volume_label_stale", f"cannot update volume {volume_id}'s label: {cause}")
            for volume_id, cause in self._unlabelled.items()
        ]

    def _next_step(self, record: VolumeRecord) -> str | None:
        if record.step not in ("create", "delete") and record.id not in self.paths:
            return "attach"
        return record.step

    def _needs_label(self, record: VolumeRecord) -> bool:
        return self.is_attached(record) and self._labelled.get(record.id) is not record

    async def _attempt(self, volume_id: str) -> Error | None:
        outcome = None
        try:
            while record := self._records.get(volume_id):
                await self._label(record)
                if self._records.get(volume_id) is not record:
                    continue
                if (step := self._next_step(record)) is None:
                    return outcome
                try:
                    outcome = await self._take_step(step, record) or outcome
                except (Error, OSError) as cause:
                    error = as_error(cause)
                    self._set_fault(volume_id, Failure(step, error.code, error.detail))
                    if self._records.get(volume_id) is record:  # no new wish has come meanwhile
                        return error
                else:
                    self._set_fault(volume_id, None)
            self._set_fault(volume_id, None)
            self.paths.pop(volume_id, None)
            self._labelled.pop(volume_id, None)
            self._unlabelled.pop(volume_id, None)
            return outcome
        finally:
            del self._attempts[volume_id]

    async def _label(self, record: VolumeRecord) -> None:
        """Before each step, so that a record rebuilt from the label knows of half-done work."""
        if not self._needs_label(record):
            return
        was_stale = record.id in self._unlabelled
        try:
            await in_thread(steps.label, record)
        except (Error, OSError) as cause:  # a full disk must not stop the step that would free it
            self._unlabelled[record.id] = as_error(cause).code
        else:
            self._labelled[record.id] = record
            self._unlabelled.pop(record.id, None)
        if was_stale != (record.id in self._unlabelled):
            self._revision.advance()

    async def _take_step(self, step: str, record: VolumeRecord) -> Error | None:
        """Returns the disk's refusal once the wish is withdrawn. Raises if the volume is stuck."""
        if record.id not in self.paths and (later := await in_thread(steps.later_state, record)):
            log.warning("volume record taken from its label", volume=record.id)
            async with self._records.store.transaction() as transaction:
                self._records.put(transaction, later)
            return None
        if step == "delete":
            return await self._delete(record)
        if step in ("grow", "shrink"):
            return await self._resize(step, record)
        if step == "create":
            await in_thread(steps.create, record)
            await self._records.update(record.id, size=record.spec.size)
        else:
            turn = self._attaching.setdefault(
                record.pool_path, asyncio.Semaphore(_ATTACHED_AT_ONCE)
            )
            async with turn:
                await in_thread(steps.attach, record)
        self.paths[record.id] = str(backend_of(record).data_path)
        self._revision.advance()
        return None

    async def _resize(self, step: str, record: VolumeRecord) -> Error | None:
        try:
            await in_thread(steps.resize, record)
        except (Error, OSError) as cause:
            old_spec = replace(record.spec, size=record.size)
            await in_thread(steps.resize, replace(record, spec=old_spec))
            return await self._withdraw(step, record, as_error(cause), spec=old_spec)
        await self._records.update(record.id, size=record.spec.size)
        return None

    async def _delete(self, record: VolumeRecord) -> Error | None:
        self.paths.pop(record.id, None)
        try:
            await in_thread(steps.delete, record)
        except InUse as refusal:
            return await self._withdraw("delete", record, refusal, deleting=False)
        async with self._records.store.transaction() as transaction:
            self._records.remove(transaction, record.id)
        return None

    async def _withdraw(
        self, step: str, record: VolumeRecord, refusal: Error, **undone: object
    ) -> Error:
        log.warning("volume step refused", volume=record.id, step=step, cause=refusal.detail)
        failure = Failure(step, refusal.code, refusal.detail)
        await self._records.update(record.id, is_new_wish=True, error=failure, **undone)
        return refusal

    def _set_fault(self, volume_id: str, fault: Failure | None) -> None:
        if fault == self._faults.get(volume_id):
            return
        if fault is None:
            del self._faults[volume_id]
        else:
            self._faults[volume_id] = fault
        self._revision.advance()
