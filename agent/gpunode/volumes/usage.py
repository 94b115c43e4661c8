"""How much of each volume is used, measured off the event loop."""

import asyncio
import time
from dataclasses import dataclass

from gpunode.errors import Error
from gpunode.host.tasks import in_thread
from gpunode.store.revision import Revision
from gpunode.volumes.backends.kinds import backend_of
from gpunode.volumes.record import VolumeRecord

_PATIENCE_SECONDS = 1.0
# Walking a large folder is slow, so each volume rests this many times as long as it last took.
_REST_FACTOR = 20


@dataclass(frozen=True)
class Reading:
    used: int
    footprint: int
    due: float


class Usage:
    def __init__(self, revision: Revision) -> None:
        self._revision = revision
        self._readings: dict[str, Reading] = {}  # by nonce, as an id can come back
        self._running: dict[str, asyncio.Task[None]] = {}

    def used(self, record: VolumeRecord) -> int | None:
        reading = self._readings.get(record.nonce)
        return reading.used if reading else None

    def footprint(self, record: VolumeRecord) -> int:
        reading = self._readings.get(record.nonce)
        return reading.footprint if reading else 0

    async def refresh(self, record: VolumeRecord) -> None:
        """Waits only briefly: a slow measurement goes on, and the last reading serves meanwhile."""
        if record.nonce not in self._running:
            self._running[record.nonce] = asyncio.create_task(self._measure(record))
        await asyncio.wait([self._running[record.nonce]], timeout=_PATIENCE_SECONDS)

    async def exact(self, record: VolumeRecord) -> int | None:
        """Use as of now, or None if that takes long. An old reading must not refuse a shrink."""
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                return await in_thread(backend_of(record).used, exact=True)
        except (Error, OSError):  # a timeout is one too
            return None

    async def refresh_due(self, records: list[VolumeRecord]) -> None:
        """`records` are all that can be measured. The readings of any others are dropped."""
        for nonce in self._readings.keys() - {record.nonce for record in records}:
            del self._readings[nonce]
        for record in records:
            reading = self._readings.get(record.nonce)
            if reading is None or reading.due <= time.monotonic():
                await self.refresh(record)

    async def _measure(self, record: VolumeRecord) -> None:
        try:
            self._readings[record.nonce] = await in_thread(_read, record)
        except (Error, OSError):
            self._readings.pop(record.nonce, None)
        finally:
            del self._running[record.nonce]
        self._revision.note_telemetry()


def _read(record: VolumeRecord) -> Reading:
    started = time.monotonic()
    backend = backend_of(record)
    used = backend.used(exact=False)
    now = time.monotonic()
    return Reading(used, backend.footprint(used), due=now + (now - started) * _REST_FACTOR)
