"""One preallocated btrfs image to a volume, mounted through a loop device."""

import errno
import os
from contextlib import suppress
from pathlib import Path

from gpunode.errors import InUse, NoCapacity, Unavailable
from gpunode.host import mounts, programs
from gpunode.host.files import read_attribute, sync_folder
from gpunode.host.programs import ProgramFailed
from gpunode.units import GIB, MIB, format_size
from gpunode.volumes.backends.base import Backend

_PACKAGES = {"mkfs.btrfs": "btrfs-progs", "btrfs": "btrfs-progs", "losetup": "util-linux"}
# Discard would punch holes in the image, and copy-on-write makes overwrites need free space.
_MOUNT_OPTIONS = "nosuid,nodev,noatime,nodiscard,nodatacow"
# Mixed block groups waste less and shrink further, but mkfs.btrfs advises them only below this.
_MIXED_BELOW = 5 * GIB
_RESIZE_DEADLINE = 24 * 3600  # a shrink moves data


class BtrfsImage(Backend):
    enforced = True
    minimum_size = 256 * MIB  # btrfs refuses any resize to less
    size_step = MIB

    @classmethod
    def obstacle(cls, pool_path: Path) -> str | None:
        if os.geteuid() != 0:
            return 'loop mounts need root; run as root, or use kind = "directory"'
        for tool, package in _PACKAGES.items():
            if programs.find(tool) is None:
                return f"{tool} is not installed; install the package {package}"
        try:
            programs.run("losetup", "--find")
            if "btrfs" not in (read_attribute(Path("/proc/filesystems")) or "").split():
                programs.run("modprobe", "btrfs")
        except ProgramFailed as error:
            return f'it needs loop devices and btrfs ({error}); or use kind = "directory"'
        return None

    @property
    def data_path(self) -> Path:
        # One level down, so that while nothing is mounted a job finds no folder to fill.
        return self._mount_point / "data"

    def create(self) -> None:
        size = self.record.spec.size
        self.detach()
        self._image.unlink(missing_ok=True)
        self._image.touch(mode=0o600)
        self._allocate(size)
        mixed = ["--mixed"] if size < _MIXED_BELOW else []
        self.folder.run("mkfs.btrfs", "-qK", "-m", "single", "-d", "single", *mixed, self._image)
        self._mount_point.mkdir(mode=0o700, exist_ok=True)
        self.attach()
        self.make_data_folder()
        self._sync()
        sync_folder(self.folder.path)

    def attach(self) -> None:
        if self._mount_point.is_mount():
            return
        device = self.folder.run("losetup", "--find", "--show", "--nooverlap", self._image).strip()
        try:
            # Without direct I/O the data is cached twice. Not every filesystem offers it.
            with suppress(ProgramFailed):
                self.folder.run("losetup", "--direct-io=on", device)
            self.folder.run("mount", "-t", "btrfs", "-o", _MOUNT_OPTIONS, device, self._mount_point)
        except ProgramFailed:
            self.folder.run("losetup", "--detach", device)
            raise

    def resize(self, size: int) -> None:
        self.attach()
        device = self._mounted_device()
        # The image is never smaller than its filesystem: it grows first and shrinks last.
        if self._image.stat().st_size <= size:
            self._allocate(size)
            self.folder.run("losetup", "--set-capacity", device)
        self._resize_filesystem(size)
        if self._image.stat().st_size > size:
            self._sync()
            os.truncate(self._image, size)
            self.folder.run("losetup", "--set-capacity", device)

    def detach(self) -> None:
        if self._mount_point.is_mount():
            try:
                self.folder.run("umount", self._mount_point)
            except ProgramFailed as error:
                if "busy" in error.detail:
                    raise InUse(f"a process or a mount is using {self.data_path}") from error
                raise
        for device in self._loop_devices():
            if _is_mounted_elsewhere(device):
                self.attach()
                raise InUse(f"{self.data_path} is still mounted elsewhere, as in a container")
            self.folder.run("losetup", "--detach", device)

    def used(self, *, exact: bool) -> int:
        if exact:
            self._sync()
        status = os.statvfs(self.data_path)
        return (status.f_blocks - status.f_bfree) * status.f_frsize

    def footprint(self, used: int) -> int:
        return self._image.stat().st_blocks * 512

    @property
    def _image(self) -> Path:
        return self.folder.path / "disk.img"

    @property
    def _mount_point(self) -> Path:
        return self.folder.path / "mnt"

    def _allocate(self, size: int) -> None:
        """A sparse image would accept writes that a full disk then loses."""
        with self._image.open("r+b") as image:
            before, disk = os.fstat(image.fileno()), os.fstatvfs(image.fileno())
            try:
                # Checked first, since a failed allocation fills the disk for everyone meanwhile.
                if size - before.st_blocks * 512 > disk.f_bavail * disk.f_frsize:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                os.posix_fallocate(image.fileno(), 0, size)
            except OSError as error:
                image.truncate(before.st_size)
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise NoCapacity(
                        f"the disk under {self.record.pool_path} has no room "
                        f"for an image of {format_size(size)}",
                        wanted=size,
                    ) from error
                raise
            os.fsync(image.fileno())

    def _resize_filesystem(self, size: int) -> None:
        try:
            self.folder.run(
                "btrfs", "filesystem", "resize", size, self._mount_point, deadline=_RESIZE_DEADLINE
            )
        except ProgramFailed as error:
            if os.strerror(errno.ENOSPC) in error.detail:
                raise NoCapacity(
                    f"btrfs refused to shrink to {format_size(size)}, as it needs slack "
                    "to move data; try a larger size",
                    wanted=size,
                ) from error
            raise

    def _sync(self) -> None:
        programs.run("btrfs", "filesystem", "sync", self._mount_point, deadline=_RESIZE_DEADLINE)

    def _mounted_device(self) -> str:
        if (mount := mounts.at(self._mount_point)) is None:
            raise Unavailable(f"{self._mount_point} is not mounted")
        return mount.source

    def _loop_devices(self) -> list[str]:
        if not self._image.exists():
            return []
        return self.folder.run("losetup", "-nO", "NAME", "--associated", self._image).split()


def _is_mounted_elsewhere(device: str) -> bool:
    """The kernel refuses an exclusive open while any namespace has the device mounted."""
    try:
        os.close(os.open(device, os.O_RDONLY | os.O_EXCL))
    except OSError as error:
        if error.errno == errno.EBUSY:
            return True
        raise
    return False
