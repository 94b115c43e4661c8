"""The records of one kind of resource: those that callers create and delete by id."""

from collections.abc import Collection
from typing import Generic, Protocol, TypeVar

from gpunode.errors import NotFound
from gpunode.store.store import Store, Transaction

_REMEMBERED_IDS = 1000


class Resource(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def generation(self) -> int: ...


R = TypeVar("R", bound=Resource)


class ResourceRecords(Generic[R]):
    def __init__(self, store: Store, kind: str, model: type[R], *, limit: int) -> None:
        self.store = store
        self.table = store.table(kind, model, limit=limit)
        # The last generation of each deleted resource, so that an old ETag fits no new namesake.
        self._deleted = store.table(f"deleted-{kind}", int, watched=False)

    def values(self) -> Collection[R]:
        """None at all from a store that is partly unreadable: nothing may act on half of it."""
        return self.table.values() if self.store.readable else ()

    def in_order(self) -> list[R]:
        """For a caller's list, which must not show an unreadable store as an empty one."""
        self.store.require_readable()
        return [self.table[resource_id] for resource_id in sorted(self.table)]

    def get(self, resource_id: str) -> R | None:
        return self.table.get(resource_id)

    def require(self, resource_id: str) -> R:
        self.store.require_readable()
        if (record := self.table.get(resource_id)) is None:
            raise NotFound(f"there is no {self.table.kind} {resource_id}")
        return record

    def first_generation(self, resource_id: str) -> int:
        return self._deleted.get(resource_id, 0) + 1

    def put(self, transaction: Transaction, record: R) -> None:
        transaction.put(self.table, record.id, record)

    def remove(self, transaction: Transaction, resource_id: str) -> None:
        if (record := self.table.get(resource_id)) is None:
            return
        if resource_id not in self._deleted and len(self._deleted) >= _REMEMBERED_IDS:
            transaction.delete(self._deleted, next(iter(self._deleted)))
        transaction.put(self._deleted, resource_id, record.generation)
        transaction.delete(self.table, resource_id)
