"""Which waiting buffers start now, and when the others may. All pure."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

# What room is counted in: a pool, by its name, or a user's allowance, by uid.
Account = str | int
Amounts = Mapping[Account, int]


@dataclass(frozen=True)
class Waiting:
    id: str
    wants: Amounts
    returns: Amounts  # at its end; a persistent buffer's room is not among it
    expected_start: datetime
    time_limit: float | None


@dataclass(frozen=True)
class Release:
    """Room that comes back."""

    time: datetime
    amounts: Amounts


def admit(queue: Iterable[Waiting], free: Amounts, capacity: Amounts) -> list[str]:
    """In the queue's order. An account that is absent from `free` has no limit.

    Nobody overtakes a buffer that waits for a pool, so a large one is not starved. One that waits
    for its own user's allowance, or for more than `capacity`, holds up no other user.
    """
    left, admitted = dict(free), []
    closed: set[Account] = set()
    for entry in queue:
        if _exceeds(entry.wants, capacity):
            continue
        short = _exceeds(entry.wants, left) | (closed & entry.wants.keys())
        if not short:
            admitted.append(entry.id)
            left.update({a: left[a] - size for a, size in entry.wants.items() if a in left})
        closed |= {account for account in short if isinstance(account, int)} or short
    return admitted


def estimate(
    queue: Iterable[Waiting],
    free: Amounts,
    capacity: Amounts,
    releases: Iterable[Release],
    now: datetime,
) -> dict[str, datetime]:
    """Plays the queue forward. A buffer is left out if no known end makes room for it."""
    waiting, coming = list(queue), list(releases)
    left, starts = Counter(free), {}
    while True:
        admitted = set(admit(waiting, {account: left[account] for account in free}, capacity))
        for entry in (entry for entry in waiting if entry.id in admitted):
            starts[entry.id] = now
            left.subtract(entry.wants)
            if entry.time_limit:
                end = max(now, entry.expected_start) + timedelta(seconds=entry.time_limit)
                coming.append(Release(end, entry.returns))
        waiting = [entry for entry in waiting if entry.id not in admitted]
        if not (waiting and coming):
            return starts
        coming.remove(first := min(coming, key=lambda release: release.time))
        now = max(now, first.time)
        left.update(first.amounts)


def _exceeds(wants: Amounts, room: Amounts) -> set[Account]:
    return {account for account, size in wants.items() if size > room.get(account, size)}
