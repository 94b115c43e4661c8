"""The driver volume, assembled from this machine's own driver."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.gpu import smi


@pytest.fixture
def volume(agent):
    return Path(agent.read("/v1/driver")["host_path"])


def test_it_is_for_the_loaded_version(agent, driver_version):
    assert agent.read("/v1/driver")["version"] == driver_version


@pytest.mark.parametrize("library", ["libnvidia-ml.so", "libcuda.so"])
def test_soname_leads_to_the_loaded_version(volume, driver_version, library):
    found = (volume / "lib64" / f"{library}.1").resolve(strict=True)
    assert found == volume / "lib64" / f"{library}.{driver_version}"


def test_its_nvidia_smi_runs_on_its_nvml(volume):
    done = subprocess.run(
        [volume / "bin/nvidia-smi", "-L"],
        env=os.environ | {"LD_LIBRARY_PATH": str(volume / "lib64"), "LD_DEBUG": "libs"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.stdout == smi.run("-L")
    # The loader would fall back to the host's library without a word.
    assert f"calling init: {volume}/lib64/libnvidia-ml.so" in done.stderr
