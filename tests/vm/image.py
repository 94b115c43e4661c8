"""The guest's root disk: Debian, `make install`, and what is in files/."""

import shutil
import sys
from pathlib import Path

from tests.system import debian
from tests.system.commands import run

PACKAGES = [
    *["linux-image-cloud-amd64", "systemd", "systemd-sysv", "udev"],  # to boot
    *["gcc", "libc6-dev", "make", "python3-venv"],  # to install
    *["btrfs-progs", "e2fsprogs", "xfsprogs"],  # for the pools
    "curl",  # starts far sooner under emulation than the CLI does
]
_FILES = Path(__file__).with_name("files")
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}


def build(source, network, disk):
    """Returns the kernel and the initrd that boot `disk`."""
    root = disk.with_name("root")
    checkout = root / "usr/src/gpunode"

    def inside(*command):
        run("chroot", root, *command, env=_ENVIRONMENT)

    try:
        with network.outside():
            tree = debian.tree(*PACKAGES)
            run("cp", "--archive", tree, root)
            run("git", "clone", source, checkout)
            pip = [sys.executable, "-m", "pip", "--python", tree / "usr/bin/python3"]
            run(*pip, "download", "--dest", checkout / "build/wheels", checkout, "hatchling")
        # In a chroot, which is many times quicker than the emulated guest.
        inside("make", "-C", "/usr/src/gpunode", "install")
        run("cp", "--recursive", "--no-target-directory", _FILES, root)
        inside("useradd", "--uid=1000", "job")
        inside("systemctl", "enable", "gpunode", "serve-commands")
        run("mke2fs", "-q", "-t", "ext4", "-d", root, disk, "8G")
    finally:
        shutil.rmtree(root, ignore_errors=True)
    return tree / "vmlinuz", tree / "initrd.img"
