"""The program as pip installs it, away from the checkout."""

import json
import os
import shutil
import sys
import zipfile

import pytest

from gpunode.units import MIB
from tests.system.commands import run

pytestmark = pytest.mark.timeout(600)  # pip downloads


@pytest.fixture(scope="module")
def wheel(source, network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run("git", "clone", source, folder / "clone")
    with network.outside():
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./clone", cwd=folder)
    shutil.rmtree(folder / "clone")  # nothing installed may lean on the build's files
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture
def git_url(source):
    return f"git+{source.as_uri()}"


def test_the_wheel_carries_the_native_libraries_and_the_unit(wheel):
    with zipfile.ZipFile(wheel) as archive:
        for name in ["sim-libnvidia-ml.so", "sim-nvidia-smi"]:
            assert archive.read(f"gpunode/_native/{name}").startswith(b"\x7fELF")
        assert any(name.endswith("/systemd/gpunode.service") for name in archive.namelist())
    assert not wheel.name.endswith("-any.whl")


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_an_installed_agent_lists_gpus_and_resizes_a_volume(
    origin, request, network, agents, tmp_path
):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--python", venv]
    requirement = request.getfixturevalue(origin)
    with network.outside():
        run(*pip, "install", "--no-compile", requirement)

    program = venv / "bin/gpunode"
    # The prefix puts the installed program in the place of the checkout's.
    node = agents.start(pools={}, prefix=["sh", "-c", f'exec "{program}" "$@"'])

    def gpunode(*arguments):
        environment = os.environ | {"GPUNODE_ROOT": str(node.root)}
        return json.loads(run(program, *arguments, "--json", cwd=tmp_path, env=environment))

    assert [gpu["health"]["state"] for gpu in gpunode("gpus")["items"]] == ["healthy"] * 8
    for verb, option, amount, size in [
        ("create", "--size", "1GiB", 1024 * MIB),
        ("grow", "--by", "512MiB", 1536 * MIB),
        ("shrink", "--to", "768MiB", 768 * MIB),
    ]:
        status = gpunode("volume", verb, "scratch", option, amount)["status"]
        assert status["size"] == shutil.disk_usage(status["path"]).total == size
