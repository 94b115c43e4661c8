"""Remembers the last generation of deleted resources, so that an old ETag fits no new namesake."""

from gpunode.store.store import Store, Transaction

_REMEMBERED_IDS = 1000


class Generations:
    def __init__(self, store: Store, kind: str) -> None:
        self._deleted = store.table(f"deleted-{kind}", int, watched=False)

    def first(self, resource_id: str) -> int:
        return self._deleted.get(resource_id, 0) + 1

    def retire(self, transaction: Transaction, resource_id: str, generation: int) -> None:
        if resource_id not in self._deleted and len(self._deleted) >= _REMEMBERED_IDS:
            transaction.delete(self._deleted, next(iter(self._deleted)))
        transaction.put(self._deleted, resource_id, generation)
