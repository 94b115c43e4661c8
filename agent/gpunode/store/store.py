"""Records, read from memory and written through to SQLite. No read ever waits for the disk."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Iterator, Mapping, ValuesView
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gpunode.conditions import Condition
from gpunode.errors import NoCapacity, Unavailable, explain
from gpunode.host.tasks import to_the_end
from gpunode.store import salvage
from gpunode.store.database import LAST_START, Contents, Database, Key
from gpunode.store.revision import Revision
from gpunode.store.write import BY_AGENT, Write

T = TypeVar("T")

_RETRY_SECONDS = 2


class Table(Mapping[str, T]):
    """The committed records of one kind, by id. Only a transaction changes them."""

    def __init__(self, kind: str, records: dict[str, T], watched: bool, limit: int | None) -> None:
        self.kind = kind
        self.limit = limit
        self.watched = watched
        self._records = records

    def __getitem__(self, record_id: str) -> T:
        return self._records[record_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def values(self) -> ValuesView[T]:
        return self._records.values()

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
        if table.limit and len(table) >= table.limit and record_id not in table:
            raise NoCapacity(
                f"the node has {table.limit} {table.kind}s, the most that it takes; delete some",
                limit=table.limit,
            )
        if table.get(record_id) != record:
            self.changes.append((table, record_id, record))

    def delete(self, table: Table[T], record_id: str) -> None:
        if record_id in table:
            self.changes.append((table, record_id, None))


class Store:
    """A store that cannot be read stays up, holds nothing, refuses writes and says why."""

    def __init__(self, path: Path, scratch: Path, *, must_exist: bool = False) -> None:
        """Blocks. The caller holds the root's lock. `scratch` is a folder on another disk."""
        self._path = path
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="store")
        self._writing = asyncio.Lock()
        self._database: Database | None = None
        self.read_fault: str | None = None
        self._write_fault: str | None = None
        contents = None
        try:
            contents = self._thread.submit(self._load, scratch, must_exist).result()
        except (sqlite3.Error, OSError, Unavailable) as error:
            self._set_read_fault(explain(error))
        self._unclaimed_rows = contents.rows if contents else {}
        self.id = contents.store_id if contents else None
        self.revision = Revision(contents.earlier_starts if contents else 0)
        self.epochs = self.table("epoch", int, watched=False)

    def table(
        self, kind: str, model: type[T], *, watched: bool = True, limit: int | None = None
    ) -> Table[T]:
        """Called once for each kind. A change to a `watched` table moves the revision."""
        records: dict[str, T] = {}
        for key in [key for key in self._unclaimed_rows if key[0] == kind]:
            try:
                records[key[1]] = msgspec.json.decode(self._unclaimed_rows.pop(key), type=model)
            except msgspec.DecodeError as error:
                self._set_read_fault(f"{kind} {key[1]} is damaged ({error})")
        return Table(kind, records, watched, limit)

    @property
    def readable(self) -> bool:
        return self.read_fault is None

    def require_readable(self) -> None:
        if self.read_fault is not None:
            raise Unavailable(self.read_fault)

    def conditions(self) -> list[Condition]:
        faults = {"store_unreadable": self.read_fault, "store_unwritable": self._write_fault}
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
                await to_the_end(self._commit(transaction))  # or memory would lag the disk

    async def run(self) -> None:
        """Notices when a store that could not be written can be again."""
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            if self._write_fault and self.readable:
                with suppress(Unavailable):
                    async with self._writing:
                        await self._commit(Transaction())

    async def close(self) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, self._disconnect)
        self._thread.shutdown()

    async def _commit(self, transaction: Transaction) -> None:
        rows = {
            (table.kind, record_id): None
            if record is None
            else msgspec.json.encode(record).decode()
            for table, record_id, record in transaction.changes
        }
        try:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._write, rows)
        except (sqlite3.Error, OSError) as error:
            fault = self._describe_write_fault(error)
            self._set_write_fault(fault)
            raise Unavailable(fault) from error
        self._set_write_fault(None)
        for table, record_id, record in transaction.changes:
            table.apply(record_id, record)
        if any(table.watched for table, _, _ in transaction.changes):
            self.revision.advance()

    def _set_read_fault(self, cause: str) -> None:
        self.read_fault = (
            f"cannot read the store {self._path}: {cause}; see `gpunode repair --help`"
        )

    def _describe_write_fault(self, error: Exception) -> str:
        return f"cannot write to the store {self._path}: {explain(error)}"

    def _set_write_fault(self, fault: str | None) -> None:
        if fault != self._write_fault:
            self._write_fault = fault
            self.revision.advance()

    # The rest runs in the store's thread.

    def _load(self, scratch: Path, must_exist: bool) -> Contents:
        if must_exist and not self._has_content():
            raise Unavailable("it is missing or empty, though the agent has run here before")
        try:
            database = self._connect()
        except (sqlite3.OperationalError, OSError) as error:
            self._write_fault = self._describe_write_fault(error)
            return salvage.read_copy(self._path, scratch)
        with suppress(sqlite3.Error, OSError):
            database.back_up(LAST_START)
        contents = database.read()
        return replace(contents, earlier_starts=contents.earlier_starts - 1)

    def _has_content(self) -> bool:
        return self._path.exists() and self._path.stat().st_size > 0

    def _connect(self) -> Database:
        with ExitStack() as on_failure:
            database = on_failure.enter_context(closing(Database(self._path)))
            database.count_start()  # also shows that it can be written
            on_failure.pop_all()
        self._database = database
        return database

    def _write(self, rows: Mapping[Key, str | None]) -> None:
        if self._database is None and not self._has_content():
            raise OSError("it is missing or empty")  # connecting would start a new one
        try:
            (self._database or self._connect()).write(rows)
        except sqlite3.Error:
            self._disconnect()  # a disk that comes back needs the files opened anew
            raise

    def _disconnect(self) -> None:
        if self._database:
            self._database.close()
            self._database = None
