"""Volumes on real loop devices and btrfs."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from gpunode.units import GIB, MIB
from tests.support import disks
from tests.support.waiting import until
from tests.system.commands import run

CAPACITY = 8 * GIB
POOLS = {"default": {"kind": "image", "filesystem": "btrfs", "capacity": CAPACITY}}
VOLUME = "/v1/volumes/scratch"


@pytest.fixture
def node(agents):
    return agents.start("none", pools=POOLS)


def create(node, size):
    """Returns the job's folder."""
    answer = node.admin.put(f"{VOLUME}?wait=50", {"size": size})
    assert answer.status == 201, answer
    return Path(answer.json["status"]["path"])


def resize(node, verb, size):
    answer = node.admin.post(f"{VOLUME}/{verb}?wait=50", {"to": size})
    assert answer.status == 200, answer


def image(node):
    (found,) = node.layout.default_pool.rglob("*.img")
    return found


def free(node):
    return node.read("/v1/pools")["items"][0]["free"]


def used(node):
    """btrfs counts new data once it commits, which it does by itself only every 30 seconds."""
    run("sync", "--file-system", node.read(VOLUME)["status"]["path"])
    return node.read(VOLUME)["status"]["used"]


def assert_size(node, size):
    """Every layer agrees, from the record down to the blocks on the disk."""
    volume = node.read(VOLUME)
    (device,) = disks.loop_devices(node.root)
    assert volume["status"]["phase"] == "ready"
    assert volume["spec"]["size"] == volume["status"]["size"] == size
    assert free(node) == CAPACITY - size
    assert shutil.disk_usage(volume["status"]["path"]).total == size
    assert int(run("blockdev", "--getsize64", device)) == size
    assert image(node).stat().st_size == size
    assert image(node).stat().st_blocks * 512 >= size


def test_the_default_pool_enforces_sizes_when_run_as_root(agents):
    node = agents.start("none", pools={})
    (pool,) = node.read("/v1/pools")["items"]
    assert (pool["name"], pool["kind"], pool["enforced"]) == ("default", "image", True)
    assert "RESIZE_VOLUME" in node.read("/v1/node")["capabilities"]


def test_a_write_past_the_size_fails_until_the_volume_grows(node):
    data = create(node, 256 * MIB)
    with pytest.raises(OSError, match="No space left"):
        disks.write(data / "large", 257 * MIB)
    assert (data / "large").stat().st_size > 200 * MIB

    resize(node, "grow", 512 * MIB)
    disks.write(data / "large", 257 * MIB)
    until(lambda: used(node) >= 257 * MIB)


def test_growing_and_shrinking_under_a_writer_keep_every_checksum(node):
    data = create(node, 512 * MIB)
    with disks.Writer(data) as writer:
        writer.wait_for_round()
        resize(node, "grow", 1536 * MIB)
        assert_size(node, 1536 * MIB)

        # The ballast pushes the kept file past the new end, so the shrink has to move it.
        run("fallocate", "--length", 900 * MIB, data / "ballast")
        kept = disks.write(data / "kept", 64 * MIB)
        (data / "ballast").unlink()
        writer.wait_for_round()
        resize(node, "shrink", 768 * MIB)
        assert_size(node, 768 * MIB)
        writer.wait_for_round()

    assert disks.checksum(data / "kept") == kept
    node.stop()
    disks.release(node.root)
    run("btrfs", "check", image(node))


def test_a_volume_too_large_for_mixed_block_groups_resizes_too(node):
    data = create(node, 5 * GIB)
    kept = disks.write(data / "kept", 16 * MIB)
    for verb, size in [("grow", 6 * GIB), ("shrink", 3 * GIB)]:
        resize(node, verb, size)
        assert_size(node, size)
    assert disks.checksum(data / "kept") == kept


def test_what_a_shrink_frees_can_go_to_another_volume(agents):
    node = agents.start("none", pools={"default": {"kind": "image", "capacity": GIB}})
    create(node, GIB)
    assert node.admin.put("/v1/volumes/other", {"size": 512 * MIB}).problem == (409, "no_capacity")
    resize(node, "shrink", 512 * MIB)
    assert node.admin.put("/v1/volumes/other", {"size": 512 * MIB}).status == 201


@pytest.fixture
def too_tight(node):
    """A size above what a 1 GiB volume holds, but with no slack for btrfs to work in."""
    disks.write(create(node, GIB) / "kept", 316 * MIB)
    until(lambda: used(node) >= 316 * MIB)
    return used(node) + 4 * MIB


def test_a_shrink_that_btrfs_refuses_changes_nothing(node, too_tight):
    kept = Path(node.read(VOLUME)["status"]["path"], "kept")
    before = disks.checksum(kept)
    answer = node.admin.post(f"{VOLUME}/shrink?wait=50", {"to": too_tight})
    assert answer.problem == (409, "no_capacity")
    assert "btrfs refused" in answer.json["detail"]
    assert_size(node, GIB)
    assert disks.checksum(kept) == before


