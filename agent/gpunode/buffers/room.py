"""Counts the room in pools and in users' allowances, for the queue."""

from collections import Counter
from collections.abc import Collection, Iterator
from datetime import datetime, timedelta

from gpunode.buffers import policy, queue
from gpunode.buffers.queue import Account, Amounts, Release, Waiting
from gpunode.buffers.record import JOB_VOLUME, PERSISTENT_VOLUME, BufferRecord, persistent_volume
from gpunode.config import BuffersConfig
from gpunode.errors import NoCapacity
from gpunode.units import format_size
from gpunode.volumes.manager import Volumes

_ESTIMATED = 128  # the cost grows with the square, and guesses that far back are worth little


class Room:
    """As of one moment."""

    def __init__(
        self, records: Collection[BufferRecord], volumes: Volumes, config: BuffersConfig
    ) -> None:
        self._records = records
        self._volumes = volumes
        self._pending = sorted(
            (record for record in records if record.phase == "pending"),
            key=lambda record: (record.spec.expected_start or record.created, record.created),
        )
        self._queue = [self._waiting(record) for record in self._pending]
        # A pool that has left the config has no room, which is not the same as no limit.
        self._capacity: dict[Account, int] = {
            account: 0 for w in self._queue for account in w.wants if isinstance(account, str)
        }
        self._free = dict(self._capacity)
        for pool in volumes.pools.all():
            self._capacity[pool.name], self._free[pool.name] = pool.capacity, pool.free or 0
        limits = {r.spec.uid: policy.limit(r.user, config) for r in self._pending}
        for uid, limit in limits.items():
            if limit is not None:
                self._capacity[uid] = limit
                self._free[uid] = limit - volumes.total_size((JOB_VOLUME, PERSISTENT_VOLUME), uid)
        for record in records:
            if record.phase == "staging-in":  # admitted, with volumes that are not made yet
                for account, size in self._wants(record).items():
                    if account in self._free:
                        self._free[account] -= size

    def admitted(self) -> list[BufferRecord]:
        chosen = set(queue.admit(self._queue, self._free, self._capacity))
        return [record for record in self._pending if record.id in chosen]

    def estimates(self, now: datetime) -> dict[str, datetime]:
        head = self._queue[:_ESTIMATED]
        return queue.estimate(head, self._free, self._capacity, self._releases(now), now)

    def obstacle(self, record: BufferRecord) -> NoCapacity | None:
        """Why no wait would ever make room for a pending buffer."""
        for account, size in self._wants(record).items():
            if size > (capacity := self._capacity.get(account, size)):
                holder = f"pool {account}" if isinstance(account, str) else f"{record.user}'s limit"
                return NoCapacity(
                    f"buffer {record.id} needs {format_size(size)}, "
                    f"and {holder} is {format_size(capacity)} in all",
                    wanted=size,
                    capacity=capacity,
                )
        return None

    def _waiting(self, record: BufferRecord) -> Waiting:
        start = record.spec.expected_start or record.created
        return Waiting(record.id, self._wants(record), _own(record), start, record.spec.time_limit)

    def _wants(self, record: BufferRecord) -> Amounts:
        wants: Counter[Account] = Counter()
        if record.volume_id and not self._volumes.exists(record.volume_id):
            wants.update(_own(record))
        for new in [] if record.is_set_up else record.spec.create_persistent:
            if not self._volumes.exists(persistent_volume(new.name)):
                wants.update({str(new.pool): new.size, record.spec.uid: new.size})
        return wants

    def _releases(self, now: datetime) -> Iterator[Release]:
        for record in self._records:
            spec = record.spec
            if record.phase in ("post-run", "staging-out", "staged-out", "teardown"):
                yield Release(now, _own(record))
            elif record.phase in ("staging-in", "staged-in", "running") and spec.time_limit:
                start = record.began or max(now, spec.expected_start or now)
                yield Release(start + timedelta(seconds=spec.time_limit), _own(record))


def _own(record: BufferRecord) -> Amounts:
    spec = record.spec
    return {str(spec.pool): spec.size, spec.uid: spec.size} if spec.size else {}
