"""Retakes docs/status.png: `python -m tests.screenshot`, as root. The charts fill for 3 minutes."""

import os
import random
import signal
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gpunode.sim import faults
from gpunode.units import GIB, MIB
from tests.daemon.test_share_time import Job
from tests.support import netns
from tests.support.agent import REPOSITORY, Agents
from tests.support.browser import chromium, enter_token
from tests.support.waiting import until

SHARES = {
    "train-llm": {"request": 1, "count": 4},
    "serve": {"gpu": 4, "request": 0.4, "limit": 0.5, "memory": "30G"},
    "embed": {"gpu": 4, "request": 0.3, "limit": 0.3, "memory": "16G"},
    "notebook": {"gpu": 6, "request": 0.35, "limit": 0.4, "memory": "24G"},
    "ci": {"gpu": 6, "request": 0.2, "limit": 0.2, "memory": "8G"},
}
VOLUMES = {"checkpoints": (400, 370), "datasets": (500, 210), "scratch": (200, 36)}  # MiB


def put(node, path, body):
    answer = node.admin.put(path, body)
    assert answer.status < 300, answer
    return answer.json


@contextmanager
def busy_node(folder):
    pools = {"nvme": {"kind": "directory", "path": folder / "nvme", "capacity": "8GiB"}}
    (folder / "nvme").mkdir()
    with Agents(folder) as agents, ExitStack() as jobs:
        node = agents.start(
            pools=pools, gpus={"interval": 1}, volumes={"interval": 1}, buffers={"allow_root": True}
        )
        for name, spec in SHARES.items():
            job = Job(put(node, f"/v1/shares/{name}", spec)["status"]["env"])
            jobs.enter_context(job.process)
            jobs.callback(job.process.kill)
        for name, (size, used) in VOLUMES.items():
            path = put(node, f"/v1/volumes/{name}", {"size": size * MIB})["status"]["path"]
            with Path(path, "data").open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, used * MIB)
        faults.xid(node.sim, 5, 119)
        put(node, f"/v1/gpus/{node.gpus()[7]['uuid']}/cordon", {"reason": "Kept for a burn-in"})
        yield node


def vary_load(node, seconds):
    for step in range(seconds // 3):
        is_saving = step % 18 in (9, 10)
        for index in (1, 2, 3):
            percent = random.randint(5, 20) if is_saving else random.randint(86, 99)
            faults.load(node.sim, index, percent, min(30 + 4 * step, 71 + is_saving * 5) * GIB)
        faults.load(node.sim, 0, 0, min(30 + 4 * step, 73) * GIB)
        faults.load(node.sim, 4, 0, (34 + step % 12 // 2) * GIB)
        faults.load(node.sim, 6, 0, (6 if step < 35 else 22) * GIB)
        time.sleep(3)


@contextmanager
def transfer_in_progress(node, source):
    """A real stage-in, whose process is stopped part of the way."""
    source.mkdir()
    (source / "0").write_bytes(os.urandom(8 * MIB))
    for number in range(1, 256):
        (source / str(number)).hardlink_to(source / "0")
    others = set(node.children())
    copies = [{"source": str(source), "destination": "in"}]
    put(node, "/v1/buffers/job-4711", {"uid": 0, "gid": 0, "size": "3G", "stage_in": copies})
    path = "/v1/buffers/job-4711"
    until(lambda: (node.read(path)["status"]["progress"] or {}).get("total_files"))
    with ExitStack() as stopped:
        for pid in set(node.children()) - others:
            os.kill(pid, signal.SIGSTOP)
            stopped.callback(os.kill, pid, signal.SIGKILL)
        yield


def main():
    netns.isolate()
    with tempfile.TemporaryDirectory() as folder, busy_node(Path(folder)) as node, chromium() as b:
        page = b.new_page(viewport={"width": 1360, "height": 970})
        page.goto(node.url)
        enter_token(page, node.token("reader"))
        vary_load(node, seconds=180)
        with transfer_in_progress(node, Path(folder, "source")):
            page.locator("#buffers .stack:not(.unknown)").wait_for()
            page.screenshot(path=REPOSITORY / "docs/status.png")


if __name__ == "__main__":
    main()
