"""Each step that brings a volume's disk to its record. They block, and can be repeated."""

from pathlib import Path

from gpunode.errors import Unavailable, Unsupported
from gpunode.host import mounts
from gpunode.host.holders import holders
from gpunode.volumes.backends.base import Backend
from gpunode.volumes.backends.kinds import backend_of
from gpunode.volumes.record import VolumeRecord


def create(record: VolumeRecord) -> None:
    backend = _on_its_disk(record)
    # Its last probe may be old, and this filesystem must not be shared with anything.
    if backend.takes_whole_pool and (obstacle := backend.obstacle(Path(record.pool_path))):
        raise Unsupported(obstacle)
    backend.folder.make()
    with backend.folder.held():
        backend.create()


def attach(record: VolumeRecord) -> None:
    backend = _on_its_disk(record)
    with backend.folder.held():
        backend.attach()


def label(record: VolumeRecord) -> None:
    backend_of(record).folder.relabel()


def resize(record: VolumeRecord) -> None:
    backend = _on_its_disk(record)
    with backend.folder.held():
        backend.resize(record.spec.size)


def users(record: VolumeRecord) -> list[str]:
    """Raises if the disk would not let it be deleted, before that wish is recorded."""
    backend = _on_its_disk(record)
    if mounts.is_read_only(Path(record.pool_path)):
        raise Unavailable(f"the disk of pool {record.spec.pool} is read-only")
    return holders(backend.data_path)


def delete(record: VolumeRecord) -> None:
    backend = _on_its_disk(record)
    if backend.folder.is_ours():
        with backend.folder.held():
            backend.detach()
    backend.folder.remove()


def _on_its_disk(record: VolumeRecord) -> Backend:
    backend = backend_of(record)
    if not backend.is_present(Path(record.pool_path)):
        raise Unavailable(
            f"the disk of pool {record.spec.pool} is not mounted at {record.pool_path}"
        )
    return backend
