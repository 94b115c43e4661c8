"""Measures and audits each volume, off the event loop and without letting one hold up the rest."""

import asyncio
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from gpunode.conditions import Condition
from gpunode.errors import Error
from gpunode.host.tasks import in_thread
from gpunode.store.revision import Revision
from gpunode.volumes.backends.base import Backend, Use
from gpunode.volumes.backends.kinds import BACKENDS, backend_of
from gpunode.volumes.converger import Converger
from gpunode.volumes.record import VolumeRecord

T = TypeVar("T")

_PATIENCE_SECONDS = 1.0
# Walking a large folder is slow, so each volume rests this many times as long as it last took.
_REST_FACTOR = 20


class _Survey(Generic[T]):
    """The latest answer to one question about each volume, by nonce, as an id can come back."""

    def __init__(self, ask: Callable[[Backend], T], on_vanished: Callable[[str], None]) -> None:
        self._ask = ask
        self._on_vanished = on_vanished
        self._due: dict[str, float] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        self.answers: dict[str, T] = {}

    async def refresh(self, record: VolumeRecord) -> None:
        """Waits only briefly: slow work goes on, and the last answer serves meanwhile."""
        if record.nonce not in self._running:
            self._running[record.nonce] = asyncio.create_task(self._run(record))
        await asyncio.wait([self._running[record.nonce]], timeout=_PATIENCE_SECONDS)

    def is_due(self, record: VolumeRecord) -> bool:
        return (
            record.nonce not in self._running and self._due.get(record.nonce, 0) <= time.monotonic()
        )

    def keep_only(self, nonces: set[str]) -> None:
        for known in (self._due, self.answers):
            for nonce in known.keys() - nonces:
                del known[nonce]

    async def _run(self, record: VolumeRecord) -> None:
        started = time.monotonic()
        try:
            self.answers[record.nonce] = await in_thread(self._ask, backend_of(record))
        except (Error, OSError) as error:
            self.answers.pop(record.nonce, None)
            if isinstance(error, FileNotFoundError):
                self._on_vanished(record.id)
        finally:
            del self._running[record.nonce]
        self._due[record.nonce] = (now := time.monotonic()) + (now - started) * _REST_FACTOR


class Usage:
    def __init__(self, converger: Converger, revision: Revision) -> None:
        self._converger = converger
        self._revision = revision
        self._uses = _Survey(lambda backend: backend.measure(exact=False), converger.reattach)
        self._audits = _Survey(lambda backend: backend.audit(), converger.reattach)
        self.conditions: list[Condition] = []

    def of(self, record: VolumeRecord) -> Use | None:
        return self._uses.answers.get(record.nonce)

    def is_due(self, record: VolumeRecord) -> bool:
        return self._uses.is_due(record)

    async def refresh(self, record: VolumeRecord) -> None:
        before = self.of(record)
        await self._uses.refresh(record)
        if self.of(record) != before:
            self._revision.note_telemetry()

    async def exact(self, record: VolumeRecord) -> int | None:
        """Use as of now, or None if that takes long. An old reading must not refuse a shrink."""
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return (await in_thread(backend_of(record).measure, exact=True)).used
        except (Error, OSError):  # a timeout is one too
            return None

    async def survey_all(self) -> None:
        records = self._converger.attached_records()
        for survey in (self._uses, self._audits):
            survey.keep_only({record.nonce for record in records})
        for record in records:
            if self._uses.is_due(record):
                await self._uses.refresh(record)
            if self._needs_audit(record):
                await self._audits.refresh(record)
        conditions = [found for found in self._audits.answers.values() if found]
        conditions += [
            Condition("volume_over_size", f"volume {record.id} holds more than its size")
            for record in self._converger.attached_records()
            if (use := self.of(record))
            and use.used > record.size
            and not BACKENDS[record.backend].takes_whole_pool  # its size is rounded down
        ]
        if conditions != self.conditions:
            self.conditions = conditions
            self._revision.advance()
        self._revision.note_telemetry()

    def _needs_audit(self, record: VolumeRecord) -> bool:
        return (
            BACKENDS[record.backend].audit is not Backend.audit  # not worth a thread
            and self._audits.is_due(record)
            and not self._converger.is_working_on(record.id)
        )