def test_a_refusal_after_a_202_shows_in_the_status(node, too_tight):
    answer = node.admin.post(f"{VOLUME}/shrink?wait=0", {"to": too_tight})
    assert (answer.status, answer.json["status"]["phase"]) == (202, "shrinking")
    assert free(node) == CAPACITY - GIB  # nothing is freed on a promise

    error = until(lambda: node.read(VOLUME)["status"]["error"], timeout=50)
    assert (error["step"], error["code"]) == ("shrink", "no_capacity")
    assert_size(node, GIB)

    resize(node, "grow", GIB + MIB)
    assert node.read(VOLUME)["status"]["error"] is None


def test_a_size_is_rounded_up_once(node):
    create(node, 300 * MIB + 1)
    assert node.admin.put(VOLUME, {"size": 300 * MIB + 1}).status == 200
    assert_size(node, 301 * MIB)
    for _ in range(2):
        resize(node, "grow", 400 * MIB + 1)
        assert_size(node, 401 * MIB)


def test_a_size_below_the_minimum_is_refused(node):
    refused = node.admin.put(VOLUME, {"size": 255 * MIB})
    assert refused.problem == (400, "invalid")
    assert refused.json["minimum"] == 256 * MIB
    assert os.listdir(node.layout.default_pool) == [".gpunode-pool"]

    create(node, 300 * MIB)
    assert node.admin.post(f"{VOLUME}/shrink", {"to": 255 * MIB}).problem == (400, "invalid")
    assert_size(node, 300 * MIB)


def test_the_image_stays_fully_allocated_when_files_are_deleted(node):
    data = create(node, 512 * MIB)
    disks.write(data / "brief", 200 * MIB)
    (data / "brief").unlink()
    run("sync", "--file-system", data)
    assert_size(node, 512 * MIB)
    # By default btrfs discards minutes later, which no test can wait for.
    assert "discard=async" not in run("findmnt", "--output=OPTIONS", data.parent)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_job_keeps_writing_while_the_agent_restarts(node, how):
    data = create(node, 256 * MIB)
    with disks.Writer(data) as writer:
        node.stop(how)
        assert disks.mounts(node.root) == [data.parent]
        writer.wait_for_round()
        node.start()
        resize(node, "grow", 512 * MIB)
        writer.wait_for_round()
    assert disks.mounts(node.root) == [data.parent]
    assert_size(node, 512 * MIB)


def test_data_is_mounted_again_after_a_reboot(node):
    data = create(node, 256 * MIB)
    kept = disks.write(data / "kept", 8 * MIB)
    node.stop()
    assert data.parent.is_mount()
    disks.release(node.root)
    assert not data.exists()

    node.start()
    assert disks.checksum(data / "kept") == kept
    assert_size(node, 256 * MIB)


def test_deleting_leaves_no_mount_loop_device_or_file(node):
    create(node, 256 * MIB)
    assert_size(node, 256 * MIB)
    assert node.admin.delete(VOLUME).status == 204
    assert disks.mounts(node.root) == []
    until(lambda: disks.loop_devices(node.root) == [])
    assert os.listdir(node.layout.default_pool) == [".gpunode-pool"]
    assert free(node) == CAPACITY


def test_a_volume_with_an_open_file_is_not_deleted(node):
    data = create(node, 256 * MIB)
    with (data / "open").open("w"):
        assert node.admin.delete(VOLUME).problem == (409, "in_use")
    assert (data / "open").exists()
    assert_size(node, 256 * MIB)
    assert node.admin.delete(VOLUME).status == 204


def test_a_volume_that_a_container_has_mounted_is_not_deleted(node):
    data = create(node, 256 * MIB)
    kept = disks.write(data / "kept", MIB)
    # Like a container, it has a copy of the mount, so that the agent's own unmount succeeds.
    container = ["unshare", "--mount", "sh", "-c", "echo started; read line"]
    with subprocess.Popen(container, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"started\n"
        assert node.admin.delete(VOLUME).problem == (409, "in_use")
    assert disks.checksum(data / "kept") == kept
    assert node.admin.delete(VOLUME).status == 204


def test_a_missing_tool_is_named_with_its_package(agents):
    tool = shutil.which("mkfs.btrfs", path="/usr/sbin:/usr/bin:/sbin")
    hide = f'mount --bind {os.devnull} {tool} && exec "$@"'
    node = agents.start("none", pools=POOLS, prefix=["unshare", "--mount", "sh", "-c", hide, "sh"])

    line = "mkfs.btrfs is not installed; install the package btrfs-progs"
    assert node.conditions()["pool_unusable"] == f"pool default: {line}"
    assert "RESIZE_VOLUME" not in node.read("/v1/node")["capabilities"]
    assert until(lambda: node.log_file.read_text().count(line)) == 1

    result = node.cli("volume", "create", "scratch", "--size", "1GiB")
    assert result.returncode == 1
    (complaint,) = result.stderr.splitlines()
    assert line in complaint
