"""How a caller's wish is committed, and then waited for."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from gpunode.errors import Conflict, Unavailable
from gpunode.store.write import Write
from gpunode.volumes.converger import Converger
from gpunode.volumes.record import VolumeRecord
from gpunode.volumes.records import Records

# Given the current record, returns the one to commit (None for none), or raises the refusal.
Decision = Callable[[VolumeRecord | None], VolumeRecord | None]


class Busy(Conflict):
    """The volume's last change is still under way. The decision is taken again once it is done."""


class Changes:
    def __init__(self, records: Records, converger: Converger, recovered: asyncio.Event) -> None:
        self._records = records
        self._converger = converger
        self._recovered = recovered

    async def make(
        self, volume_id: str, write: Write, decide: Decision, *, owns_work: bool = True
    ) -> VolumeRecord | None:
        """Returns the record as it stands when the work is done or `write.wait` is over.

        A change that asks for no work, such as a claim, does not wait for someone else's.
        """
        deadline = time.monotonic() + write.wait
        if not self._recovered.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._recovered.wait(), write.wait)
            if not self._recovered.is_set():
                raise Unavailable("the agent is still recovering its volumes; try again")
        while True:
            try:
                wish = await self._commit(volume_id, write, decide)
                break
            except Busy:
                if not await self._converger.wait_for_attempt(volume_id, deadline):
                    raise
        if write.dry_run:
            return wish
        attempt = self._converger.start(volume_id)
        if wish and wish.step and not owns_work:
            return wish
        is_done = await self._converger.wait_for_attempt(volume_id, deadline)
        if is_done and wish and wish.step and (error := attempt.result()):
            raise error
        return self._records.get(volume_id)

    async def _commit(self, volume_id: str, write: Write, decide: Decision) -> VolumeRecord | None:
        async with self._records.store.transaction(write) as transaction:
            if record := self._records.get(volume_id):
                write.require_generation(record.generation)
            if wish := decide(record):
                self._records.put(transaction, wish)
            else:
                self._records.remove(transaction, volume_id)
        return wish
