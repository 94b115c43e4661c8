"""The back end for each kind of pool."""

from gpunode.volumes.backends.base import Backend
from gpunode.volumes.backends.directory import Directory
from gpunode.volumes.backends.image import BtrfsImage
from gpunode.volumes.record import VolumeRecord

# Best first: a pool that names no kind gets the first that works.
BACKENDS: dict[str, type[Backend]] = {"image": BtrfsImage, "directory": Directory}


def backend_of(record: VolumeRecord) -> Backend:
    return BACKENDS[record.kind](record)
