"""A volume's folder in its pool. It belongs to the agent; the job's data lies further down.

The folder has the volume's name only while it carries the volume's label. It is made, and
removed, under a name that no id can have.
"""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from gpunode.errors import Conflict, Unavailable
from gpunode.host import programs, trees
from gpunode.host.files import open_folder, sync_folder, write_if_changed
from gpunode.volumes.record import VolumeRecord

_LABEL = "label.json"


class VolumeFolder:
    def __init__(self, record: VolumeRecord) -> None:
        self.path = record.folder
        self._record = record
        self._hidden = self.path.with_name(f".{record.nonce}")
        self._lock: tuple[int, ...] = ()

    def is_ours(self) -> bool:
        label = read_label(self.path)
        return label is not None and label.nonce == self._record.nonce

    def make(self) -> None:
        if self.is_ours():
            return
        if self.path.exists() or self.path.is_symlink():
            raise Conflict(
                f"{self.path} exists and is not this volume's; move it, or use another id"
            )
        self._hidden.mkdir(mode=0o711, exist_ok=True)
        _write_label(self._hidden, self._record)
        self._hidden.rename(self.path)
        sync_folder(self.path.parent)

    def relabel(self, record: VolumeRecord) -> None:
        _write_label(self.path, record)

    def remove(self) -> None:
        if self.is_ours():
            self.path.rename(self._hidden)
        if self._hidden.exists():
            trees.remove(self._hidden)
        sync_folder(self.path.parent)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Our tools inherit this lock, so it also waits for one that outlived a killed agent."""
        if not self.is_ours():
            raise Unavailable(f"{self.path} is missing or has lost its label; is its disk mounted?")
        with open_folder(self.path) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._lock = (lock,)
            try:
                yield
            finally:
                self._lock = ()

    def run(self, tool: str, *arguments: object, deadline: float = 600) -> str:
        return programs.run(tool, *arguments, deadline=deadline, inherit=self._lock)


def read_label(folder: Path) -> VolumeRecord | None:
    try:
        return msgspec.json.decode((folder / _LABEL).read_bytes(), type=VolumeRecord)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return None


def _write_label(folder: Path, record: VolumeRecord) -> None:
    write_if_changed(folder / _LABEL, msgspec.json.encode(record), 0o600)
