"""Cordons: an operator's word that the node, or one GPU, takes no new work."""

from datetime import UTC, datetime

from gpunode.gpus.models import Cordon
from gpunode.store.store import Store
from gpunode.store.write import Write

NODE = "node"  # any other target is a GPU's UUID


class Cordons:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._table = store.table("cordon", Cordon)

    def get(self, target: str) -> Cordon | None:
        return self._table.get(target)

    def why_withheld(self, uuid: str) -> str | None:
        if not self._store.readable:
            return "may be cordoned, as the store cannot be read"
        if cordon := self._table.get(uuid) or self._table.get(NODE):
            return f"is cordoned ({cordon.reason})"
        return None

    async def set(self, target: str, reason: str, write: Write) -> tuple[Cordon, bool]:
        """Also returns whether the target had none. Repeating the reason changes nothing."""
        async with self._store.transaction(write) as transaction:
            cordon = existing = self._table.get(target)
            if cordon is None or cordon.reason != reason:
                cordon = Cordon(reason=reason, by=write.caller, since=datetime.now(UTC))
                transaction.put(self._table, target, cordon)
        return cordon, existing is None

    async def lift(self, target: str, write: Write) -> None:
        async with self._store.transaction(write) as transaction:
            transaction.delete(self._table, target)
