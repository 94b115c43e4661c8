"""The buffers' records in the store."""

from gpunode.buffers.record import BufferRecord
from gpunode.store.records import ResourceRecords
from gpunode.store.store import Store

MAX_BUFFERS = 2000


class Records(ResourceRecords[BufferRecord]):
    def __init__(self, store: Store) -> None:
        super().__init__(store, "buffer", BufferRecord, limit=MAX_BUFFERS)
