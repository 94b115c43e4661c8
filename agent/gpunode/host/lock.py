"""One agent to a root."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager

from gpunode.errors import Conflict
from gpunode.layout import Layout


@contextmanager
def own_root(layout: Layout) -> Iterator[None]:
    """Makes the state and run folders and holds their lock, which ends with the process."""
    for folder in (layout.state, layout.run):
        folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(layout.lock, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(descriptor, 10).decode(errors="replace").strip()
            raise Conflict(
                f"another agent (pid {holder}) already runs on {layout.state}; "
                "stop it, or give this one another --root"
            ) from None
        # Overwritten in place, so that it needs no new block on a full disk.
        os.pwrite(descriptor, f"{os.getpid():<10}".encode(), 0)
        yield
    finally:
        os.close(descriptor)
