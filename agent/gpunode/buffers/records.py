"""The buffers' records in the store."""

from collections.abc import Collection

from gpunode.buffers.record import BufferRecord
from gpunode.errors import NotFound
from gpunode.store.generations import Generations
from gpunode.store.store import Store, Transaction

MAX_BUFFERS = 2000


class Records:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._table = store.table("buffer", BufferRecord, limit=MAX_BUFFERS)
        self._generations = Generations(store, "buffer")

    def values(self) -> Collection[BufferRecord]:
        return self._table.values() if self.store.readable else ()

    def get(self, buffer_id: str) -> BufferRecord | None:
        return self._table.get(buffer_id)

    def require(self, buffer_id: str) -> BufferRecord:
        self.store.require_readable()
        if (record := self._table.get(buffer_id)) is None:
            raise NotFound(f"there is no buffer {buffer_id}")
        return record

    def first_generation(self, buffer_id: str) -> int:
        return self._generations.first(buffer_id)

    def put(self, transaction: Transaction, record: BufferRecord) -> None:
        transaction.put(self._table, record.id, record)

    def remove(self, transaction: Transaction, record: BufferRecord) -> None:
        self._generations.retire(transaction, record.id, record.generation)
        transaction.delete(self._table, record.id)
