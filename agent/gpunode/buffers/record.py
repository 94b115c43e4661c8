"""What the store keeps about a buffer, and the names of the volumes behind it."""

from collections.abc import Iterable
from datetime import datetime
from typing import Literal

from msgspec import Struct

from gpunode.buffers.models import BufferFailure, BufferSpec, Progress

Phase = Literal[
    "pending",
    "staging-in",
    "staged-in",
    "running",
    "post-run",
    "staging-out",
    "staged-out",
    "teardown",
    "failed",
]

JOB_VOLUME = "buffer."
PERSISTENT_VOLUME = "persistent."
CLAIM = "buffers"  # keeps the volumes' own API from deleting what a job uses


class User(Struct, frozen=True):
    """The name is looked up once, so that no later step waits for a directory server."""

    uid: int
    name: str | None

    def __str__(self) -> str:
        return f"user {self.name}" if self.name else f"uid {self.uid}"

    def is_among(self, users: Iterable[str | int]) -> bool:
        return any(str(entry) in ("*", self.name, str(self.uid)) for entry in users)


class BufferRecord(Struct, frozen=True, kw_only=True):
    id: str
    nonce: str
    generation: int
    spec: BufferSpec
    request_digest: str  # a late retry of the creating PUT is no conflict, whatever has changed
    user: User
    created: datetime
    phase: Phase = "pending"
    is_set_up: bool = False  # a retry must not create or destroy persistent buffers again
    admitted: datetime | None = None
    began: datetime | None = None
    progress: Progress | None = None  # of the last transfer that ended
    error: BufferFailure | None = None

    @property
    def volume_id(self) -> str | None:
        """A buffer that reuses an id never meets its namesake's volume."""
        return f"{JOB_VOLUME}{self.id[:40]}.{self.nonce[:12]}" if self.spec.size else None


def persistent_volume(name: str) -> str:
    return PERSISTENT_VOLUME + name
