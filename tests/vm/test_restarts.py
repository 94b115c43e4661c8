"""A real reboot and a real power cut. Each costs a boot, so each covers every kind at once."""

import re

from gpunode.units import MIB
from tests.support.waiting import until


def phases(node):
    return {volume["id"]: volume["status"]["phase"] for volume in node.volumes()}


def test_every_kind_is_back_with_its_data_before_the_unit_is_active(node):
    pools = ["btrfs", "ext4", "xfs", "whole", "folder"]
    volumes = {pool: node.create(pool, pool, 256 * MIB) for pool in pools}
    kept = {volume: volume.write("kept", 8 * MIB) for volume in volumes.values()}

    node.guest.reboot()

    mounted = node.guest.run("cat /run/mounts-when-ready").split()
    assert {str(volumes[pool].mount_point) for pool in ["btrfs", "ext4"]} <= set(mounted)
    assert phases(node) == dict.fromkeys(pools, "ready")
    assert {volume: volume.checksum("kept") for volume in kept} == kept
    for pool in ["btrfs", "ext4", "xfs"]:
        volumes[pool].assert_size(256 * MIB)


def test_resizes_cut_short_by_a_power_cut_finish_and_lose_nothing(node):
    guest = node.guest
    btrfs = node.create("btrfs", "btrfs", 512 * MIB)
    ext4_down = node.create("ext4-down", "ext4", 512 * MIB)
    ext4_up = node.create("ext4-up", "ext4", 64 * MIB)
    xfs = node.create("xfs", "xfs", 128 * MIB)
    wanted = {btrfs: 256 * MIB, ext4_down: 256 * MIB, ext4_up: 512 * MIB, xfs: 32 * MIB}

    kept = {volume: volume.write("kept", 8 * MIB) for volume in [ext4_up, xfs]}
    for volume in [btrfs, ext4_down]:
        # The ballast pushes the kept file past the new end, so the shrink has to move it.
        volume.run(f"fallocate --length={wanted[volume]} ballast")
        kept[volume] = volume.write("kept", 96 * MIB)
        volume.run("rm ballast; sync --file-system .")

    def start(verb, volume):
        assert volume.resize(verb, wanted[volume], wait=0).status == 202

    try:
        # Three are held half-way: one by stopping its tool, and two by a frozen filesystem.
        start("shrink", ext4_down)
        until(lambda: guest.attempt("kill -STOP $(pidof resize2fs)").returncode == 0, timeout=300)
        guest.run(f"fsfreeze --freeze {ext4_up.mount_point}; fsfreeze --freeze /srv/xfs")
        start("shrink", xfs)
        start("grow", ext4_up)
        until(lambda: ext4_up.device_size() == wanted[ext4_up])
        assert [phases(node)[name] for name in ["ext4-down", "xfs"]] == ["shrinking"] * 2
        # The fourth is caught as it runs, with one block group moved and another to go.
        start("shrink", btrfs)
        until(lambda: "stage: move data extents" in guest.console.read_text(), timeout=300)
    finally:
        guest.cut_power()
        guest.boot()

    until(lambda: set(phases(node).values()) <= {"ready", "failed"}, timeout=300)
    for finished in ["BTRFS.*resize device", "EXT4.*resized filesystem"]:
        assert re.search(finished, guest.run("dmesg")), "the cut came too late"
    for volume, size in wanted.items():
        volume.assert_size(size)
        assert volume.checksum("kept") == kept[volume]
    assert len(guest.run("losetup --list --noheadings").splitlines()) == 3
    assert guest.run(f"ls {ext4_down.image.parent}/*.img") == str(ext4_down.image)

    guest.run("systemctl stop gpunode")
    try:
        guest.run(f"umount {btrfs.mount_point}; btrfs check {btrfs.image}")
        for volume in [ext4_down, ext4_up]:
            guest.run(f"umount {volume.mount_point}; e2fsck -fn {volume.image}")
    finally:
        guest.run("systemctl start gpunode")
