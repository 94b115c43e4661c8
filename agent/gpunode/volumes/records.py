"""The volumes' records in the store."""

from collections.abc import Collection

from msgspec.structs import replace

from gpunode.errors import NotFound
from gpunode.store.generations import Generations
from gpunode.store.store import Store, Transaction
from gpunode.volumes.record import VolumeRecord

MAX_VOLUMES = 10_000


class Records:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._table = store.table("volume", VolumeRecord, limit=MAX_VOLUMES)
        self._generations = Generations(store, "volume")

    def values(self) -> Collection[VolumeRecord]:
        """None at all from a store that is partly unreadable: nothing may act on half of it."""
        return self._table.values() if self.store.readable else ()

    def get(self, volume_id: str) -> VolumeRecord | None:
        return self._table.get(volume_id)

    def require(self, volume_id: str) -> VolumeRecord:
        self.store.require_readable()
        if (record := self._table.get(volume_id)) is None:
            raise NotFound(f"there is no volume {volume_id}")
        return record

    def first_generation(self, volume_id: str) -> int:
        return self._generations.first(volume_id)

    def put(self, transaction: Transaction, record: VolumeRecord) -> None:
        transaction.put(self._table, record.id, record)

    def remove(self, transaction: Transaction, volume_id: str) -> None:
        if record := self._table.get(volume_id):
            self._generations.retire(transaction, volume_id, record.generation)
            transaction.delete(self._table, volume_id)

    async def update(self, volume_id: str, *, is_new_wish: bool = False, **changes: object) -> None:
        """Changes the record as it stands when the transaction starts."""
        async with self.store.transaction() as transaction:
            if record := self._table.get(volume_id):
                generation = record.generation + is_new_wish
                self.put(transaction, replace(record, generation=generation, **changes))
