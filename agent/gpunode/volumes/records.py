"""The volumes' records in the store."""

from msgspec.structs import replace

from gpunode.store.records import ResourceRecords
from gpunode.store.store import Store
from gpunode.volumes.record import VolumeRecord

MAX_VOLUMES = 10_000


class Records(ResourceRecords[VolumeRecord]):
    def __init__(self, store: Store) -> None:
        super().__init__(store, "volume", VolumeRecord, limit=MAX_VOLUMES)

    async def update(self, volume_id: str, *, is_new_wish: bool = False, **changes: object) -> None:
        """Changes the record as it stands when the transaction starts."""
        async with self.store.transaction() as transaction:
            if record := self.get(volume_id):
                generation = record.generation + is_new_wish
                self.put(transaction, replace(record, generation=generation, **changes))
