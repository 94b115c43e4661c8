import pytest

from gpunode.units import GIB
from tests.system.conftest import network, source  # noqa: F401
from tests.vm import image
from tests.vm.guest import Guest
from tests.vm.node import Node


@pytest.fixture(scope="session")
def guest(source, network, tmp_path_factory):  # noqa: F811
    """One for every test, because a boot is slow. files/etc/fstab says what its disks are for."""
    folder = tmp_path_factory.mktemp("guest")
    disks = [folder / f"vd{letter}.img" for letter in "abcd"]
    try:
        for disk in disks[1:]:
            with disk.open("wb") as file:
                file.truncate(GIB)
        kernel, initrd = image.build(source, network, disks[0])
        with Guest(kernel, initrd, disks, folder / "console.log") as guest:
            guest.run("systemctl is-active gpunode || ! journalctl --unit=gpunode")
            yield guest
    finally:
        for disk in disks:
            disk.unlink(missing_ok=True)  # pytest keeps the folders of its last runs


@pytest.fixture
def node(guest):
    """With no volumes."""
    node = Node(guest)
    yield node
    print(guest.run("journalctl --unit=gpunode --output=cat --lines=30"))  # shown on a failure
    node.delete_volumes()
