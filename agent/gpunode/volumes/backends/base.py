"""The interface of a pool kind."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from gpunode.volumes.folder import VolumeFolder
from gpunode.volumes.record import VolumeRecord


class Backend(ABC):
    """One volume's storage. Every method blocks, and can be repeated after a kill at any point."""

    enforced: ClassVar[bool]
    minimum_size: ClassVar[int]
    size_step: ClassVar[int]

    def __init__(self, record: VolumeRecord) -> None:
        self.record = record
        self.folder = VolumeFolder(record)

    @classmethod
    @abstractmethod
    def obstacle(cls, pool_path: Path) -> str | None:
        """Why this kind cannot work there, with the fix; None if it can."""

    @property
    @abstractmethod
    def data_path(self) -> Path:
        """The job's folder."""

    @abstractmethod
    def create(self) -> None:
        """Makes the storage at the spec's size. No job has seen it yet."""

    @abstractmethod
    def attach(self) -> None:
        """Makes `data_path` usable, as after a reboot."""

    @abstractmethod
    def resize(self, size: int) -> None:
        """Reaches `size` from any half-done resize. Raises NoCapacity if it does not fit."""

    @abstractmethod
    def detach(self) -> None:
        """Lets go of the storage so that it can be removed. Raises InUse if something holds it."""

    @abstractmethod
    def used(self, *, exact: bool) -> int:
        """Bytes that the job's data takes. `exact` may cost a sync."""

    @abstractmethod
    def footprint(self, used: int) -> int:
        """Bytes that the volume takes from the pool's filesystem."""

    def make_data_folder(self) -> None:
        self.data_path.mkdir(mode=0o700, exist_ok=True)
        os.chown(self.data_path, self.record.spec.uid, self.record.spec.gid)
        # A shared volume is for its group, whose members must be able to use each other's files.
        self.data_path.chmod(0o2770 if self.record.spec.shared else 0o700)
