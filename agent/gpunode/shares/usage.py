"""What each share uses: from its ledger, or from NVML where it has its cards to itself."""

import time
from collections.abc import Sequence

from gpunode.gpus.models import Gpu
from gpunode.host.tasks import in_thread
from gpunode.shares.delivery import Delivery
from gpunode.shares.models import ShareUsage
from gpunode.shares.record import ShareRecord
from gpunode.shares.state import Ledger

_SHORTEST_SPAN = 1.0  # seconds over which a fraction of GPU time means something


class Usage:
    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        # By token, as an id can come back.
        self._latest: dict[str, ShareUsage] = {}
        self._span_start: dict[str, tuple[float, float]] = {}

    def of(self, record: ShareRecord, gpus: Sequence[Gpu]) -> ShareUsage:
        return (
            _of_whole_cards(record, gpus)
            if record.is_whole
            else self._latest.get(record.token, ShareUsage())
        )

    def forget(self, record: ShareRecord) -> None:
        self._latest.pop(record.token, None)
        self._span_start.pop(record.token, None)

    async def refresh(self, records: Sequence[ShareRecord]) -> None:
        if not (limited := [record for record in records if not record.is_whole]):
            return
        ledgers = await in_thread(lambda: [self._delivery.folder_of(r.id).read() for r in limited])
        for record, ledger in zip(limited, ledgers, strict=True):
            if ledger:
                self._latest[record.token] = self._from_ledger(record, ledger)
            else:
                self.forget(record)

    def _from_ledger(self, record: ShareRecord, ledger: Ledger) -> ShareUsage:
        now, last = time.monotonic(), self._latest.get(record.token)
        since, before = self._span_start.setdefault(record.token, (now, ledger.gpu_seconds))
        fraction = last.gpu if last else None if ledger.processes else 0.0
        if now - since >= _SHORTEST_SPAN:
            used = (ledger.gpu_seconds - before) / (now - since) / len(record.gpus)
            fraction = round(min(max(used, 0), 1), 3)
            self._span_start[record.token] = now, ledger.gpu_seconds
        return ShareUsage(
            gpu=fraction,
            memory=ledger.memory,
            processes=ledger.processes,
            gpu_seconds=ledger.gpu_seconds,
            throttled_seconds=ledger.throttled_seconds,
            refusals=ledger.refusals,
        )


def _of_whole_cards(record: ShareRecord, gpus: Sequence[Gpu]) -> ShareUsage:
    loads, memories, pids = [], [], []
    for gpu in gpus:
        if gpu.uuid in record.gpus and gpu.telemetry:
            loads.append(gpu.telemetry.utilization)
            memories.append(gpu.telemetry.memory_used)
            pids += [process.pid for process in gpu.processes or []]
        for device in (device for device in gpu.mig_devices if device.uuid in record.gpus):
            memories.append(device.memory_used)
            pids += [p.pid for p in gpu.processes or [] if p.gpu_instance == device.gpu_instance]
    known = [load for load in loads if load is not None]
    return ShareUsage(
        gpu=round(sum(known) / len(known), 3) if known else None,
        memory=max((used for used in memories if used is not None), default=None),
        processes=len(set(pids)) if memories else None,
    )
