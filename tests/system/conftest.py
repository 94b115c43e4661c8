import os
import shutil

import pytest

from tests.support import disks, netns
from tests.support.agent import REPOSITORY, Agents
from tests.system.commands import run


@pytest.fixture(scope="session", autouse=True)
def network():
    if os.geteuid() != 0:
        pytest.exit("these tests mount loop devices and boot systemd; run them as root", 1)
    return netns.isolate()


@pytest.fixture
def agents(tmp_path):
    """Agents leave their volumes mounted, so in this tier the disks are cleaned up after them."""
    try:
        with Agents(tmp_path) as made:
            yield made
    finally:
        disks.clean_up(tmp_path)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The working tree as a fresh clone would have it: committed, and with nothing built."""
    folder = tmp_path_factory.mktemp("source")
    listing = run(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY
    )
    for name in listing.split("\0"):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message", "The working tree")
    return folder
