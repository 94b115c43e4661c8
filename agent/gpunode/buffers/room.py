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

_COUNTED_TO_USERS = (JOB_VOLUME, PERSISTENT_VOLUME)
_ESTIMATED = 128  # the cost grows with the square, and guesses that far back are worth little


class Room:
    """As of one moment."""

    def __init__(
        self, records: Collection[BufferRecord], volumes: Volumes, config: BuffersConfig
    ) -> None:
        self._records = records
        self._volumes = volumes
        coming = {
            new.name
            for record in records
            if record.phase in ("pending", "staging-in") and not record.is_set_up
            for new in record.spec.create_persistent
        }
        self._pending = sorted(
            (r for r in records if r.phase == "pending" and not self._awaits(r, coming)),
            key=lambda record: (record.spec.expected_start or record.created, record.created),
        )
        self._queue = [self._waiting(record) for record in self._pending]
        self._count(config)

    def _count(self, config: BuffersConfig) -> None:
        pools = self._volumes.pools.all()
        pending = [record for record in self._records if record.phase == "pending"]
        # A pool that has left the config has no room, which is not the same as no limit.
        self._capacity: dict[Account, int] = {
            **{a: 0 for entry in self._queue for a in entry.wants if isinstance(a, str)},
            **{pool.name: pool.capacity for pool in pools},
            **{r.spec.uid: most for r in pending if (most := policy.limit(r.user, config))},
        }
        held: Counter[Account] = Counter({p.name: p.capacity - (p.free or 0) for p in pools})
        lasting: Counter[Account] = Counter()  # what no job's end gives back
        for volume in self._volumes.records():
            is_lasting = not volume.id.startswith(JOB_VOLUME)
            if is_lasting:
                lasting[self._volumes.pools.name_of(volume)] += volume.reserved
            if volume.spec.uid in self._capacity and volume.id.startswith(_COUNTED_TO_USERS):
                held[volume.spec.uid] += volume.reserved
                lasting[volume.spec.uid] += volume.reserved * is_lasting
        for record in self._records:
            if record.phase == "staging-in":  # admitted, with volumes that are not made yet
                held.update(self._wants(record))
        self._free = {account: most - held[account] for account, most in self._capacity.items()}
        self._attainable = {a: most - lasting[a] for a, most in self._capacity.items()}

    def admitted(self) -> list[BufferRecord]:
        chosen = set(queue.admit(self._queue, self._free, self._attainable))
        return [record for record in self._pending if record.id in chosen]

    def estimates(self, now: datetime) -> dict[str, datetime]:
        head = self._queue[:_ESTIMATED]
        return queue.estimate(head, self._free, self._attainable, self._releases(now), now)

    def require_possible(self, record: BufferRecord) -> None:
        if excess := self._excess(record, self._capacity):
            holder, size, most = excess
            raise NoCapacity(
                f"buffer {record.id} needs {format_size(size)}, "
                f"and {holder} is {format_size(most)} in all",
                wanted=size,
                capacity=most,
            )

    def obstacle(self, record: BufferRecord) -> str | None:
        """Why the end of every job would still not make room for a pending buffer."""
        if (excess := self._excess(record, self._attainable)) is None:
            return None
        holder, size, most = excess
        return (
            f"buffer {record.id} needs {format_size(size)}, "
            f"and {holder} leaves {format_size(max(most, 0))} for jobs"
        )

    def _excess(self, record: BufferRecord, room: Amounts) -> tuple[str, int, int] | None:
        for account, size in self._wants(record).items():
            if size > room.get(account, size):
                holder = f"pool {account}" if isinstance(account, str) else f"{record.user}'s limit"
                return holder, size, room[account]
        return None

    def _awaits(self, record: BufferRecord, coming: set[str]) -> bool:
        """Whether it attaches a persistent buffer that another is still to create."""
        others = coming - {new.name for new in record.spec.create_persistent}
        return any(
            not self._volumes.is_usable(persistent_volume(name))
            for name in others.intersection(record.spec.persistent)
        )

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
