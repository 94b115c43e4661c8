"""What the store keeps about a volume: the wish, and how far the disk has followed it."""

from pathlib import Path

from msgspec import Struct

from gpunode.volumes.models import Failure, VolumeSpec


class VolumeRecord(Struct, frozen=True, kw_only=True):
    id: str
    nonce: str  # tells this volume's folder from an earlier or foreign one of the same name
    backend: str  # these three outlive a change of the pool's settings
    pool_path: str
    size_step: int
    generation: int = 1
    spec: VolumeSpec
    first_spec: VolumeSpec  # a late retry of the creating PUT is no conflict
    size: int = 0  # the size last confirmed on disk; 0 until the volume is made
    claims: list[str] = []
    deleting: bool = False
    error: Failure | None = None

    @property
    def reserved(self) -> int:
        """Growth counts from the moment it is granted, and a shrink only once it is done."""
        return max(self.spec.size, self.size)

    @property
    def step(self) -> str | None:
        """What is left to do on disk."""
        if self.deleting:
            return "delete"
        if self.size == 0:
            return "create"
        if self.size != self.spec.size:
            return "grow" if self.size < self.spec.size else "shrink"
        return None

    @property
    def folder(self) -> Path:
        return Path(self.pool_path, self.id)
