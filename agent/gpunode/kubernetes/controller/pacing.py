"""How fast one SharePod's changes are made. All pure."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from gpunode.kubernetes.controller.placement import OpenClaim, Withdraw
from gpunode.kubernetes.controller.replicas import Change, CreatePod

Write = Change | OpenClaim | Withdraw

_BATCH = 25  # of each kind in a round, so that a large SharePod holds up no other
_FIRST_PAUSE_SECONDS = 0.5
_MAX_PAUSE_SECONDS = 60


@dataclass(frozen=True)
class _Setback:
    refusal: str
    pause: float
    until: float


class Pacing:
    """A refused kind of write rests, and no other: the pods within a quota still need claims."""

    def __init__(self) -> None:
        self._setbacks: dict[type, _Setback] = {}

    @property
    def refusal(self) -> str | None:
        return next((setback.refusal for setback in self._setbacks.values()), None)

    def is_resting(self, kind: type, now: float) -> bool:
        return kind in self._setbacks and now < self._setbacks[kind].until

    def admit(self, wanted: Sequence[Write], now: float) -> list[Write]:
        by_kind: dict[type, list[Write]] = defaultdict(list)
        for write in wanted:
            by_kind[type(write)].append(write)
        for kind in self._setbacks.keys() - by_kind.keys():
            if not self.is_resting(kind, now):
                del self._setbacks[kind]
        if CreatePod in self._setbacks:  # one pod is enough to learn whether that still stands
            del by_kind[CreatePod][1:]
        due = (writes for kind, writes in by_kind.items() if not self.is_resting(kind, now))
        return [write for writes in due for write in writes[:_BATCH]]

    def record(self, outcomes: Sequence[tuple[Write, str | None]], now: float) -> None:
        """Each write that was answered, with its refusal if it had one."""
        refusals = {type(write): refusal for write, refusal in reversed(outcomes) if refusal}
        for kind in {type(write) for write, _ in outcomes} - refusals.keys():
            self._setbacks.pop(kind, None)
        for kind, refusal in refusals.items():
            last = self._setbacks.get(kind)
            pause = min(last.pause * 2, _MAX_PAUSE_SECONDS) if last else _FIRST_PAUSE_SECONDS
            self._setbacks[kind] = _Setback(refusal, pause, now + pause)
