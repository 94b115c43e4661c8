"""Each step that brings a volume's disk to its record. They block, and can be repeated."""

from msgspec.structs import replace

from gpunode.volumes.backends.kinds import backend_of
from gpunode.volumes.record import VolumeRecord


def create(record: VolumeRecord) -> None:
    backend = backend_of(record)
    backend.folder.make()
    with backend.folder.held():
        backend.create()
        backend.folder.relabel(replace(record, size=record.spec.size))


def attach(record: VolumeRecord) -> None:
    backend = backend_of(record)
    with backend.folder.held():
        backend.attach()


def resize(record: VolumeRecord) -> None:
    backend = backend_of(record)
    with backend.folder.held():
        backend.resize(record.spec.size)
        backend.folder.relabel(replace(record, size=record.spec.size))


def delete(record: VolumeRecord) -> None:
    backend = backend_of(record)
    if backend.folder.is_ours():
        with backend.folder.held():
            backend.detach()
    backend.folder.remove()
