"""A minimal Debian tree, built once and kept outside the checkout."""

import fcntl
import hashlib
import os
import shutil
import sys
from pathlib import Path

from tests.system.commands import run

SUITE = os.environ.get("DEBIAN_SUITE", "bookworm")


def tree(*packages):
    """Needs the network the first time. Nothing may write to the result."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpunode-tests"
    cache.mkdir(parents=True, exist_ok=True)
    include = ",".join(sorted(packages))
    finished = cache / f"{SUITE}-{hashlib.sha256(include.encode()).hexdigest()[:12]}"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            partial = finished.with_suffix(".partial")
            if partial.exists():
                shutil.rmtree(partial)
            # In a mount table of its own, so that an interrupted run leaves nothing mounted.
            debootstrap = ["unshare", "--mount", "debootstrap", "--variant=minbase"]
            run(*debootstrap, f"--include={include}", SUITE, partial)
            shutil.rmtree(partial / "var/cache/apt")
            partial.rename(finished)
    return finished


def download_wheels(tree, checkout, extras=""):
    """What `make install` needs in `tree`, whose Python may not run on this machine's libc."""
    version = (tree / "usr/bin/python3").readlink().name.removeprefix("python")
    pip = [sys.executable, "-m", "pip", "download", "--dest", checkout / "build/wheels"]
    run(
        *pip, "--python-version", version, "--only-binary=:all:", f"{checkout}{extras}", "hatchling"
    )
