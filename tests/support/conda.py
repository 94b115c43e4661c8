"""Programs that Debian does not package, from conda-forge."""

import fcntl
import re
import shutil
import subprocess

from tests.support.agent import REPOSITORY


def programs(network, *packages):
    """The bin folder of an environment with `packages`, which is made once and kept in build/."""
    prefix = REPOSITORY / "build/conda" / re.sub(r"[^\w.]+", "-", "+".join(sorted(packages)))
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_name(f"{prefix.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            assert shutil.which("micromamba"), (
                f"micromamba is needed to install {', '.join(packages)}; see https://mamba.readthedocs.io"
            )
            shutil.rmtree(prefix, ignore_errors=True)
            create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix]
            with network.outside():
                subprocess.run([*create, "--channel", "conda-forge", *packages], check=True)
            (prefix / "complete").touch()
    return prefix / "bin"
