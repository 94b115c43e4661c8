"""Stage-in through an agent, beside `cp -a` and tuned rclone.

Each contender makes a new ext4 volume through the API, fills it and syncs it, and all of that is
timed. They take turns, in an order that rotates. A transfer runs at a low priority and its peers
do not, so other load on the machine counts against it.
"""

import mmap
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

from gpunode.host.files import sync_filesystem
from gpunode.units import GIB, KIB, MIB
from tests.bench.figure import Figure
from tests.bench.subjects.memory import family, pss_bytes
from tests.support import conda, disks, netns
from tests.support.agent import Agents
from tests.support.seaweed import Seaweed
from tests.support.transfers import open_folder, transfers_of
from tests.support.waiting import until
from tests.system.commands import run
from tests.system.volumes import VOLUME, create

ROUNDS = 5
BUFFER, SIZE, UID = "/v1/buffers/job", 3 * GIB, 54321
RCLONE_LOCAL = "--transfers=8 --inplace --ignore-checksum"
RCLONE_S3 = "--transfers=16 --s3-no-head-object --ignore-checksum --use-server-modtime"


def figures(_):
    network = netns.isolate()
    rclone = conda.programs(network, "rclone") / "rclone"
    with open_folder() as folder, Agents(folder) as agents:  # where the job's user can reach
        pools = {"default": {"kind": "image", "filesystem": "ext4"}}
        bench = Bench(agents.start(base={}, pools=pools), rclone)
        small = make_tree(folder / "small", 20_000, 4 * KIB, 110 * KIB)
        large = make_tree(folder / "large", 4, 512 * MIB, 512 * MIB)
        yield from bench.local("20,000 files of 4 to 110 KiB", small, at_least=1.3)
        yield from bench.local("4 files of 512 MiB", large, at_least=0.95)
        yield from bench.latency(small)
        yield from bench.memory(folder)
        few = make_tree(folder / "few", 5000, 4 * KIB, 110 * KIB)
        with Seaweed(network, folder / "s3") as server:
            yield from bench.s3("5,000 objects of 4 to 110 KiB", few, server)
            yield from bench.s3("4 objects of 512 MiB", large, server)


class Bench:
    def __init__(self, node, rclone):
        self.node, self.api, self.rclone = node, node.admin, rclone

    def local(self, name, source, **target):
        rclone = [self.rclone, "copy", "--config=", *RCLONE_LOCAL.split(), source]
        peers = {"`cp -a`": (["cp", "-a", f"{source}/."], target), "rclone": (rclone, {})}
        yield from self.race(f"Staging in {name}", source, source, peers)

    def s3(self, name, source, server):
        lab = {"endpoint": server.url, "users": ["*"], "credentials_file": server.credentials_file}
        self.node.reload(buffers={"s3": {"lab": lab}})
        remote, env = f"lab:data/{source.name}", server.rclone_env()
        run(self.rclone, "copy", "--transfers=16", "--s3-disable-checksum", source, remote, env=env)
        sync_filesystem(source)
        peers = {"rclone": ([self.rclone, "copy", *RCLONE_S3.split(), remote], {"at_least": 1})}
        url = f"s3://lab/data/{source.name}"
        yield from self.race(f"From S3, {name}", url, source, peers, env)

    def race(self, name, source, original, peers, env=None):
        wanted = sizes(original)
        turns = ["ours", *peers]
        speeds = {turn: [] for turn in turns}
        for _ in range(ROUNDS):
            for turn in turns:
                warm_memory()
                began = time.perf_counter()
                data = self.stage(source) if turn == "ours" else self.fill(peers[turn][0], env)
                speeds[turn].append(sum(wanted.values()) / MIB / (time.perf_counter() - began))
                assert sizes(data) == wanted
                self.clear()
            turns = [*turns[1:], turns[0]]
        for peer, (_, target) in peers.items():
            ours, theirs = speeds["ours"], speeds[peer]
            yield Figure(name, median(ours), "MiB/s", peer=(peer, median(theirs)))
            ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
            yield Figure(f"The ratio of the two (median of {ROUNDS})", ratio, "times", **target)

    def latency(self, source):
        idle, busy = [], []
        for _ in range(2):
            idle += [self.request_ms() for _ in range(150)]
            busy += self.while_staging(source, lambda _: self.request_ms())
        peer = ("idle", median(idle))
        yield Figure("`GET /v1/gpus` during a transfer", median(busy), "ms", peer=peer)
        yield Figure("The ratio of the two", median(busy) / median(idle), "times", at_most=2)

    def memory(self, folder):
        few, many = (
            max(self.while_staging(make_tree(folder / str(count), count, 0, 0), pss_mib))
            for count in (10_000, 100_000)
        )
        name = "A transfer's peak PSS, workers included, with 100,000 files"
        yield Figure(name, many, "MiB", peer=("with 10,000", few))
        yield Figure("The ratio of the two", many / few, "times", at_most=1.1)

    def while_staging(self, source, sample):
        samples = []
        with ThreadPoolExecutor(1) as executor:
            staging = executor.submit(self.stage, source)
            [pid] = until(lambda: transfers_of(self.node.process.pid))
            while Path(f"/proc/{pid}").exists():
                samples.append(sample(pid))
            staging.result()
        self.clear()
        return samples

    def request_ms(self):
        time.sleep(0.005)  # a client that polls, and not one that takes a core for itself
        began = time.perf_counter()
        assert self.api.get("/v1/gpus").status == 200
        return 1000 * (time.perf_counter() - began)

    def stage(self, source):
        copy = {"source": str(source), "destination": "."}
        spec = {"uid": UID, "gid": UID, "size": SIZE, "stage_in": [copy]}
        status = self.api.put(f"{BUFFER}?wait=55", spec).json["status"]
        assert status["phase"] == "staged-in", status
        return Path(status["path"])

    def fill(self, command, env):
        data = create(self.node, SIZE)
        run(*command, data, env=env)
        sync_filesystem(data)
        return data

    def clear(self):
        for resource in (BUFFER, VOLUME):
            assert self.api.delete(f"{resource}?wait=55").status == 204
        sync_filesystem(self.node.root)


def warm_memory():
    """A hypervisor takes back idle pages, and whoever touches them next pays more than a copy."""
    mmap.mmap(-1, 2 * SIZE, mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()


def make_tree(top, count, smallest, largest):
    """A hundred files to a folder."""
    chance, block = random.Random(0), os.urandom(MIB)
    for number in range(count):
        path = top / str(number // 100) / str(number)
        if number % 100 == 0:
            path.parent.mkdir(parents=True)
        if (size := chance.randint(smallest, largest)) > MIB:
            disks.write(path, size)
        else:
            path.write_bytes(block[:size])
    sync_filesystem(top)
    return top


def sizes(top):
    return {p.relative_to(top): p.stat().st_size for p in top.rglob("*") if p.is_file()}


def pss_mib(pid):
    time.sleep(0.02)
    with suppress(OSError, TypeError):  # it has ended
        return sum(map(pss_bytes, family(pid))) / MIB
    return 0
