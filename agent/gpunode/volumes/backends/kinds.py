"""The back ends, by the name under which records know them."""

from gpunode.config import PoolConfig
from gpunode.volumes.backends.base import Backend
from gpunode.volumes.backends.btrfs import BtrfsImage
from gpunode.volumes.backends.directory import Directory
from gpunode.volumes.backends.ext4 import Ext4Image
from gpunode.volumes.backends.whole_mount import WholeMount
from gpunode.volumes.backends.xfs_quota import XfsQuota
from gpunode.volumes.record import VolumeRecord

# Best first: a pool gets the first that its settings allow and that works.
BACKENDS: dict[str, type[Backend]] = {
    "xfs-quota": XfsQuota,
    "btrfs-image": BtrfsImage,
    "ext4-image": Ext4Image,
    "directory": Directory,
    "mount": WholeMount,
}


def candidates(config: PoolConfig) -> list[str]:
    return [
        name
        for name, backend in BACKENDS.items()
        if (backend.kind == config.kind if config.kind else not backend.takes_whole_pool)
        and config.filesystem in (None, backend.filesystem)
    ]


def backend_of(record: VolumeRecord) -> Backend:
    return BACKENDS[record.backend](record)
