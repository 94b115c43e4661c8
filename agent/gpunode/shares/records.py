"""The shares' records in the store."""

from gpunode.shares.record import ShareRecord
from gpunode.store.records import ResourceRecords
from gpunode.store.store import Store

MAX_SHARES = 4096


class Records(ResourceRecords[ShareRecord]):
    def __init__(self, store: Store) -> None:
        super().__init__(store, "share", ShareRecord, limit=MAX_SHARES)
