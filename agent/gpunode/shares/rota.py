"""Whose turn it is on one card. Pure: time is an argument, and orders are returned.

One process at a time holds the card. It keeps it until another wants it, and then has a short slice
left. GPU time that was used while others waited is credited to all who wanted the card, by their
entitlements, and debited to the user. The next turn goes to the share with the most credit. The
limiter holds each share to its limit, by not asking.
"""

from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from gpunode.shares.record import WHOLE

Client = TypeVar("Client", bound=Hashable)
Order = Literal["grant", "contended"]

_SLICE = 0.03  # as in native/limiter/turns.c
_PATIENCE = 0.1  # with a holder that has gone silent
_LONGEST_TURN = 1.0  # even for one that says that its kernel is still running


def entitlements(terms: Mapping[str, tuple[int, int]]) -> dict[str, float]:
    """From each share's request and limit: requests first, then the rest in equal parts."""
    result = {}
    spare = float(max(WHOLE - sum(request for request, _ in terms.values()), 0))
    by_headroom = sorted(terms, key=lambda share: terms[share][1] - terms[share][0])
    for served, share in enumerate(by_headroom):
        request, limit = terms[share]
        extra = min(limit - request, spare / (len(terms) - served))
        result[share], spare = request + extra, spare - extra
    return result


@dataclass
class _Turn(Generic[Client]):
    client: Client
    share: str
    contended_at: float | None = None
    deadline: float | None = None


class Rota(Generic[Client]):
    def __init__(self, terms_of: Callable[[str], tuple[int, int]]) -> None:
        self._terms_of = terms_of
        self._turn: _Turn[Client] | None = None
        self._waiting: dict[str, deque[Client]] = {}
        self._credit: dict[str, float] = {}
        # Those whose turn was taken from them: each one's share, and up to when it has paid.
        self._overdue: dict[Client, tuple[str, float]] = {}

    @property
    def deadline(self) -> float | None:
        """When `advance` must be called again, even if nothing is heard."""
        return self._turn.deadline if self._turn else None

    def waiting(self) -> list[Client]:
        return [client for queue in self._waiting.values() for client in queue]

    def want(self, client: Client, share: str) -> None:
        if share not in self._active():
            self._credit[share] = min(self._credit.get(share, 0), 0)  # idleness saves nothing up
        if client not in (queue := self._waiting.setdefault(share, deque())):
            queue.append(client)

    def draining(self, client: Client, now: float) -> None:
        if (turn := self._turn) and turn.client == client and turn.contended_at is not None:
            turn.deadline = min(now + _PATIENCE, turn.contended_at + _LONGEST_TURN)
        elif client in self._overdue:
            share, paid_until = self._overdue[client]
            self._charge(share, min(now - paid_until, _PATIENCE))
            self._overdue[client] = share, now

    def done(self, client: Client, used: float, now: float) -> None:
        """`used` is the client's word. It pays for at least half of the time that others waited."""
        self._overdue.pop(client, None)
        if (turn := self._turn) is None or turn.client != client:
            return
        if turn.contended_at is not None:
            held = now - turn.contended_at
            self._charge(turn.share, min(max(used, held / 2), held))
        self._turn = None

    def leave(self, client: Client, now: float) -> None:
        self.done(client, float("inf"), now)
        for share, queue in list(self._waiting.items()):
            if client in queue:
                queue.remove(client)
                if not queue:
                    del self._waiting[share]

    def forget(self, share: str) -> None:
        if share not in self._active():
            self._credit.pop(share, None)

    def advance(self, now: float) -> list[tuple[Client, Order]]:
        """Call it after each event."""
        orders: list[tuple[Client, Order]] = []
        if self._turn and self._turn.deadline is not None and now >= self._turn.deadline:
            late = self._turn
            self.done(late.client, float("inf"), now)
            self._overdue[late.client] = late.share, now
        if self._turn is None and self._waiting:
            self._turn = self._next_turn()
            orders.append((self._turn.client, "grant"))
        if self._turn and self._waiting and self._turn.contended_at is None:
            self._turn.contended_at, self._turn.deadline = now, now + _SLICE + _PATIENCE
            orders.append((self._turn.client, "contended"))
        return orders

    def _active(self) -> list[str]:
        return list(dict.fromkeys([*self._waiting, *([self._turn.share] if self._turn else [])]))

    def _charge(self, payer: str, seconds: float) -> None:
        weights = entitlements({share: self._terms_of(share) for share in {*self._active(), payer}})
        total = sum(weights.values()) or 1
        for share, weight in weights.items():
            self._credit[share] = self._credit.get(share, 0) + seconds * weight / total
        self._credit[payer] -= seconds

    def _next_turn(self) -> _Turn[Client]:
        share = max(self._waiting, key=self._credit.__getitem__)
        # Debts to shares that have since gone idle are owed to nobody.
        if (owed := self._credit[share]) < 0:
            for other in self._waiting:
                self._credit[other] -= owed
        client = self._waiting[share].popleft()
        if not self._waiting[share]:
            del self._waiting[share]
        return _Turn(client, share)
