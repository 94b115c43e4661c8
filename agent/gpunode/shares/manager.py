"""The shares of the node: grants, changes and deletes them, and keeps them delivered."""

import asyncio
import secrets
import string
from collections.abc import Callable, Sequence
from dataclasses import replace as with_fields

from msgspec.structs import replace

from gpunode.conditions import Condition
from gpunode.config import Config
from gpunode.driver.manager import DriverManager
from gpunode.errors import InUse, NoCapacity, Unavailable
from gpunode.gpus.inventory import Inventory
from gpunode.gpus.models import WELL_STATES
from gpunode.layout import Layout
from gpunode.shares import placement, rules, slots
from gpunode.shares.delivery import Delivery
from gpunode.shares.models import Enforcement, Share, ShareRequest, ShareStatus
from gpunode.shares.placement import Slot
from gpunode.shares.record import WHOLE, ShareRecord, Terms
from gpunode.shares.records import Records
from gpunode.shares.turns import TurnServer
from gpunode.shares.usage import Usage
from gpunode.store.store import Store
from gpunode.store.write import Write
from gpunode.units import format_size

CDI_KIND = "gpunode.io/share"


class Shares:
    def __init__(
        self,
        config: Config,
        layout: Layout,
        store: Store,
        inventory: Inventory,
        driver: DriverManager,
        why_withheld: Callable[[str], str | None],
    ) -> None:
        """`why_withheld` takes a card's UUID, and answers for the cordons."""
        self._config = config
        self._store = store
        self._inventory = inventory
        self._driver = driver
        self._why_withheld = why_withheld
        self._records = Records(store)
        # Even behind a store that is partly unreadable, running shares take turns and are measured.
        self._granted = self._records.table
        self._ids = {record.token: record.id for record in self._granted.values()}
        self._turns = TurnServer(
            layout.turns, lambda token: self._records.get(self._ids.get(token, ""))
        )
        self.delivery = Delivery(layout, store.revision.advance)
        self._usage = Usage(self.delivery)
        self.recovered = asyncio.Event()

    def reconfigure(self, config: Config) -> None:
        self._config = config

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._turns.run())
            await self._driver.assembled.wait()
            group.create_task(self._watch_usage())
            while True:
                seen = self._store.revision.value
                await self._deliver()
                self.recovered.set()
                await asyncio.sleep(0.05)  # a burst of changes elsewhere costs one look
                await self._store.revision.wait_past(seen, self._config.gpus.interval)

    def slots(self) -> list[Slot]:
        return slots.list_slots(self._inventory.gpus, self._granted.values(), self._why_withheld)

    def all(self) -> list[Share]:
        return [self._describe(record) for record in self._records.in_order()]

    def owner(self, share_id: str) -> int | None:
        record = self._records.get(share_id)
        return record.terms.uid if record else None

    async def get(self, share_id: str) -> Share:
        await self._usage.refresh([self._records.require(share_id)])
        return self._describe(self._records.require(share_id))

    def conditions(self) -> list[Condition]:
        present = slots.present(self._inventory.gpus)
        return self.delivery.conditions() + [
            Condition("share_without_gpu", f"a GPU of share {record.id} is gone; delete the share")
            for record in self._granted.values()
            if not present.issuperset(record.gpus)
        ]

    async def put(self, share_id: str, request: ShareRequest, write: Write) -> tuple[Share, bool]:
        """Also returns whether this call created the share."""
        if not self._inventory.discovered.is_set():
            raise Unavailable("the agent is still discovering its GPUs; try again")
        if write.if_match is not None and (known := self._records.get(share_id)):
            await self._usage.refresh([known])
        async with self._store.transaction(write) as transaction:
            existing, offered = self._records.get(share_id), self.slots()
            write.require_generation(existing.generation if existing else None)
            terms = rules.to_terms(request, slots.resolve(request.gpu, offered))
            if existing is None:
                record = self._grant(share_id, terms, offered)
            elif write.if_match is None:
                rules.require_same(record := existing, rules.as_granted(terms, existing))
            else:
                record = self._change(existing, rules.as_granted(terms, existing), offered)
            self._records.put(transaction, record)
        if not write.dry_run:
            self._ids[record.token] = share_id
            self.delivery.test_again()
            await asyncio.wait([asyncio.create_task(self._deliver())], timeout=write.wait)
        return self._describe(record), existing is None

    async def delete(self, share_id: str, write: Write, *, force: bool = False) -> None:
        if (known := self._records.get(share_id)) and not force:
            await (self._inventory.resample() if known.is_whole else self._usage.refresh([known]))
        async with self._store.transaction(write) as transaction:
            if (record := self._records.get(share_id)) is None:
                return
            write.require_generation(record.generation)
            if not force and (count := self._usage.of(record, self._inventory.gpus).processes):
                raise InUse(
                    f"share {share_id} has live processes ({count}); force deletes it anyway",
                    processes=count,
                )
            self._records.remove(transaction, share_id)
        if not write.dry_run:
            self._ids.pop(record.token, None)
            self._turns.forget(record.token)
            self._usage.forget(record)
            await asyncio.wait([asyncio.create_task(self._deliver())], timeout=write.wait)

    def _grant(self, share_id: str, terms: Terms, offered: Sequence[Slot]) -> ShareRecord:
        chosen = placement.place(terms, offered)
        usable = min((slot.usable_memory for slot in chosen if slot.usable_memory), default=None)
        terms, gpus = rules.with_memory(terms, usable), [slot.uuid for slot in chosen]
        # A name that was not asked for is that of whoever has these very cards already.
        neighbours = (share.gpu_id for share in chosen[0].shares if share.gpus == gpus)
        return ShareRecord(
            id=share_id,
            token=secrets.token_hex(16),
            generation=self._records.first_generation(share_id),
            terms=terms,
            first_terms=terms,
            gpus=gpus,
            gpu_id=terms.gpu_id or next(neighbours, None) or _new_gpu_id(),
            usable_memory=usable,
            is_whole=terms.request == WHOLE
            and all(terms.memory == s.usable_memory for s in chosen),
        )

    def _change(self, record: ShareRecord, terms: Terms, offered: Sequence[Slot]) -> ShareRecord:
        rules.require_changeable(record, terms)
        if terms == record.terms:
            return record
        asks_more = terms.request > record.terms.request or (terms.memory or 0) > record.memory
        for slot in (slot for slot in offered if slot.uuid in record.gpus):
            others = with_fields(
                slot, shares=[share for share in slot.shares if share is not record]
            )
            if why := placement.lack_of_room(terms, others) or (asks_more and slot.withheld):
                raise NoCapacity(f"GPU {slot.name} {why}", gpus={slot.name: why})
        if (used := self._usage.of(record, self._inventory.gpus).memory or 0) > (terms.memory or 0):
            raise NoCapacity(
                f"share {record.id} uses {format_size(used)}, "
                f"so its cap cannot fall to {format_size(terms.memory or 0)}",
                used=used,
                wanted=terms.memory,
            )
        return replace(record, terms=terms, generation=record.generation + 1)

    async def _deliver(self) -> None:
        if not self._store.readable:  # the folders of unknown shares stay as they are
            return
        catalog = self._driver.catalog
        await self.delivery.converge(
            self._granted,
            catalog.volume if catalog and not catalog.volume.missing else None,
            enforces=self._config.shares.enforcement == "on",
            can_test_on=self._is_well,
        )

    def _is_well(self, uuid: str) -> bool:
        return any(
            gpu.health.state in WELL_STATES
            and uuid in (gpu.uuid, *(device.uuid for device in gpu.mig_devices))
            for gpu in self._inventory.gpus
        )

    async def _watch_usage(self) -> None:
        while True:
            if self._granted:
                await self._usage.refresh(list(self._granted.values()))
                self._store.revision.note_telemetry()
            await asyncio.sleep(self._config.gpus.interval)

    def _describe(self, record: ShareRecord) -> Share:
        delivered = self.delivery.delivered.get(record.id)
        if delivered and delivered.record.token != record.token:
            delivered = None
        phase = "ready" if delivered and delivered.record == record else "pending"
        if not slots.present(self._inventory.gpus).issuperset(record.gpus):
            phase = "failed"
        # A whole card is its own limit.
        mode = delivered and ("enforced" if delivered.limiter or record.is_whole else "counted")
        status = ShareStatus(
            phase=phase,
            gpus=record.gpus,
            gpu_id=record.gpu_id,
            enforcement=Enforcement(memory=mode or None, time=mode or None),
            cdi_device=f"{CDI_KIND}={record.id}",
            env=delivered.host_env() if delivered else {},
            usage=self._usage.of(record, self._inventory.gpus),
        )
        spec = rules.to_spec(record.terms)
        return Share(id=record.id, generation=record.generation, spec=spec, status=status)


def _new_gpu_id() -> str:
    return "".join(secrets.choice(string.ascii_lowercase) for _ in range(8))
