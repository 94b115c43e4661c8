"""A plain folder. It needs no privileges, and its size is counted but not enforced."""

from pathlib import Path

from gpunode.errors import InUse, Unavailable
from gpunode.host import mounts, trees
from gpunode.host.files import sync_folder
from gpunode.volumes import rules
from gpunode.volumes.backends.base import Backend


class Directory(Backend):
    enforced = False
    minimum_size = 1
    size_step = 1

    @classmethod
    def obstacle(cls, pool_path: Path) -> str | None:
        return None

    @property
    def data_path(self) -> Path:
        return self.folder.path / "data"

    def create(self) -> None:
        self.make_data_folder()
        sync_folder(self.folder.path)

    def attach(self) -> None:
        if not self.data_path.is_dir():
            raise Unavailable(f"{self.data_path} is missing")

    def resize(self, size: int) -> None:
        if size < self.record.size:
            rules.require_above_use(self.record.id, size, self.used(exact=True))

    def detach(self) -> None:
        if inside := mounts.under(self.folder.path):
            raise InUse(f"{inside[0].target} is a mount inside the volume; unmount it first")

    def used(self, *, exact: bool) -> int:
        return trees.disk_usage(self.data_path)

    def footprint(self, used: int) -> int:
        return used
