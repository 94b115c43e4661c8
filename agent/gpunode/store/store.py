"""Records, read from memory and written through to SQLite. No read ever waits for the disk."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gpunode.conditions import Condition
from gpunode.errors import Unavailable, explain
from gpunode.store.database import Database, Key
from gpunode.store.revision import Revision
from gpunode.store.write import BY_AGENT, Write

T = TypeVar("T")


class Table(Mapping[str, T]):
    """The committed records of one kind, by id. Only a transaction changes them."""

    def __init__(self, kind: str, records: dict[str, T], watched: bool) -> None:
        self.kind = kind
        self.watched = watched
        self._records = records

    def __getitem__(self, record_id: str) -> T:
        return self._records[record_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def apply(self, record_id: str, record: T | None) -> None:
        if record is None:
            del self._records[record_id]
        else:
            self._records[record_id] = record


class Transaction:
    def __init__(self) -> None:
        self.changes: list[tuple[Table[Any], str, object]] = []

    def put(self, table: Table[T], record_id: str, record: T) -> None:
        if table.get(record_id) != record:
            self.changes.append((table, record_id, record))

    def delete(self, table: Table[T], record_id: str) -> None:
        if record_id in table:
            self.changes.append((table, record_id, None))


class Store:
    """A store that cannot be read stays up, holds nothing, refuses writes and says why."""

    def __init__(self, path: Path) -> None:
        """Blocks. The caller holds the root's process lock."""
        self._path = path
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="store")
        self._writing = asyncio.Lock()
        self._database: Database | None = None
        self._unclaimed_rows: dict[Key, str] = {}
        self._read_fault: str | None = None
        self._write_fault: str | None = None
        try:
            self._database = self._thread.submit(Database, path).result()
            self._unclaimed_rows = self._thread.submit(self._database.read).result()
        except (sqlite3.Error, OSError, Unavailable) as error:
            self._read_fault = f"cannot read the store {path}: {explain(error)}"
        self.id = self._database.id if self._database else None
        self.revision = Revision(self._database.earlier_starts if self._database else 0)
        self.epochs = self.table("epoch", int, watched=False)

    def table(self, kind: str, model: type[T], *, watched: bool = True) -> Table[T]:
        """Called once for each kind. A change to a `watched` table moves the revision."""
        records: dict[str, T] = {}
        for key in [key for key in self._unclaimed_rows if key[0] == kind]:
            try:
                records[key[1]] = msgspec.json.decode(self._unclaimed_rows.pop(key), type=model)
            except msgspec.DecodeError as error:
                self._read_fault = f"cannot read {kind} {key[1]} in {self._path}: {error}"
        return Table(kind, records, watched)

    @property
    def readable(self) -> bool:
        return self._read_fault is None

    def require_readable(self) -> None:
        if self._read_fault is not None:
            raise Unavailable(self._read_fault)

    def conditions(self) -> list[Condition]:
        faults = {"store_unreadable": self._read_fault, "store_unwritable": self._write_fault}
        return [Condition(code, detail) for code, detail in faults.items() if detail]

    @asynccontextmanager
    async def transaction(self, write: Write = BY_AGENT) -> AsyncIterator[Transaction]:
        """The checks in the body and its changes are one step: no other write comes between.

        The body must not await, since every writer waits for it.
        """
        async with self._writing:
            self.require_readable()
            write.require_epoch(self.epochs.get(write.caller))
            transaction = Transaction()
            yield transaction
            if write.fenced and write.epoch is not None:
                transaction.put(self.epochs, write.caller, write.epoch)
            if transaction.changes and not write.dry_run:
                await self._commit(transaction)

    async def close(self) -> None:
        if self._database:
            await self._in_store_thread(self._database.close)
        self._thread.shutdown()

    async def _commit(self, transaction: Transaction) -> None:
        assert self._database
        rows = {
            (table.kind, record_id): None
            if record is None
            else msgspec.json.encode(record).decode()
            for table, record_id, record in transaction.changes
        }
        try:
            await self._in_store_thread(self._database.write, rows)
        except sqlite3.Error as error:
            fault = f"cannot write to the store {self._path}: {error}"
            self._set_write_fault(fault)
            raise Unavailable(fault) from error
        self._set_write_fault(None)
        for table, record_id, record in transaction.changes:
            table.apply(record_id, record)
        if any(table.watched for table, _, _ in transaction.changes):
            self.revision.advance()

    def _set_write_fault(self, fault: str | None) -> None:
        if fault != self._write_fault:
            self._write_fault = fault
            self.revision.advance()

    async def _in_store_thread(self, function: Callable[..., None], *arguments: object) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
