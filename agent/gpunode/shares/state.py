"""A share's folder: the limits that its processes obey, and the ledger that they keep. It blocks.

native/limiter/share.h has the layouts. The ledger is read, never mapped: its writers are not
trusted, and a mapping of a file that they cut short would kill the agent.
"""

import fcntl
import os
import shutil
import struct
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpunode.host.files import replace_link
from gpunode.shares.models import MAX_CARDS
from gpunode.shares.record import ShareRecord

_LIMITS = struct.Struct(f"=IIQI4x64s32s{MAX_CARDS * 16}s")
_HEADER = struct.Struct(f"=4Q{MAX_CARDS * 8}x")
_ROW = struct.Struct(f"={MAX_CARDS}Q")
_DEBTS, _DEBTS_AT = struct.Struct(f"={MAX_CARDS}q"), _HEADER.size - MAX_CARDS * 8
_MAX_ROWS = 1024
_LOCK = struct.Struct("hhqqi4x")  # struct flock


@dataclass(frozen=True)
class Ledger:
    gpu_seconds: float
    throttled_seconds: float
    refusals: int
    processes: int
    memory: int  # on the fullest card


class ShareFolder:
    """`path` admits only the share's user. `state`, inside, is open to any user of a container."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state = path / "state"
        self.ledger = self.state / "ledger"
        self._limits = self.state / "limits"

    def provide(self, record: ShareRecord, links: Mapping[str, Path]) -> None:
        old_limit = record.terms.limit
        with suppress(OSError, struct.error):
            _, old_limit, _, _, _, token, _ = _LIMITS.unpack(self._limits.read_bytes())
            if token != record.token.encode():
                self.retire()  # an earlier share of the same id
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        _admit(self.path, record.terms.uid)
        self.state.mkdir(exist_ok=True)
        self._provide_ledger(old_limit, record.terms.limit)
        for name, target in links.items():
            replace_link(self.state / name, str(target))
        uuids = b"".join(uuid.UUID(name.partition("-")[2]).bytes for name in record.gpus)
        fields = (record.terms.limit, record.memory, len(record.gpus))
        self._write_limits(
            _LIMITS.pack(1, *fields, record.id.encode(), record.token.encode(), uuids)
        )

    def retire(self) -> None:
        """A container that still has the folder mounted learns that the share is gone."""
        with suppress(FileNotFoundError):
            self._write_limits(bytes(4))
        shutil.rmtree(self.path)

    def read(self) -> Ledger | None:
        try:
            with self.ledger.open("rb", buffering=0) as file:
                gpu, throttled, refusals, count = _HEADER.unpack(file.read(_HEADER.size))
                rows = list(_ROW.iter_unpack(file.read(min(count, _MAX_ROWS) * _ROW.size)))
                live = [
                    row for number, row in enumerate(rows) if _is_locked(file.fileno(), number, 1)
                ]
        except (OSError, struct.error):
            return None
        memory = max(map(sum, zip(*live, strict=True)), default=0)
        return Ledger(
            gpu / 1e9, throttled / 1e9, min(refusals, 2**53), len(live), min(memory, 2**53)
        )

    def _provide_ledger(self, old_limit: int, limit: int) -> None:
        descriptor = os.open(self.ledger, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.fchmod(descriptor, 0o666)
            size = _HEADER.size + _MAX_ROWS * _ROW.size
            if os.fstat(descriptor).st_size != size:
                os.ftruncate(descriptor, size)
            if limit != old_limit:
                _rescale_debts(descriptor, old_limit, limit)
            elif not _is_locked(descriptor, 0, _MAX_ROWS):  # a reboot restarts the debts' clock
                os.pwrite(descriptor, bytes(_DEBTS.size), _DEBTS_AT)
        finally:
            os.close(descriptor)

    def _write_limits(self, content: bytes) -> None:
        """In place, since running processes have the file mapped."""
        descriptor = os.open(self._limits, os.O_WRONLY | os.O_CREAT, 0o644)
        try:
            os.pwrite(descriptor, content, 0)
        finally:
            os.close(descriptor)


def _rescale_debts(descriptor: int, old_limit: int, limit: int) -> None:
    """A debt is a time to wait, so at twice the limit it is half as long."""
    now = time.monotonic_ns()
    with suppress(struct.error):  # a client has cut the file short, or written nonsense
        paid_until = _DEBTS.unpack(os.pread(descriptor, _DEBTS.size, _DEBTS_AT))
        rescaled = (now + max(at - now, 0) * old_limit // limit for at in paid_until)
        os.pwrite(descriptor, _DEBTS.pack(*rescaled), _DEBTS_AT)


def _is_locked(descriptor: int, start: int, length: int) -> bool:
    question = _LOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, length, 0)
    return bool(
        _LOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, question))[0] != fcntl.F_UNLCK
    )


def _admit(folder: Path, uid: int | None) -> None:
    """By an ACL, because a user who owned the folder could swap what root writes into."""
    if uid is None:
        return
    owner, user, group, mask, others, nobody = 0x01, 0x02, 0x04, 0x10, 0x20, 2**32 - 1
    entries = [
        (owner, 7, nobody),
        (user, 1, uid),
        (group, 0, nobody),
        (mask, 1, nobody),
        (others, 0, nobody),
    ]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
    os.setxattr(folder, "system.posix_acl_access", acl)
