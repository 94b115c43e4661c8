"""Rebuilds a broken or lost store, with the agent stopped. It removes nothing."""

import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpunode.buffers import lifecycle
from gpunode.buffers.record import BufferRecord
from gpunode.buffers.records import Records as BufferRecords
from gpunode.config import Config
from gpunode.errors import Unavailable, explain, printable
from gpunode.gpus.health.journal import Journal
from gpunode.gpus.models import Cordon
from gpunode.layout import Layout
from gpunode.shares.record import ShareRecord
from gpunode.shares.records import Records as ShareRecords
from gpunode.store import salvage
from gpunode.store.database import LAST_START, Database, Key, backup_folder
from gpunode.store.store import Store
from gpunode.volumes import labels
from gpunode.volumes.pools import configured_pools
from gpunode.volumes.record import VolumeRecord
from gpunode.volumes.records import Records as VolumeRecords

# The records that have no label to be rebuilt from, and are safer stale than lost.
_FROM_BACKUP: dict[str, type] = {
    "epoch": int,
    "cordon": Cordon,
    "pool": str,
    "health": Journal,
    "share": ShareRecord,
    "buffer": BufferRecord,
}


@dataclass
class Repair:
    fault: str | None = None
    kept_as: Path | None = None
    store_id: str | None = None
    salvaged: int = 0
    is_complete: bool = True
    adopted: list[str] = field(default_factory=list)
    left_alone: list[str] = field(default_factory=list)


async def repair(layout: Layout, config: Config, *, dry_run: bool) -> Repair:
    """The caller holds the root's lock. A sound store only gains the volumes that it lacks."""
    store = Store(layout.store, layout.run, must_exist=layout.node_id.exists())
    try:
        # Damage shows only once a kind is decoded, so each that the agent reads is read here.
        known = {record.id: record for record in VolumeRecords(store).values()}
        ShareRecords(store)
        BufferRecords(store)
        for kind in ("cordon", "pool", "health"):
            store.table(kind, _FROM_BACKUP[kind])
        result = Repair(fault=store.read_fault, store_id=store.id)
    finally:
        await store.close()
    found = _scan(layout, config, {} if result.fault else known, result)
    if dry_run:
        return result
    rows = {("volume", record.id): msgspec.json.encode(record).decode() for record in found}
    if result.fault:
        saved = _salvage(layout)
        result.kept_as = salvage.set_aside(layout.store)
        result.salvaged = len(saved)
        rows = saved | rows
    try:
        with closing(Database(layout.store)) as database:
            database.write(rows)
            result.store_id = database.read().store_id
    except sqlite3.Error as error:
        raise Unavailable(f"cannot write {layout.store}: {error}; free its disk first") from error
    return result


def _scan(
    layout: Layout, config: Config, known: dict[str, VolumeRecord], result: Repair
) -> list[VolumeRecord]:
    found: dict[str, VolumeRecord] = {}
    for name, (_, path) in configured_pools(config, layout.default_pool).items():
        for entry in labels.read_pool(name, path):
            if isinstance(entry, OSError):
                result.left_alone.append(f"pool {name}: cannot read {explain(entry)}")
                # A pool that has never been used has no folder.
                result.is_complete &= isinstance(entry, FileNotFoundError)
            elif isinstance(entry, Path):
                result.left_alone.append(printable(f"{entry}: it has no label of ours"))
            elif (namesake := known.get(entry.id) or found.get(entry.id)) is None:
                found[entry.id] = entry
            elif namesake.nonce != entry.nonce:
                result.left_alone.append(f"{entry.folder}: {namesake.folder} has the same id")
            elif not namesake.folder.exists():  # its pool was moved
                found[entry.id] = replace(namesake, pool_path=entry.pool_path)
    result.adopted = list(found)
    return list(found.values())


def _salvage(layout: Layout) -> dict[Key, str]:
    for source in (layout.store, backup_folder(layout.store) / LAST_START):
        with suppress(sqlite3.Error, OSError, Unavailable):
            rows = salvage.read_copy(source, layout.run).rows
            if sound := {
                key: _with_care(key, row) for key, row in rows.items() if _is_sound(key, row)
            }:
                return sound
    return {}


def _with_care(key: Key, body: str) -> str:
    if key[0] != "buffer":
        return body
    record = msgspec.json.decode(body, type=BufferRecord)
    return msgspec.json.encode(lifecycle.distrust(record)).decode()


def _is_sound(key: Key, body: str) -> bool:
    try:
        msgspec.json.decode(body, type=_FROM_BACKUP[key[0]])
    except (KeyError, msgspec.DecodeError):
        return False
    return True
